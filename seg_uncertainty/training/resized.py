"""A data set at the size that `--resize` gives it."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import numpy as np
import torch

from seg_uncertainty.core.resizing import check_resizable, resize_images, sides_for
from seg_uncertainty.core.windows import Window, whole
from seg_uncertainty.training.examples import CACHE_BYTES, Patch
from seg_uncertainty.training.inputs import Inputs


class ResizedInputs(Inputs):
    """Each image, or each slice for a 2D network, resized as prediction does it. Labels are never mixed."""

    def __init__(self, *arguments: Any, resize: Sequence[int], **options: Any) -> None:
        super().__init__(*arguments, **options)
        self._stored, self._sides = self.shapes, sides_for(resize, self.dims)
        for shape in self._stored:
            check_resizable(shape[: self.dims])
        self.shapes = [(*self._sides, *shape[self.dims :]) for shape in self._stored]
        each = 4 * (self._channels + 1) * int(np.prod(self._sides))
        self._resized = lru_cache(max(1, CACHE_BYTES // each))(self._resize)

    def read(self, index: int, window: Window) -> Patch:
        return self._resized(index, *(part.start for part in window[self.dims :]))[window[: self.dims]]

    def _resize(self, index: int, *depth: int) -> Patch:
        shape = self._stored[index][: self.dims]
        patch = super().read(index, (*whole(shape), *(slice(at, at + 1) for at in depth)))
        pixels = resize_images(torch.from_numpy(patch.pixels).movedim(-1, 0)[None], self._sides)
        axes = zip(shape, self._sides, strict=True)
        centres = np.ix_(*((2 * np.arange(new) + 1) * old // (2 * new) for old, new in axes))
        valid = None if patch.valid is None else patch.valid[centres]
        return Patch(pixels[0].movedim(0, -1).contiguous().numpy(), valid, patch.labels[centres])


def moved_anchors(
    anchors: dict[int, np.ndarray], stored: Sequence[Sequence[int]], shapes: Sequence[Sequence[int]]
) -> dict[int, np.ndarray]:
    """Rows `(image, *position)` in images of the `stored` shapes, as rows in those images resized."""
    zoom = np.divide(shapes, stored)
    return {
        label: np.column_stack([rows[:, 0], ((rows[:, 1:] + 0.5) * zoom[rows[:, 0]]).astype(rows.dtype)])
        for label, rows in anchors.items()
    }
