"""Windows of a data set as the network sees them, at their own size or at that of `--resize`."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import numpy as np
import torch

from seg_uncertainty.core.input_spec import sides_for
from seg_uncertainty.core.normalization import Normalization, match_channels
from seg_uncertainty.core.resize_rule import Resize, sides_at
from seg_uncertainty.core.resizing import check_resizable, resize_images
from seg_uncertainty.core.windows import Window, nearest_grid, whole
from seg_uncertainty.data.statistics import normalization_for
from seg_uncertainty.training.examples import CACHE_BYTES, Examples, Patch

# The stride of the usual encoders.
SIZE_MULTIPLE = 32


class NetworkInputs:
    """Normalised float32 patches with `channels` channels and `dims` spatial axes."""

    def __init__(
        self,
        examples: Examples,
        shapes: Sequence[tuple[int, ...]],
        normalization: Normalization,
        *,
        channels: int,
        dims: int,
    ) -> None:
        self.shapes, self.dims = shapes, dims
        self._examples, self._normalization, self._channels = examples, normalization, channels
        self._statistics: dict[int, Normalization] = {}

    def read(self, index: int, window: Window) -> Patch:
        """For a 2D network on a volume, `window` is one slice thick along its last axis."""
        patch = self._examples.read(index, window)
        if len(window) > self.dims:
            patch = patch[:, :, 0]
        pixels = match_channels(patch.pixels, self._channels, str(self._examples.items[index].image))
        return Patch(self._normalization_of(index).apply(pixels, patch.valid), patch.valid, patch.labels)

    def _normalization_of(self, index: int) -> Normalization:
        """Per-image statistics come from the whole image, as they do in prediction, never from the crop."""
        if not self._normalization.per_image:
            return self._normalization
        if index not in self._statistics:
            with self._examples.items[index].open() as source:
                self._statistics[index] = normalization_for(source, self._normalization, self._channels)
        return self._statistics[index]


class ResizedInputs(NetworkInputs):
    """Each image, or each slice for a 2D network, resized as prediction does it. Labels are never mixed."""

    def __init__(self, *arguments: Any, resize: Resize, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self._stored, self._size = self.shapes, sides_for(resize, self.dims)
        for shape in self._stored:
            check_resizable(shape[: self.dims])
        self.shapes = [(*sides_at(self._size, shape), *shape[self.dims :]) for shape in self._stored]
        largest = max((int(np.prod(shape[: self.dims])) for shape in self.shapes), default=1)
        each = 4 * (self._channels + 1) * largest
        self._resized = lru_cache(max(1, CACHE_BYTES // each))(self._resize)

    def read(self, index: int, window: Window) -> Patch:
        return self._resized(index, *(part.start for part in window[self.dims :]))[window[: self.dims]]

    def _resize(self, index: int, *depth: int) -> Patch:
        shape = self._stored[index][: self.dims]
        patch = super().read(index, (*whole(shape), *(slice(at, at + 1) for at in depth)))
        pixels = resize_images(torch.from_numpy(patch.pixels).movedim(-1, 0)[None], self._size)
        centres = nearest_grid(shape, self.shapes[index][: self.dims])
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
