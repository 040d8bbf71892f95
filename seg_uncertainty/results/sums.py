"""Each class's pixels and area in one input: as predicted, as expected to be true, and as in its mask."""

from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from seg_uncertainty.calibration.expected import chances_of, expected_counts, label_counts, true_counts
from seg_uncertainty.core.classes import VOID, LabelCode
from seg_uncertainty.core.prediction import Prediction
from seg_uncertainty.core.windows import Window
from seg_uncertainty.data.formats.source import ImageSource
from seg_uncertainty.results.records import ClassSums


class SumCollector:
    """Sums an input's blocks on their device. `expected` and `true` are counts, as in `metrics.counts`."""

    def __init__(self, source: ImageSource, classes: int) -> None:
        self._source, self._classes = source, classes
        self._sums: dict[str, Any] = defaultdict(float)

    def add(
        self, window: Window, labels: Tensor, target: Tensor | None, calibrated: Prediction | None = None
    ) -> None:
        sums, size = self._sums, self._source.pixel_size(window)
        # Only the pixels of some maps differ in size.
        sizes = torch.from_numpy(size).to(labels.device) if isinstance(size, np.ndarray) else None
        sums["pixels"] += (pixels := label_counts(labels, self._classes))
        sums["area"] += pixels * size if sizes is None else label_counts(labels, self._classes, sizes)
        if target is not None:
            sums["true"] += (true := true_counts(labels, target, self._classes))
            sums["true_area"] += (
                true[2] * size if sizes is None else label_counts(target, self._classes, sizes)
            )
        if calibrated is not None:
            sums["expected"] += (expected := expected_counts(chances := chances_of(calibrated), labels))
            sums["expected_area"] += (
                expected[2] * size if sizes is None else expected_counts(chances, labels, sizes)[2]
            )

    def sums(self) -> ClassSums:
        return ClassSums(unit=self._source.unit, **{name: each.tolist() for name, each in self._sums.items()})


class DoubtCollector:
    """Sums the doubt of each class's pixels in one input, for its soft Dice."""

    def __init__(self, classes: int) -> None:
        self._sums, self._peak = np.zeros(classes), 0.0

    def add(self, labels: np.ndarray, maps: Mapping[str, np.ndarray]) -> None:
        doubt = maps.get("error_probability")
        if doubt is None:
            doubt = 1 - maps["confidence"]
            # It finds more errors, but also spreads a little doubt over a large background.
            if "disagreement" in maps:
                doubt = (doubt + maps["disagreement"]) / 2
        self._sums += np.bincount(labels.ravel() - VOID, doubt.ravel(), len(self._sums) + 1)[1:]
        self._peak = float(doubt.max(initial=self._peak, where=labels != VOID))

    def added_to(self, sums: ClassSums) -> ClassSums:
        return sums.replace(doubt=self._sums.tolist(), peak_doubt=self._peak)


def counted_sums(labels: ImageSource, code: LabelCode) -> ClassSums:
    """Each class's pixels and area in a file of saved labels, which has its input's geometry."""
    collector = SumCollector(labels, len(code.classes))
    for window in labels.blocks():
        channels = code.decode(labels.read(window)[0][None, ..., 0])
        collector.add(window, torch.from_numpy(channels).long(), None)
    return collector.sums()
