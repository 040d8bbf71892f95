"""Which of a teacher's moves of an outline to believe, when it had neither masks nor answers.

Its smoothing wears small objects away. That mends a network which draws them too large, and spoils one which
does not. The images tell the two apart: a true outline tends to run where their edges are strongest.
"""

import numpy as np

from seg_uncertainty.core.classes import VOID

# In pixels: the width of the rim on each side of an outline, and how much of a move is undone.
REACH = 2
# One side's edges must be this many times as strong as the other's.
_LEAST_RATIO = 1.15


class EdgeStrengths:
    """For each pair of classes, sums the image's gradient over the first one's rim towards the second."""

    def __init__(self, classes: int) -> None:
        self._classes = classes
        self._sums, self._pixels = np.zeros((2, classes**2))

    def add(self, labels: np.ndarray, pixels: np.ndarray) -> None:
        """`(*spatial,)` labels, and the `(*spatial, C)` image. A volume is taken slice by slice."""
        if min(labels.shape[:2]) <= REACH:
            return
        rows, columns = np.gradient(pixels.astype(np.float32), axis=(0, 1))
        strength = np.nan_to_num(np.sqrt((rows**2 + columns**2).sum(axis=-1)), posinf=0)
        strength /= strength.mean() or 1  # so that bright images count for no more than dim ones
        labels = labels.astype(np.int64)
        for axis in (0, 1):
            along, strength_along = labels.swapaxes(0, axis), strength.swapaxes(0, axis)
            for here, there in ((np.s_[REACH:], np.s_[:-REACH]), (np.s_[:-REACH], np.s_[REACH:])):
                own, other = along[here], along[there]
                on_rim = (own != other) & (own != VOID) & (other != VOID)
                pairs = own[on_rim] * self._classes + other[on_rim]
                np.add.at(self._sums, pairs, strength_along[here][on_rim])
                np.add.at(self._pixels, pairs, 1)

    def drawn_too_large(self) -> np.ndarray:
        """Bool `(K, K)`: whether the row's class reaches over the edge between it and the column's."""
        means = (self._sums / self._pixels.clip(1)).reshape(self._classes, -1)
        return means > _LEAST_RATIO * means.T


def with_own_outlines(own: np.ndarray, suggested: np.ndarray, drawn_too_large: np.ndarray) -> np.ndarray:
    """The suggestions, but the network's `own` label where that is suggested for a pixel within `REACH`.

    A class still gives way to those against which it is `drawn_too_large`.
    """
    padded = np.pad(suggested, [(REACH, REACH)] * 2 + [(0, 0)] * (own.ndim - 2), mode="edge")
    is_near = np.zeros(own.shape, bool)
    for top, left in np.ndindex(2 * REACH + 1, 2 * REACH + 1):
        is_near |= padded[top : top + own.shape[0], left : left + own.shape[1]] == own
    return np.where(is_near & ~drawn_too_large[own, suggested], own, suggested)
