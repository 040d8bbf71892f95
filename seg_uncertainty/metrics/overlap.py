"""How well the labels match the truth: IoU, Dice and accuracy, pooled over all pixels."""

from typing import Any

import numpy as np

from seg_uncertainty.metrics.metric import Batch, Metric, ratio, tally


class Overlap(Metric):
    """IoU, Dice and accuracy, from the diagonal and the two margins of one confusion matrix."""

    def __init__(self, num_classes: int) -> None:
        counts = {name: np.zeros(num_classes, np.int64) for name in ("hits", "true", "predicted")}
        super().__init__(**counts, variance=np.zeros(num_classes))

    def update(self, batch: Batch) -> None:
        size = batch.prediction.probs.shape[1]
        by_outcome = tally(2 * batch.truth + batch.wrong, 2 * size).view(size, 2)
        self.add("hits", by_outcome[:, 0])
        self.add("true", by_outcome.sum(dim=1))
        self.add("predicted", tally(batch.predicted, size))
        # Without samples the sums become NaN, and the means None.
        variance = (
            batch.scores["variance"] if "variance" in batch.scores else batch.prediction.entropy * np.nan
        )
        self.add("variance", tally(batch.truth, size, batch.pick(variance)))

    def compute(self, void: int | None = None) -> dict[str, Any]:
        """`void` is the network's channel for the void label. To predict it is wrong, but it is no class."""
        sums = self.sums | {"predicted": self.sums["predicted"].copy()}
        if void is not None and not sums["true"][void]:
            sums["predicted"][void] = 0
        columns = (sums[name].tolist() for name in ("hits", "true", "predicted", "variance"))
        rows = [
            {
                "absent": true + predicted == 0,
                "pixels": true,
                "predicted_pixels": predicted,
                "iou": ratio(hits, true + predicted - hits),
                "dice": ratio(2 * hits, true + predicted),
                "precision": ratio(hits, predicted),
                "recall": ratio(hits, true),
                "mean_variance": None if np.isnan(variance) else ratio(variance, true),
            }
            for hits, true, predicted, variance in zip(*columns, strict=True)
        ]

        def mean(key: str) -> float | None:
            defined = [row[key] for row in rows if row[key] is not None]
            return ratio(sum(defined), len(defined))

        pixels = int(self.sums["true"].sum())
        return {
            "pixels": pixels,
            "miou": mean("iou"),
            "mean_dice": mean("dice"),
            "pixel_accuracy": ratio(self.sums["hits"].sum(), pixels),
            "class_accuracy": mean("recall"),
            "classes": rows,
        }
