"""Choosing the tiles of a large input, and predicting them in memory that does not grow with it."""

import math
from collections.abc import Iterator, Sequence
from itertools import islice
from numbers import Integral

import torch
from torch import Tensor

from seg_uncertainty.core.errors import InputError
from seg_uncertainty.core.limits import AUTO_TILE_PIXELS, AUTO_TILE_VALUES, MAX_CLASSES
from seg_uncertainty.core.prediction import PER_CLASS, Block, Prediction, derive_prediction, tensors_of
from seg_uncertainty.inference.predictor import Description, Images, Predictor, Wrapper, predict_with_void
from seg_uncertainty.inference.tiling import Axis, blend_tiles, tile_views, with_context

Size = int | Sequence[int] | None

# The side of a tile that nobody asked for, by the number of axes that the network sees.
AUTO_TILE = {2: 1024, 3: 128}
# The most pixels times classes in a tile that many classes call for. Blending takes memory too.
_TILE_VALUES = 2**25
_DERIVED = ("labels", "confidence", "entropy", "expected_entropy", "label_sets")
# Small tiles are joined into blocks of this many probabilities, so that what follows runs once for many.
_BLOCK_VALUES = 2**21


class TileLayout:
    """How inputs are cut. `tile` and `overlap` are pixels: one number for all axes, or one for each."""

    def __init__(self, tile: Size = None, overlap: Size = None) -> None:
        self._tile = _whole_numbers("tile", tile, least=1)
        self._overlap = _whole_numbers("overlap", overlap, least=0)
        if self._tile:
            self._sides(max(len(self._tile), len(self._overlap)), self._tile)

    def axes(self, shape: Sequence[int], classes: int = 1) -> list[Axis]:
        if len(shape) not in AUTO_TILE or min(shape) < 1:
            raise InputError(f"an input needs two or three spatial axes, none empty; got {tuple(shape)}")
        if not (tile := self._tile or _automatic_tile(shape, classes)):
            return [Axis(size, size, 0) for size in shape]
        sides = self._sides(len(shape), tile)
        return [Axis(size, *side) for size, side in zip(shape, sides, strict=True)]

    def depends_on_classes(self, shape: Sequence[int]) -> bool:
        return not self._tile and math.prod(shape) * MAX_CLASSES > AUTO_TILE_VALUES

    def _sides(self, count: int, tile: tuple[int, ...]) -> list[tuple[int, int]]:
        tiles = for_each_axis("tile", tile, count)
        overlaps = for_each_axis("overlap", self._overlap or tuple(side // 8 for side in tiles), count)
        sides = list(zip(tiles, overlaps, strict=True))
        for side, overlap in sides:
            if 2 * overlap > side:
                raise InputError(
                    f"the overlap {overlap} is over half the tile {side}; use at most {side // 2}"
                )
        return sides


def _automatic_tile(shape: Sequence[int], classes: int) -> tuple[int, ...]:
    """Its side, or nothing for an input that runs whole."""

    def values(side: int) -> int:
        return classes * math.prod(min(size, side) for size in shape)

    usual, is_large = AUTO_TILE[len(shape)], math.prod(shape) > AUTO_TILE_PIXELS
    if values(usual if is_large else max(shape)) <= AUTO_TILE_VALUES:
        return (usual,) if is_large else ()
    return (next((side for side in range(usual, 32, -32) if values(side) <= _TILE_VALUES), 32),)


def _whole_numbers(name: str, given: Size, least: int) -> tuple[int, ...]:
    if given is None:
        return ()
    values = list(given) if isinstance(given, Sequence) else [given]
    whole = all(isinstance(value, Integral) and not isinstance(value, bool) for value in values)
    if not (values and whole and min(values) >= least):
        raise InputError(
            f"{name} must be a whole number of pixels, at least {least}, or one for each axis; got {given!r}"
        )
    return tuple(map(int, values))


def for_each_axis(name: str, values: tuple[int, ...], count: int) -> tuple[int, ...]:
    if len(values) not in (1, count):
        raise InputError(f"{name} has {len(values)} values for {count} axes; give one, or one for each axis")
    return values * (count // len(values))


class FieldStack:
    """Packs the fields that may be averaged into `(B, F, *spatial)`, and derives the others again.

    Pooling tiles as extra samples would turn their disagreement into seams of false variance.
    """

    def __init__(self) -> None:
        self._widths: dict[str, int] = {}

    def pack(self, prediction: Prediction) -> Tensor:
        parts = {
            name: tensor if name in PER_CLASS else tensor[:, None]
            for name, tensor in tensors_of(prediction).items()
            if name not in _DERIVED and not (name == "variance" and prediction.class_variance is not None)
        }
        self._widths = {name: part.shape[1] for name, part in parts.items()}
        return torch.cat(list(parts.values()), dim=1)

    def unpack(self, fields: Tensor) -> Prediction:
        parts = zip(self._widths, fields.split(list(self._widths.values()), dim=1), strict=True)
        return derive_prediction(
            **{name: (part if name in PER_CLASS else part[:, 0]).contiguous() for name, part in parts}
        )


class Tiled(Wrapper):
    """Cuts its input as `layout` says, predicts the tiles in batches, and cross-fades their fields."""

    def __init__(self, inner: Predictor, layout: TileLayout) -> None:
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
        axes = self._axes(images)
        stack = FieldStack()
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
        description = self.describe(images)
        return description.classes * description.problems

    def _tiles(self, images: Images, axes: Sequence[Axis], stack: FieldStack) -> Iterator[Tensor]:
        """Each tile's fields. One without data is not run, once another has shown what the fields are."""
        unread = map(images.read, tile_views(axes))
        count = 0
        blank = None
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
