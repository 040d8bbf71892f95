"""From a check's answers to the figures of assessment.json."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np

from seg_uncertainty.core.classes import VOID
from seg_uncertainty.core.limits import MAX_CONFUSION_CLASSES
from seg_uncertainty.metrics.counts import class_dice, error_rate
from seg_uncertainty.metrics.survey import Estimate, Figure, StratifiedSample
from seg_uncertainty.results.csv_files import plain
from seg_uncertainty.spot_check.check import Check

Json = dict[str, Any]

# The rows of counts.
_PREDICTED, _RIGHT, _TRUE = range(3)


class Figures:
    """The estimates from one sample.

    Args:
        areas: The same sample, measured in areas and not in pixels.
        void: A channel that the network predicts, but that is no class.
    """

    def __init__(
        self, pixels: StratifiedSample, areas: StratifiedSample, coverage: float, void: int | None = None
    ) -> None:
        self._pixels, self._areas, self._coverage, self._void = pixels, areas, coverage, void
        self._seen = np.zeros(pixels.classes, bool)
        self._seen[[*pixels.mapped, *pixels.labels[pixels.labels >= 0]]] = True
        self._scored = np.arange(pixels.classes) != void

    @classmethod
    def of(cls, check: Check, labels: Sequence[int], coverage: float) -> "Figures":
        """`labels` answer the first so many of the check's points."""
        ids, points = check.class_table.ids, check.points[: len(labels)]
        void = ids.index(check.void_class) if check.void_class in ids else None
        pixels = StratifiedSample(
            classes=len(ids),
            mapped=np.array([stratum.mapped for stratum in check.strata]),
            totals=np.array([stratum.pixels for stratum in check.strata], float),
            strata=np.array([point.stratum for point in points]),
            labels=np.array([VOID if label == void else label for label in labels]),
            sizes=np.ones(len(points)),
            guided=check.design == "guided",
        )
        totals = np.array([stratum.area for stratum in check.strata])
        areas = replace(pixels, totals=totals, sizes=np.array([point.size for point in points]))
        return cls(pixels, areas, coverage, void)

    @property
    def unseen_classes(self) -> list[int]:
        """Those that are neither on the map nor among the answers."""
        return np.flatnonzero(self._scored & ~self._seen).tolist()

    def accuracy(self) -> Estimate | None:
        return self._share(self._compact, _accuracy)

    def miou(self) -> Estimate | None:
        return self._class_mean(self._compact, _iou)

    def mean_dice(self) -> Estimate | None:
        return self._class_mean(self._compact, class_dice)

    def foreground_dice(self, background: int) -> Estimate | None:
        return self._class_mean(_cautious(self._compact), class_dice, without=background)

    def area(self, channel: int) -> Estimate | None:
        area = _against_rest(self._areas, channel).estimate(_extent, self._coverage)
        return _clipped(area, self._areas.totals.sum())

    def of_class(self, channel: int) -> dict[str, Estimate | None]:
        sample = _against_rest(_cautious(self._pixels), channel)
        figures = {"iou": _iou, "precision": _precision, "recall": _recall}
        estimates = {name: self._share(sample, _of_second(figure)) for name, figure in figures.items()}
        if channel not in self._pixels.mapped:
            estimates["precision"] = None
        return {"area": self.area(channel), **estimates}

    def confusion(self) -> Json | None:
        """Matrices of pixels, with a row for each true class and a column for each mapped one."""
        classes = self._pixels.classes
        if classes > MAX_CONFUSION_CLASSES:
            return None
        cells = np.zeros((classes, classes, len(Estimate._fields)))
        for mapped in np.unique(self._pixels.mapped):
            column = _cautious(self._pixels).within(mapped)
            named = {int(mapped), *column.labels[column.labels >= 0].tolist()}
            others = [true for true in range(classes) if true not in named]
            # The classes that no answer names share one interval.
            for rows in [*([true] for true in named), *([others] if others else [])]:
                estimate = _against_rest(column, rows[0]).estimate(_extent, self._coverage)
                cells[rows, mapped] = _clipped(estimate, column.totals.sum())
        cells[~self._scored] = 0
        return dict(zip(Estimate._fields, np.moveaxis(cells, -1, 0).round(2).tolist(), strict=True))

    @cached_property
    def _compact(self) -> StratifiedSample:
        """With the unseen classes joined into one, which comes last."""
        return self._pixels.regrouped(np.where(self._seen, self._seen.cumsum() - 1, self._seen.sum()))

    def _class_mean(
        self, sample: StratifiedSample, figure: Figure, without: int | None = None
    ) -> Estimate | None:
        """The mean is over the classes that are seen. At its low end the others exist, and score 0."""
        scored, counts = self._scored & (np.arange(len(self._seen)) != without), sample.counts
        exists = (counts[_PREDICTED] + counts[_TRUE] > 0)[: self._seen.sum()]
        kept = np.flatnonzero(scored[self._seen] & exists)
        if not len(kept):
            return None
        mean = self._share(sample, lambda each: np.nan_to_num(figure(each[..., kept])).mean(axis=-1))
        return mean and mean._replace(low=mean.low * len(kept) / int(scored.sum()))

    def _share(self, sample: StratifiedSample, figure: Figure) -> Estimate | None:
        return _clipped(sample.estimate(figure, self._coverage), 1.0)


def as_json(estimate: Estimate | None) -> Json:
    """An undefined figure has the same keys, and no numbers."""
    return {name: estimate and plain(getattr(estimate, name), 9) for name in Estimate._fields}


def _cautious(sample: StratifiedSample) -> StratifiedSample:
    """For the figures of a small class, which one unseen miss can halve. They put no trust in the guide."""
    return replace(sample, guided=False)


def _against_rest(sample: StratifiedSample, channel: int) -> StratifiedSample:
    """With two classes, of which this one is the second."""
    return sample.regrouped((np.arange(sample.classes) == channel).astype(int))


def _clipped(estimate: Estimate | None, most: float) -> Estimate | None:
    if estimate is None:
        return None
    # Clipping keeps a negative zero, which would be written as "-0".
    value, low, high = np.abs(np.clip(estimate[:3], 0, most)).tolist()
    return Estimate(value, low, high, estimate.standard_error)


def _of_second(figure: Figure) -> Figure:
    return lambda counts: figure(counts)[..., 1]


def _extent(counts: np.ndarray) -> np.ndarray:
    return counts[..., _TRUE, 1]


def _accuracy(counts: np.ndarray) -> np.ndarray:
    return 1 - error_rate(counts)


def _iou(counts: np.ndarray) -> np.ndarray:
    dice = class_dice(counts)
    return dice / (2 - dice)


def _precision(counts: np.ndarray) -> np.ndarray:
    return _share_right(counts, _PREDICTED)


def _recall(counts: np.ndarray) -> np.ndarray:
    return _share_right(counts, _TRUE)


def _share_right(counts: np.ndarray, row: int) -> np.ndarray:
    with np.errstate(invalid="ignore", divide="ignore"):
        return counts[..., _RIGHT, :] / counts[..., row, :]
