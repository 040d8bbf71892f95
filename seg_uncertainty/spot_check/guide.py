"""How much an answer at each pixel is worth. A poor guide widens the intervals, but biases no figure."""

from collections.abc import Collection, Sequence
from typing import NamedTuple

import numpy as np
from scipy.ndimage import gaussian_filter, uniform_filter

from seg_uncertainty.core.classes import VOID
from seg_uncertainty.core.maps import MAPS
from seg_uncertainty.core.windows import Window

# The best first.
_GUIDING_MAPS = (
    *("error_probability", "disagreement", "confidence", "entropy", "variance", "mutual_information"),
)
# A pixel's worth is kept as one of so many levels. Each is √2 times the variance of the one before.
LEVELS = 64
_LEVEL_OF_ONE = 24

# The guess of a pixel's chance of error adds its doubt, and the outlines within squares of these sides.
_DOUBT_WEIGHT = 0.5
_OUTLINE_WEIGHTS = {9: 0.2, 81: 0.03}
# Even the surest pixel may be wrong.
_LEAST_RISK = 1e-3
# A wrong pixel mostly belongs to a class within a square of this side, and sometimes to any other.
_NEIGHBOURHOOD, _OTHERS_WEIGHT = 27, 0.15
# An input that has next to none of most classes may have missed them.
_ABSENCE_WEIGHT, _ABSENCE_SHARPNESS = 0.5, 40
# The squares along each side of the grid of places, and how far a class is expected to keep to its own.
_GRID, _PLACE_WEIGHT = 16, 0.9
PLACES = _GRID**2
# No class counts as rarer than this share of the map.
_RAREST = 0.01


class Rating(NamedTuple):
    """For each pixel of a block: its `cell`, which is `label * LEVELS + level` or `VOID`, and its `risk`."""

    cell: np.ndarray
    risk: np.ndarray


def best_map(maps: Collection[str]) -> str | None:
    return next((name for name in _GUIDING_MAPS if name in maps), None)


def doubt_of(map: str, values: np.ndarray, classes: int) -> np.ndarray:
    """A map's values, from 0 for a sure pixel to `1 - 1 / classes` for a pure guess."""
    kind = MAPS[map]
    pure_guess = max(kind.doubt(end) for end in kind.limits_for(classes))
    doubt = kind.doubt(values) * ((1 - 1 / classes) / pure_guess)
    return np.nan_to_num(doubt).clip(0, 1)


def worth_of_levels() -> np.ndarray:
    """In proportion to the standard deviation of what an answer adds to the mIoU."""
    return 2 ** ((np.arange(LEVELS) + 0.5 - _LEVEL_OF_ONE) / 4)


def places_of(window: Window, shape: Sequence[int]) -> np.ndarray:
    """Each pixel's square of a coarse grid, which lies over the first two axes of every input."""
    rows, columns = (
        np.arange(part.start, part.stop) * _GRID // size
        for part, size in zip(window[:2], shape, strict=False)
    )
    return (rows[:, None] * _GRID + columns).reshape(len(rows), len(columns), *[1] * (len(shape) - 2))


def pixels_by_place(labels: np.ndarray, places: np.ndarray, classes: int) -> np.ndarray:
    """How many each class has in each square of the grid."""
    keys = (places * classes + labels)[labels != VOID]
    return np.bincount(keys, minlength=PLACES * classes).reshape(-1, classes)


class Guide:
    """Rates pixels by their chance of being wrong, and by how far an error there would move the mIoU.

    Args:
        pixels: The sum of `pixels_by_place` over the whole result folder.
    """

    def __init__(self, pixels: np.ndarray) -> None:
        self._shares = shares = pixels.sum(axis=0) / pixels.sum()
        # One wrong pixel moves the IoU of both of its classes, in inverse proportion to their sizes.
        self._rarity = (1 / (shares + _RAREST)).astype(np.float32)
        # A class that was missed is likely to lie where the other inputs have it.
        smooth = gaussian_filter(pixels.reshape(_GRID, _GRID, -1).astype(float), (1, 1, 0)).reshape(
            pixels.shape
        )
        local = smooth / np.maximum(smooth.sum(axis=1, keepdims=True), 1e-9)
        self._squares = (_PLACE_WEIGHT * local + (1 - _PLACE_WEIGHT) * shares) * self._rarity**2
        others = (self._squares.sum(axis=1, keepdims=True) - self._squares) / np.maximum(1 - shares, 1e-9)
        self._rarity_of_others = np.sqrt(others.clip(0)).astype(np.float32)

    def rate(self, labels: np.ndarray, doubt: np.ndarray | None, places: np.ndarray) -> Rating:
        outlines = _outlines(labels)
        risk = sum(weight * uniform_filter(outlines, side) for side, weight in _OUTLINE_WEIGHTS.items())
        risk = np.maximum(risk, 0) + (0 if doubt is None else _DOUBT_WEIGHT * doubt)

        has_data = labels != VOID
        rarity = self._rarity[labels] * has_data
        others = self._rarity_of_others[places, labels]
        effect = rarity + uniform_filter(rarity, _NEIGHBOURHOOD) + _OTHERS_WEIGHT * others
        variance = risk * effect**2 + _LEAST_RISK * (rarity + others) ** 2
        variance += self._absence(labels[has_data])[places]

        levels = (2 * np.log2(variance + 1e-9) + _LEVEL_OF_ONE).clip(0, LEVELS - 1).astype(np.int32)
        return Rating(np.where(has_data, labels.astype(np.int32) * LEVELS + levels, VOID), risk)

    def _absence(self, labels: np.ndarray) -> np.ndarray:
        """For each place, the variance from the classes that this block lacks."""
        shares = np.bincount(labels, minlength=len(self._shares)) / max(1, len(labels))
        lacking = np.exp(-_ABSENCE_SHARPNESS * shares / np.maximum(self._shares, 1e-12))
        lacking[self._shares == 0] = 0
        extent = lacking.sum() / max(1, np.count_nonzero(self._shares) - 1)
        return (_ABSENCE_WEIGHT * extent**3 * self._squares @ lacking).astype(np.float32)


def _outlines(labels: np.ndarray) -> np.ndarray:
    """1 where a pixel touches another class, and otherwise 0."""
    outlines = np.zeros(labels.shape, np.float32)
    for axis in range(labels.ndim):
        along, marks = np.moveaxis(labels, axis, 0), np.moveaxis(outlines, axis, 0)
        differs = (along[1:] != along[:-1]) & (along[1:] != VOID) & (along[:-1] != VOID)
        marks[1:][differs] = 1
        marks[:-1][differs] = 1
    return outlines
