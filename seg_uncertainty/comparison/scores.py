"""The counts behind a folder's figures, image by image."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from seg_uncertainty.calibration.estimates import FIGURES, hidden_range
from seg_uncertainty.core.errors import InputError
from seg_uncertainty.metrics.counts import class_dice, folder_figures
from seg_uncertainty.results.reader import Results
from seg_uncertainty.results.records import ClassSums, Columns, Inputs


@dataclass(frozen=True, eq=False)
class ScoredImage:
    """`counts` is `(4, K)`: as in `metrics.counts`, and then 1 for each class that the image has."""

    shape: tuple[int, ...]
    columns: Columns
    counts: np.ndarray
    inputs: Inputs | None = None


@dataclass(frozen=True, eq=False)
class Scores:
    """One folder's side of a comparison, measured or estimated.

    Attributes:
        images: Those that have a pixel to score, by name.
        unscored: The names of the others.
        void: The network's channel for the void label, which is no class.
        shift: What the calibration adds to the FIGURES of the counts.
        margin: Half the width of their intervals in estimate.json.
        change: How far they are estimated to lie from those of the calibration's images.
    """

    results: Results
    images: Mapping[str, ScoredImage]
    unscored: Sequence[str]
    void: int | None
    shift: np.ndarray
    margin: np.ndarray
    change: np.ndarray

    def counts(self, names: Sequence[str]) -> np.ndarray:
        return np.array([self.images[name].counts for name in names])

    def figures(self, sums: np.ndarray) -> np.ndarray:
        """The FIGURES of summed `counts`, and then each class's IoU."""
        counts = _of_present(sums)
        dice = class_dice(counts)
        if self.void is not None:
            dice[..., self.void] = np.nan
        whole = (folder_figures(counts, self.void) + self.shift).clip(0, 1)
        return np.concatenate([whole, dice / (2 - dice)], axis=-1)

    def hidden(self, names: Sequence[str]) -> tuple[np.ndarray, np.ndarray]:
        """How far the unfamiliar ones among these images could lower the FIGURES, and raise them."""
        counts = self.counts(names)
        unfamiliar = np.array([self.images[name].columns.unfamiliar for name in names])
        if not unfamiliar.any():
            return np.zeros(len(FIGURES)), np.zeros(len(FIGURES))
        known = _of_present(counts[~unfamiliar].sum(axis=0))
        worst, best = hidden_range(known, counts[unfamiliar, 0].sum(axis=0), self.void)
        expected = folder_figures(_of_present(counts.sum(axis=0)), self.void)
        return (expected - worst).clip(0), (best - expected).clip(0)


def read_scores(results: Results, ids: Sequence[int], *, measured: bool) -> Scores:
    """With the classes in the order of `ids`. Over all its images, the figures are those that it states."""
    with results.checking():
        channels = [results.classes.ids.index(id) for id in ids]
        images, unscored = {}, []
        for record in results.records():
            counts = _counts(results, record.sums, measured)[:, channels]
            if counts[:3].any():
                images[record.name] = ScoredImage(record.shape, record.columns, counts, record.inputs)
            else:
                unscored.append(record.name)
        total = np.sum([image.counts for image in images.values()], axis=0)
        if not images or np.isnan(total).any():
            raise ValueError("there are no counts")
        void, stated = _measured(results, ids, total) if measured else _estimated(results, ids)
        value, low, high, change = stated
        shift = value - folder_figures(_of_present(total), void)
        if measured and (np.abs(shift) > 1e-5).any():
            raise ValueError("the counts do not give the stated figures")
    # One end may have been cut off at 0 or 1.
    margin = np.maximum(value - low, high - value)
    shift = np.zeros(len(FIGURES)) if measured else shift
    return Scores(results, images, unscored, void, shift, margin, np.nan_to_num(change))


def _counts(results: Results, sums: ClassSums, measured: bool) -> np.ndarray:
    if measured and sums.true is not None:
        return np.vstack([sums.true, np.sum(sums.true, axis=0) > 0])
    if not measured and sums.expected is not None and sums.present is not None:
        return np.vstack([sums.expected, sums.present])
    raise InputError(
        f"{results.path} has lost each image's counts, which its hidden folder .state or its areas.csv held; "
        f"run {'evaluate' if measured else 'predict'} again"
    )


def _of_present(sums: np.ndarray) -> np.ndarray:
    """A little of every class is expected anywhere. It counts only if one of the images has the class."""
    return sums[..., :3, :] * (sums[..., 3:, :] > 0)


def _measured(results: Results, ids: Sequence[int], total: np.ndarray) -> tuple[int | None, np.ndarray]:
    """The void channel, and the FIGURES' values, low ends, high ends and changes."""
    assert results.metrics
    absent = {row["id"] for row in results.metrics["classes"] if row["absent"]}
    # Only the void label's channel can be predicted and still be absent.
    void = next((channel for channel, id in enumerate(ids) if id in absent and total[0, channel]), None)
    values = [results.metrics[name] for name in FIGURES]
    return void, np.array([values, values, values, [0] * len(FIGURES)], float)


def _estimated(results: Results, ids: Sequence[int]) -> tuple[int | None, np.ndarray]:
    estimate, void_class = results.estimate, results.run_record.void_class
    assert estimate
    stated = [[estimate[name][end] for name in FIGURES] for end in ("value", "low", "high")]
    changes = dict(estimate.get("change_from_calibration", ()))
    stated.append([changes.get(name) for name in FIGURES])
    return None if void_class is None else ids.index(void_class), np.array(stated, float)
