"""How well the labels match the truth: IoU, Dice and accuracy over all pixels, and surface distances."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from seg_uncertainty.metrics.metric import Metric, ScoredBatch, packed, ratio, tally, unpack_into


class Overlap(Metric):
    """IoU, Dice and accuracy, from the diagonal and the two margins of one confusion matrix."""

    def __init__(self, num_classes: int) -> None:
        names = ("hits", "true", "predicted", "unpredicted")
        counts = {name: np.zeros(num_classes, np.int64) for name in names}
        super().__init__(**counts, variance=np.zeros(num_classes))

    def update(self, batch: ScoredBatch) -> None:
        self._count(batch, batch.predicted)
        probs = batch.prediction.probs
        if "variance" in batch.scores:
            self.add("variance", tally(batch.truth, probs.shape[1], batch.pick(batch.scores["variance"])))
        else:  # the means become None
            self.add("variance", probs.new_full(probs.shape[1:2], np.nan))

    def _count(self, batch: ScoredBatch, predicted: Tensor) -> None:
        size = batch.prediction.probs.shape[1]
        by_outcome = tally(2 * batch.truth + (predicted != batch.truth), 2 * size).view(size, 2)
        self.add("hits", by_outcome[:, 0])
        self.add("true", by_outcome.sum(dim=1) + batch.unpredicted)
        self.add("unpredicted", batch.unpredicted)
        self.add("predicted", tally(predicted, size))

    def compute(self, void: int | None = None) -> dict[str, Any]:
        """`void` is the network's channel for the void label. To predict it is wrong, but it is no class."""
        sums = self.sums | {"predicted": self.sums["predicted"].copy()}
        if void is not None and not sums["true"][void]:
            sums["predicted"][void] = 0
        columns = (sums[name].tolist() for name in ("hits", "true", "predicted", "unpredicted", "variance"))
        rows = [
            {
                "absent": true + predicted == 0,
                "pixels": true,
                "predicted_pixels": predicted,
                "iou": ratio(hits, true + predicted - hits),
                "dice": ratio(2 * hits, true + predicted),
                "precision": ratio(hits, predicted),
                "recall": ratio(hits, true),
                "mean_variance": None if np.isnan(variance) else ratio(variance, true - unpredicted),
            }
            for hits, true, predicted, unpredicted, variance in zip(*columns, strict=True)
        ]

        def mean(key: str) -> float | None:
            defined = [row[key] for row in rows if row[key] is not None]
            return ratio(sum(defined), len(defined))

        pixels = int(self.sums["true"].sum())
        return {
            "pixels": pixels,
            "unpredicted_pixels": int(sums["unpredicted"].sum()),
            "miou": mean("iou"),
            "mean_dice": mean("dice"),
            "pixel_accuracy": ratio(self.sums["hits"].sum(), pixels),
            "class_accuracy": mean("recall"),
            "classes": rows,
        }


class SinglePassOverlap(Overlap):
    """The same for the labels of one ordinary pass, to show what sampling costs."""

    def update(self, batch: ScoredBatch) -> None:
        self._count(batch, batch.pick(batch.single_pass_labels))


class SuggestionOverlap(Overlap):
    """The same for the labels that a second opinion suggests."""

    def update(self, batch: ScoredBatch) -> None:
        assert batch.prediction.suggested_labels is not None
        self._count(batch, batch.pick(batch.prediction.suggested_labels))


class Confusion(Metric):
    """Counts the pixels of each true class by their predicted class."""

    def __init__(self, num_classes: int) -> None:
        self._classes = num_classes
        super().__init__(pairs=np.zeros(num_classes**2, np.int64))

    def update(self, batch: ScoredBatch) -> None:
        self.add("pairs", tally(batch.truth * self._classes + batch.predicted, self._classes**2))

    def compute(self) -> dict[str, Any]:
        pairs = self.sums["pairs"]
        return {"pixels": int(pairs.sum()), "confusion": pairs.reshape(self._classes, -1).tolist()}

    def state(self) -> dict[str, np.ndarray]:
        return {"cells": packed(self.sums["pairs"])}

    def restore(self, state: Mapping[str, np.ndarray]) -> None:
        unpack_into(self.sums["pairs"], state["cells"])


def hd95(
    labels: np.ndarray, target: np.ndarray, classes: int, spacing: Sequence[float]
) -> list[float | None]:
    """For each class, the greater of the two 95th percentiles of the distance from one surface to the other.

    A surface is the voxels with a face on another class. It is None for a class that either side lacks.
    """
    from scipy import ndimage

    boxes = zip(*(ndimage.find_objects(each + 1, classes) for each in (labels, target)), strict=True)
    distances: list[float | None] = []
    for channel, (first, second) in enumerate(boxes):
        if first is None or second is None:
            distances.append(None)
            continue
        box = tuple(
            slice(min(a.start, b.start), max(a.stop, b.stop)) for a, b in zip(first, second, strict=True)
        )
        ours, theirs = (_surface(each[box] == channel) * spacing for each in (labels, target))
        distances.append(max(_far(ours, theirs), _far(theirs, ours)))
    return distances


def _surface(inside: np.ndarray) -> np.ndarray:
    from scipy import ndimage

    return np.argwhere(inside & ~ndimage.binary_erosion(inside))


def _far(points: np.ndarray, surface: np.ndarray) -> float:
    from scipy.spatial import KDTree

    tree = KDTree(surface, balanced_tree=False, compact_nodes=False)
    distances, _ = tree.query(points, workers=torch.get_num_threads())
    return float(np.percentile(distances, 95))
