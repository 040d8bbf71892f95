"""Predicting a large input tile by tile, in memory that does not grow with it."""

from collections.abc import Iterator, Sequence
from itertools import islice

import torch
from torch import Tensor

from seg_uncertainty.core.prediction import Block
from seg_uncertainty.inference.fields import FieldStack
from seg_uncertainty.inference.layout import Layout
from seg_uncertainty.inference.predictor import Description, Images, Predictor, Wrapper, predict_with_void
from seg_uncertainty.inference.tiling import Axis, blend_tiles, tile_views, with_context

# Small tiles are joined into blocks of this many probabilities, so that what follows runs once for many.
_BLOCK_VALUES = 2**21


class Tiled(Wrapper):
    """Cuts its input as `layout` says, predicts the tiles in batches, and cross-fades their fields."""

    def __init__(self, inner: Predictor, layout: Layout) -> None:
        super().__init__(inner)
        self._layout = layout

    def describe(self, example: Images) -> Description:
        # The first tile starts at the origin, so its windows are the input's.
        first = next(tile_views(self._layout.axes(example.shape)))
        return self.inner.describe(Images(tuple(part.stop for part in first), example.read))

    def batch_size(self, images: Tensor) -> int:
        tiled = any(axis.count > 1 for axis in self._axes(Images.of(images)))
        return 1 if tiled else self.inner.batch_size(images)

    def stream(self, images: Images, context: int = 0) -> Iterator[Block]:
        axes, stack = self._axes(images), FieldStack()
        if all(axis.count == 1 for axis in axes):
            yield from self.inner.stream(images)
            return
        pixels = _BLOCK_VALUES // max(8, self._values(images))
        pieces, axes = blend_tiles(self._tiles(images, axes, stack), axes, pixels)
        for window, piece in with_context(pieces, axes, context):
            yield Block(window, stack.unpack(piece.fields))

    def _axes(self, images: Images) -> list[Axis]:
        classes = self._values(images) if self._layout.depends_on_classes(images.shape) else 1
        return self._layout.axes(images.shape, classes)

    def _values(self, images: Images) -> int:
        """The probabilities of a pixel."""
        return self.describe(images).classes * self.parts

    def _tiles(self, images: Images, axes: Sequence[Axis], stack: FieldStack) -> Iterator[Tensor]:
        """Each tile's fields. One without data is not run, once another has shown what the fields are."""
        unread, count, blank = map(images.read, tile_views(axes)), 0, None
        for first in unread:
            count = count or max(1, self.inner.batch_size(first[:1]) // len(first))
            tiles = torch.stack([first, *islice(unread, count - 1)])
            wanted = (~tiles.isnan().flatten(1).all(dim=1) | (blank is None)).tolist()
            if any(wanted):
                batch = (tiles if all(wanted) else tiles[wanted]).flatten(0, 1)
                fields = list(stack.pack(predict_with_void(self.inner, batch)).chunk(sum(wanted)))
                blank = fields[0].new_full((), torch.nan).expand_as(fields[0])
            assert blank is not None
            for is_run in wanted:
                yield fields.pop(0) if is_run else blank.clone()
