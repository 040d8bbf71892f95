"""The counts behind a folder's figures, image by image, read back from its tables."""

import zipfile
import zlib
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from seg_uncertainty.core.errors import InputError
from seg_uncertainty.metrics.counts import class_dice, folder_figures
from seg_uncertainty.results.csv_files import csv_rows
from seg_uncertainty.results.reader import Results
from seg_uncertainty.results.state import read_metric_state

FIGURES = ("pixel_accuracy", "miou", "mean_dice")
_MEASURED = ("scored_pixels", "dice", "true_pixels")
_ESTIMATED = ("pixels", "predicted_dice", "estimate", "area")


@dataclass(frozen=True, eq=False)
class Scores:
    """One folder's side of a comparison, measured or estimated.

    Attributes:
        rows: Those of images.csv by name, without the images that have no pixel to score.
        void: The network's channel for the void label, which is no class.
        shift: What the calibration adds to the FIGURES of the counts.
        margin: Half the width of their intervals in estimate.json.
        change: How far they are estimated to lie from those of the calibration's images.
    """

    results: Results
    rows: Mapping[str, Mapping[str, Any]]
    void: int | None
    shift: np.ndarray
    margin: np.ndarray
    change: np.ndarray
    _counts: Mapping[str, np.ndarray]

    def counts(self, names: Sequence[str]) -> np.ndarray:
        """`(n, 4, K)`: as in `metrics.counts`, and then 1 for each class that the image has."""
        return np.array([self._counts[name] for name in names])

    def figures(self, sums: np.ndarray) -> np.ndarray:
        """The FIGURES of summed `counts`, and then each class's IoU."""
        counts = _of_present(sums)
        dice = class_dice(counts)
        if self.void is not None:
            dice[..., self.void] = np.nan
        whole = (folder_figures(counts, self.void) + self.shift).clip(0, 1)
        return np.concatenate([whole, dice / (2 - dice)], axis=-1)


def read_scores(results: Results, ids: Sequence[int], *, measured: bool) -> Scores:
    """With the classes in the order of `ids`. Over all its images, the figures are those that it states."""
    with agreeing(results):
        rows = {row["name"]: row for row in results.images}
        for row in rows.values():
            # Each cell that a comparison reads must be a number.
            np.array([value for key, value in row.items() if key not in ("name", "file")], float)
        counts, present, void, (value, low, high, change) = (_measured if measured else _estimated)(
            results, ids
        )
        counts = np.concatenate([counts, present[:, None]], axis=1)
        scored = counts[:, 0].sum(axis=-1) > 0
        if np.isnan(counts).any() or not scored.any():
            raise ValueError
        shift = value - folder_figures(_of_present(counts.sum(axis=0)), void)
        if measured and (np.abs(shift) > 1e-5).any():
            raise ValueError
    return Scores(
        results,
        {name: row for (name, row), kept in zip(rows.items(), scored, strict=True) if kept},
        void,
        np.zeros(3) if measured else shift,
        # One end may have been cut off at 0 or 1.
        np.maximum(value - low, high - value),
        np.nan_to_num(change),
        dict(zip(rows, counts, strict=True)),
    )


def _of_present(sums: np.ndarray) -> np.ndarray:
    """A little of every class is expected anywhere. It counts only if one of the images has the class."""
    return sums[..., :3, :] * (sums[..., 3:, :] > 0)


_Read = tuple[np.ndarray, np.ndarray, int | None, np.ndarray]


def _measured(results: Results, ids: Sequence[int]) -> _Read:
    assert results.metrics
    table = _table(results, ids, _MEASURED) if "background" in results.run else None
    counts = _stored_counts(results, ids) if table is None else _counts(*table).round()
    absent = {row["id"] for row in results.metrics["classes"] if row["absent"]}
    # Only the void label's channel can be predicted and still be absent.
    void = next((k for k, id in enumerate(ids) if id in absent and counts[:, 0, k].any()), None)
    stated = np.array([[results.metrics[name] for name in FIGURES]] * 3 + [[0] * 3], float)
    return counts, counts.sum(axis=1) > 0, void, stated


def _estimated(results: Results, ids: Sequence[int]) -> _Read:
    assert results.estimate
    if (table := _table(results, ids, _ESTIMATED)) is None:
        raise ValueError
    pixels, dice, estimate, area = table
    whole = area.sum(axis=1, keepdims=True)
    # Where pixels differ in size this is near enough: the shift takes up the rest.
    true = estimate * pixels.sum(axis=1, keepdims=True) / np.where(whole > 0, whole, 1)
    void = ids.index(results.run["void_class"]) if "void_class" in results.run else None
    stated = [[results.estimate[name][end] for name in FIGURES] for end in ("value", "low", "high")]
    stated += [[dict(results.estimate.get("change_from_calibration", ())).get(name) for name in FIGURES]]
    return _counts(pixels, dice, true), ~np.isnan(dice), void, np.array(stated, float)


def _counts(predicted: np.ndarray, dice: np.ndarray, true: np.ndarray) -> np.ndarray:
    return np.stack([predicted, np.nan_to_num(dice) * (predicted + true) / 2, true], axis=1)


def _table(results: Results, ids: Sequence[int], columns: Sequence[str]) -> np.ndarray | None:
    """`(columns, n, K)` from areas.csv, which is read row by row. None where it lacks one of them."""

    def read(path: Path) -> np.ndarray | None:
        table = np.full((len(columns), len(images), len(ids)), np.nan)
        for row in csv_rows(path):
            if not row.keys() >= {*columns}:
                return None
            table[:, images[row["name"]], channels[row["class_id"]]] = [row[key] for key in columns]
        return table

    images = {row["name"]: index for index, row in enumerate(results.images)}
    channels = {id: index for index, id in enumerate(ids)}
    return results._summary("areas.csv", read, required=True)


def _stored_counts(results: Results, ids: Sequence[int]) -> np.ndarray:
    """Release 0.1 kept an image's counts only in its state."""
    own, state = [each["id"] for each in results.run["classes"]], partial(read_metric_state, results._folder)
    try:
        states = (state(row["name"]) for row in results.images)
        counts = [[each[f"overlap.{key}"] for key in ("predicted", "hits", "true")] for each in states]
    except (OSError, ValueError, KeyError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        raise InputError(
            f"{results.path} is from an earlier release, which kept each image's counts only in the hidden "
            "folder .state, and that is lost or damaged; run evaluate again"
        ) from error
    return np.array(counts, float)[..., [own.index(id) for id in ids]]


@contextmanager
def agreeing(results: Results) -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except (LookupError, TypeError, ValueError, OverflowError) as error:
        raise InputError(
            f"the tables and figures in {results.path} are damaged or do not agree; "
            "repeat the run to write them afresh"
        ) from error
