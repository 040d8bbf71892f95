"""Each class's pixels and area in one input: as predicted, as expected to be true, and as in its mask."""

from collections import defaultdict
from typing import Any

import numpy as np
import torch
from torch import Tensor

from seg_uncertainty.calibration.expected import chances_of, expected_counts, label_counts, true_counts
from seg_uncertainty.core.classes import LabelCode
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


def counted_sums(labels: ImageSource, code: LabelCode) -> ClassSums:
    """Each class's pixels and area in a file of saved labels, which has its input's geometry."""
    collector = SumCollector(labels, len(code.classes))
    for window in labels.blocks():
        channels = code.decode(labels.read(window)[0][None, ..., 0])
        collector.add(window, torch.from_numpy(channels).long(), None)
    return collector.sums()
