"""How all of a volume's slices become a few tall pictures, of which the page shows one part at a time."""

import math

import numpy as np

from seg_uncertainty.drawing.flat_view import PREVIEW_SIDE, FlatView

_STRIP_HEIGHT = 4096


class SliceStack:
    """Lays out the slices along the last axis one below the other, each turned as in the view.

    Attributes:
        per_strip: The slices in each picture but the last.
    """

    def __init__(self, view: FlatView) -> None:
        self._view, self._step = view, math.ceil(max(view.grid[:2]) / PREVIEW_SIDE)
        self.per_strip = _STRIP_HEIGHT // math.ceil(view.grid[1] / self._step)

    def slices(self, values: np.ndarray) -> np.ndarray:
        """`(*grid, ...)` as a view of `(slices, height, width, ...)`."""
        return np.moveaxis(self._view.turned(values)[:: self._step, :: self._step], 2, 0)

    def strips(self, slices: np.ndarray) -> list[np.ndarray]:
        """Views of those slices, one for each picture."""
        return [slices[first : first + self.per_strip] for first in range(0, len(slices), self.per_strip)]
