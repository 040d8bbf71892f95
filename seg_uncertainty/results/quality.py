"""How good each input and the folder are: estimated with a calibration, and measured with masks."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from seg_uncertainty.calibration.estimates import Estimator, FolderCounts
from seg_uncertainty.core.classes import ClassTable
from seg_uncertainty.core.maps import BY_SOFT_DICE
from seg_uncertainty.metrics.counts import class_dice, mean_dice, rank_correlation
from seg_uncertainty.results.csv_files import plain
from seg_uncertainty.results.records import ClassSums, ImageRecord

if TYPE_CHECKING:  # it loads torch, which drawing a page does not need
    from seg_uncertainty.calibration.held_out import HeldOut

Row = dict[str, Any]
_ENDS = ("", "_low", "_high")
# The columns of images.csv and areas.csv that hold estimates.
ESTIMATED_COLUMNS = frozenset(
    [name + end for name in ("predicted_error_rate", "predicted_dice") for end in _ENDS]
    + ["estimate", "low", "high"]
)
# An area is of the whole image, so only a mask that labels this much of it gives a true one.
_LABELLED = 0.8


class Quality:
    """Works out the figures of each input from its sums, and gathers those of the folder as it goes.

    Args:
        background: The channel that the Dice of an image leaves out.
        void: The network's channel for the void label, which is no class.
        held_out: The calibration's; without it nothing is estimated.

    Call `estimate_folder` first: where the folder's estimate cannot be trusted, neither can an input's.
    """

    def __init__(
        self,
        classes: ClassTable,
        background: int | None = None,
        void: int | None = None,
        held_out: "HeldOut | None" = None,
    ) -> None:
        self._classes, self._background = classes, background
        self._left_out = [channel for channel in (background, void) if channel is not None]
        self.estimator = Estimator(held_out, background, void) if held_out else None
        self._trusted = False
        self._true = np.zeros((3, len(classes)))
        self._checks: dict[str, list[list[Any]]] = defaultdict(list)
        self._areas = np.zeros(5)  # true, missed as counted, missed as corrected, rows, rows covered

    def estimate_folder(self, records: Iterable[ImageRecord]) -> Row | None:
        """The contents of estimate.json. None where nothing is estimated."""
        if self.estimator is None:
            return None
        counts = FolderCounts(len(self._classes))
        for record in records:
            self.estimator.add(counts, np.array(record.sums.expected), record.columns.unfamiliar)
        if not counts.images:
            return None
        estimate = self.estimator.folder(counts)
        self._trusted = estimate["trusted"]
        return estimate

    def shown(self, row: Row) -> Row:
        """A row from `add`, with its estimates left empty unless the folder's is trusted."""
        if self._trusted:
            return row
        return {column: None if column in ESTIMATED_COLUMNS else value for column, value in row.items()}

    def add(self, record: ImageRecord) -> tuple[Row, list[Row]]:
        """An input's further columns in images.csv, and its rows in areas.csv."""
        sums, columns = record.sums, dict[str, Any]()
        rows = [
            {
                "name": record.name,
                "class_id": id,
                "class": name,
                "pixels": round(pixels),
                "area": area,
                "unit": sums.unit,
            }
            for id, name, pixels, area in zip(
                self._classes.ids, self._classes.names, sums.pixels, sums.area, strict=True
            )
        ]
        if self.estimator:
            columns |= self._estimated(self.estimator, sums, record.columns.unfamiliar, rows)
        elif sums.doubt is not None and self._background is not None:
            columns[BY_SOFT_DICE] = self._soft_dice(sums)
        if sums.true is not None:
            columns |= self._measured(sums, rows)
            if self._trusted:
                self._check({**record.columns.row(), **columns}, rows)
        return _plain(columns), list(map(_plain, rows))

    def present(self, record: ImageRecord) -> list[bool] | None:
        """Which classes the estimate takes to be in an input. None where nothing is estimated."""
        if self.estimator is None:
            return None
        return np.isfinite(self.estimator.class_dice(np.array(record.sums.expected))).tolist()

    def metrics(self) -> Row:
        """What metrics.json gains: the foreground's Dice, and how good the estimates were."""
        found: Row = {}
        if self._background is not None:
            found["foreground_dice"] = plain(float(mean_dice(self._true, self._left_out)))
        if self._checks:
            found["estimates"] = {name: _judged(np.array(rows)) for name, rows in self._checks.items()}
        if self._areas.any():
            true, as_counted, corrected, count, covered = self._areas
            errors = {"counted_error": as_counted / true, "corrected_error": corrected / true}
            found["estimates"]["areas"] = _plain(errors | {"coverage": covered / count})
        return found

    def _estimated(self, estimator: Estimator, sums: ClassSums, unfamiliar: bool, rows: list[Row]) -> Row:
        expected = np.array(sums.expected)
        areas = estimator.areas(expected, np.array(sums.expected_area), unfamiliar)
        for row, area, dice in zip(rows, areas, estimator.class_dice(expected), strict=True):
            row |= {"estimate": area.value, "low": area.low, "high": area.high, "predicted_dice": dice}
        intervals = {
            "predicted_error_rate": estimator.error_rate(expected, unfamiliar),
            "predicted_dice": estimator.dice(expected, unfamiliar),
        }
        return {
            name + end: value for name in intervals for end, value in zip(_ENDS, intervals[name], strict=True)
        }

    def _soft_dice(self, sums: ClassSums) -> float:
        """The foreground's Dice if each label's doubt were its chance of error (arXiv 2402.10665)."""
        pixels, doubt = np.array(sums.pixels), np.array(sums.doubt)
        predicted, false = (np.delete(each, self._left_out).sum() for each in (pixels, doubt))
        if predicted:
            return float(2 * (predicted - false) / (2 * predicted - false + doubt[self._background]))
        # Many images are rightly empty, so one counts as bad only as far as some place in it is in doubt.
        return 1 - sums.peak_doubt if pixels.any() else np.nan

    def _measured(self, sums: ClassSums, rows: list[Row]) -> Row:
        true = np.array(sums.true)
        self._true += true
        columns, dice = {"dice": float(mean_dice(true, self._left_out))}, class_dice(true)
        gives_areas = true[2].sum() >= _LABELLED * sum(sums.pixels)
        for channel, row in enumerate(rows):
            row["true_area"] = sums.true_area[channel] if sums.true_area and gives_areas else None
            row["dice"] = dice[channel]
            row["scored_pixels"] = round(true[0, channel])
            row["true_pixels"] = round(true[2, channel])
            if sums.hd95 is not None:
                row["hd95"] = sums.hd95[channel]
        if sums.hd95 is not None:
            # A structure that is missed has no distance, and a mean without it would look too good.
            distances = np.delete(
                np.array(sums.hd95, float), [*self._left_out, *np.flatnonzero(np.isnan(dice))]
            )
            columns["hd95"] = distances.mean() if len(distances) else np.nan
        return columns

    def _check(self, columns: Mapping[str, Any], rows: list[Row]) -> None:
        for name in ("error_rate", "dice"):
            values = np.array([columns[name], *(columns[f"predicted_{name}{end}"] for end in _ENDS)], float)
            if not np.isnan(values).any():
                self._checks[name].append(values.tolist())
        true, area, estimate, low, high = (
            np.array([row[key] for row in rows], float)
            for key in ("true_area", "area", "estimate", "low", "high")
        )
        if true.sum() > 0:  # NaN where the mask gives no areas
            missed = (np.abs(each - true).sum() for each in (area, estimate))
            self._areas += [true.sum(), *missed, len(rows), _covered(true, low, high).sum()]


def _judged(rows: np.ndarray) -> Row:
    true, predicted, low, high = rows.T
    figures = {
        "mean_absolute_error": np.abs(predicted - true).mean(),
        "spearman": rank_correlation(predicted, true),
    }
    return _plain(figures | {"coverage": _covered(true, low, high).mean(), "mean_width": (high - low).mean()})


def _covered(true: np.ndarray, low: np.ndarray, high: np.ndarray) -> np.ndarray:
    return (low <= true * (1 + 1e-6)) & (true <= high * (1 + 1e-6))


def _plain(row: Mapping[str, Any]) -> Row:
    # The area of a large map needs more digits than a share does.
    return {key: plain(value, 12 if key in ("area", "true_area") else 7) for key, value in row.items()}
