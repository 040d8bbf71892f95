"""How well the labels match the truth: IoU, Dice and accuracy, pooled over all pixels."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from torch import Tensor

from seg_uncertainty.metrics.metric import Batch, Metric, ratio, tally


class Overlap(Metric):
    """IoU, Dice and accuracy, from the diagonal and the two margins of one confusion matrix."""

    def __init__(self, num_classes: int) -> None:
        counts = {name: np.zeros(num_classes, np.int64) for name in ("hits", "true", "predicted")}
        super().__init__(**counts, variance=np.zeros(num_classes))

    def update(self, batch: Batch) -> None:
        self._count(batch, batch.predicted)
        # Without samples the sums become NaN, and the means None.
        variance = (
            batch.scores["variance"] if "variance" in batch.scores else batch.prediction.entropy * np.nan
        )
        self.add("variance", tally(batch.truth, batch.prediction.probs.shape[1], batch.pick(variance)))

    def _count(self, batch: Batch, predicted: Tensor) -> None:
        size = batch.prediction.probs.shape[1]
        by_outcome = tally(2 * batch.truth + (predicted != batch.truth), 2 * size).view(size, 2)
        self.add("hits", by_outcome[:, 0])
        self.add("true", by_outcome.sum(dim=1))
        self.add("predicted", tally(predicted, size))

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


class SinglePassOverlap(Overlap):
    """The same for the labels of one ordinary pass, to show what sampling costs."""

    def update(self, batch: Batch) -> None:
        assert batch.single_pass is not None
        self._count(batch, batch.pick(batch.single_pass.max(dim=1).indices))

    def restore(self, state: Mapping[str, np.ndarray]) -> None:
        if state:  # release 0.1 stored none
            super().restore(state)


class SuggestionOverlap(Overlap):
    """The same for the labels that a second opinion suggests."""

    def update(self, batch: Batch) -> None:
        assert batch.prediction._suggested is not None
        self._count(batch, batch.pick(batch.prediction._suggested))
