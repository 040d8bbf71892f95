"""Predicting at the size that a network was trained at, and giving the results at the input's."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from seg_uncertainty.core.binding import Binding
from seg_uncertainty.core.prediction import Block, mark_void
from seg_uncertainty.core.resizing import check_resizable, resize_images, sides_for
from seg_uncertainty.core.windows import Window, grid, part_of, whole, widened
from seg_uncertainty.inference.fields import FieldStack
from seg_uncertainty.inference.layout import AUTO_TILE, Layout
from seg_uncertainty.inference.predictor import Description, Images, Predictor, Wrapper, fill_missing
from seg_uncertainty.inference.tiled import Tiled


class Resized(Wrapper):
    """Resizes its input to `size`: one side, or one for each axis. The fields come back block by block."""

    def __init__(self, inner: Predictor, size: Sequence[int]) -> None:
        super().__init__(inner)
        self._size = sides_for(size, self.dims)

    def describe(self, example: Images) -> Description:
        return self.inner.describe(Images(self._size, lambda at: part_of(self._read(example)[0], at)))

    def batch_size(self, images: Tensor) -> int:
        return self.inner.batch_size(images.new_zeros(*images.shape[:2], *self._size))

    def binding(self) -> Binding:
        return replace(self.inner.binding(), resize="×".join(map(str, self._size)))

    def stream(self, images: Images, context: int = 0) -> Iterator[Block]:
        (resized, void), stack, shape = self._read(images), FieldStack(), images.shape
        enlarge = partial(_window_of, stack.pack(self.inner.predict(resized)), shape)
        for window in grid(shape, [AUTO_TILE[self.dims]] * self.dims):
            covered = widened(window, context, shape)
            blank = None if void is None else part_of(void, covered)
            yield Block(window, mark_void(stack.unpack(enlarge(covered)), blank))

    def _read(self, images: Images) -> tuple[Tensor, Tensor | None]:
        check_resizable(images.shape)
        pixels, void = fill_missing(images.read(whole(images.shape)))
        return resize_images(pixels, self._size), void


def fitted(source: Predictor, layout: Layout, resize: Sequence[int] | None) -> Predictor:
    """`source` for inputs of any size: resized if that is asked for, and then tiled."""
    tiled = Tiled(source, layout)
    return Resized(tiled, resize) if resize else tiled


def _window_of(fields: Tensor, shape: Sequence[int], window: Window) -> Tensor:
    """A window of `(B, F, *spatial)` fields that are interpolated linearly to `shape`."""
    for dim, (size, part) in enumerate(zip(shape, window, strict=True), 2):
        centres, last = torch.arange(part.start, part.stop, dtype=torch.float64) + 0.5, fields.shape[dim] - 1
        places = (centres * (last + 1) / size - 0.5).clamp(0, last).to(fields.device)
        before, after = (fields.index_select(dim, at.long()) for at in (places.floor(), places.ceil()))
        fields = before.lerp_(after, places.frac().float().view(-1, *[1] * (fields.ndim - dim - 1)))
    return fields
