"""Predicting at the size that a network was trained at, and giving the results at the input's."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial

from torch import Tensor

from seg_uncertainty.core.binding import Binding
from seg_uncertainty.core.prediction import Block, mark_void
from seg_uncertainty.core.resizing import check_resizable, enlarged_window, resize_images, sides_for
from seg_uncertainty.core.windows import grid, part_of, whole, widened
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
        enlarge = partial(enlarged_window, stack.pack(self.inner.predict(resized)), shape)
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
