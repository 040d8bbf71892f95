"""Predicting a large input tile by tile, in memory that does not grow with it.

`TileLayout` chooses the tiles, and `Tiled` predicts them. They come in row-major order, and each axis is
cross-faded in turn. So all that is kept between tiles is the strip that a later neighbour shares. Fields
are `(B, F, *spatial)`, and the blending does not know what they mean.
"""

import itertools
import math
import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from numbers import Integral
from tempfile import SpooledTemporaryFile

import torch
from torch import Tensor

from seg_uncertainty.core.errors import InputError
from seg_uncertainty.core.limits import AUTO_TILE_PIXELS, AUTO_TILE_VALUES, MAX_CLASSES
from seg_uncertainty.core.prediction import PER_CLASS, Block, Prediction, derive_prediction, tensors_of
from seg_uncertainty.core.windows import Window, crop
from seg_uncertainty.inference.predictor import Description, Images, Predictor, Wrapper, predict_with_void

Size = int | Sequence[int] | None

# The most memory that the strips along one axis may take.
STRIP_BYTES = 2**23
# The side of a tile that nobody asked for, by the number of axes that the network sees.
AUTO_TILE = {2: 1024, 3: 128}
# The most pixels times classes in a tile that many classes call for. Blending takes memory too.
_TILE_VALUES = 2**25
_DERIVED = ("labels", "confidence", "entropy", "expected_entropy", "label_sets")
# Small tiles are joined into blocks of this many probabilities, so that what follows runs once for many.
_BLOCK_VALUES = 2**21


@dataclass(frozen=True)
class Axis:
    """Tiles along one axis, in pixels. The overlap is at most half the tile, so at most two tiles meet."""

    size: int
    tile: int
    overlap: int

    @property
    def count(self) -> int:
        return max(1, math.ceil((self.size - self.overlap) / (self.tile - self.overlap)))

    def span(self, index: int) -> slice:
        """The pixels to which a tile contributes."""
        start = index * (self.tile - self.overlap)
        return slice(start, min(start + self.tile, self.size))

    def view(self, index: int) -> slice:
        """The pixels that the network sees. The last tile reaches back, so that all have one size."""
        stop = self.span(index).stop
        return slice(max(0, stop - self.tile), stop)


@dataclass(frozen=True)
class TileFields:
    """Fields that cover `window`. `index` is their place in the grid of tiles."""

    index: tuple[int, ...]
    window: Window
    fields: Tensor


def tile_views(axes: Sequence[Axis]) -> Iterator[Window]:
    """The windows that the network sees, in row-major order."""
    return itertools.product(*(map(axis.view, range(axis.count)) for axis in axes))


def blend_tiles(
    tiles: Iterable[Tensor], axes: Sequence[Axis], pixels: int = 0
) -> tuple[Iterator[TileFields], list[Axis]]:
    """Disjoint finished pieces that cover the input, from the fields of its tiles, which we may change.

    Neighbours are joined into pieces of up to about `pixels`. The axes that come back are those pieces'.
    """
    pieces, axes = _pieces(tiles, axes), list(axes)
    for number, axis in reversed(list(enumerate(axes))):
        if axis.overlap:
            pieces = _cross_fade(pieces, number, axis)
        count = pixels // math.prod(min(each.tile, each.size) for each in axes)
        if min(count, axis.count) > 1 and all(later.count == 1 for later in axes[number + 1 :]):
            pieces = _joined(pieces, number, count)
            axes[number] = Axis(axis.size, count * (axis.tile - axis.overlap) + axis.overlap, axis.overlap)
    return pieces, axes


def with_context(
    pieces: Iterable[TileFields], axes: Sequence[Axis], halo: int
) -> Iterator[tuple[Window, TileFields]]:
    """Disjoint windows that cover the input, each with a piece that reaches `halo` beyond it.

    The windows lag a halo behind the pieces, because the context ahead is known only then.
    """
    for number in reversed(range(len(axes)) if halo else ()):
        pieces = _extend_back(pieces, number, axes[number], 2 * halo)
    for piece in pieces:
        window = []
        for index, outer, axis in zip(piece.index, piece.window, axes, strict=True):
            stop = axis.size if index == axis.count - 1 else outer.stop - halo
            window.append(slice(max(0, axis.span(index).start - halo), stop))
        if all(part.start < part.stop for part in window):
            yield tuple(window), piece


def _pieces(tiles: Iterable[Tensor], axes: Sequence[Axis]) -> Iterator[TileFields]:
    indices = itertools.product(*(range(axis.count) for axis in axes))
    for index, view, fields in zip(indices, tile_views(axes), tiles, strict=True):
        span = tuple(map(Axis.span, axes, index))
        yield TileFields(index, span, crop(fields, view, span))


def _joined(pieces: Iterable[TileFields], number: int, count: int) -> Iterator[TileFields]:
    """Every `count` pieces along one axis as one. They must follow each other."""

    def place(piece: TileFields) -> tuple[int, ...]:
        return (*piece.index[:number], piece.index[number] // count, *piece.index[number + 1 :])

    for index, neighbours in itertools.groupby(pieces, place):
        row = list(neighbours)
        span = slice(row[0].window[number].start, row[-1].window[number].stop)
        fields = torch.cat([piece.fields for piece in row], 2 + number)
        yield _respan(TileFields(index, row[0].window, fields), number, span, fields)


class _Strips:
    """For each line of tiles along one axis, the end of its latest tile.

    Together they are as wide as the input, so past a fixed size they move to a temporary file.
    """

    def __init__(self, number: int) -> None:
        self._number = number
        self._file = SpooledTemporaryFile(STRIP_BYTES)  # noqa: SIM115 - see close
        self._places: dict[tuple[int, ...], tuple[int, torch.Size]] = {}
        self._room: dict[tuple[int, ...], int] = {}

    def before(self, piece: TileFields) -> Tensor:
        offset, shape = self._places[self._line(piece)]
        strip = torch.empty(shape, dtype=piece.fields.dtype, device="cpu")
        self._file.seek(offset)
        self._file.readinto(strip.numpy().data)
        return strip.to(piece.fields.device)

    def keep(self, piece: TileFields, width: int) -> None:
        dim, line = 2 + self._number, self._line(piece)
        width = min(width, piece.fields.shape[dim])
        strip = piece.fields.narrow(dim, piece.fields.shape[dim] - width, width).contiguous().cpu()
        if strip.nbytes <= self._room.get(line, 0):
            self._file.seek(self._places[line][0])
        else:
            self._file.seek(0, os.SEEK_END)
            self._room[line] = strip.nbytes
        self._places[line] = self._file.tell(), strip.shape
        self._file.write(strip.numpy().data)

    def close(self) -> None:
        self._file.close()

    def _line(self, piece: TileFields) -> tuple[int, ...]:
        # In row-major order, lines that differ on an earlier axis are never open together.
        return piece.index[self._number + 1 :]


def _cross_fade(pieces: Iterable[TileFields], number: int, axis: Axis) -> Iterator[TileFields]:
    dim, stride = 2 + number, axis.tile - axis.overlap
    # The outgoing tile's weight. It is flat at both ends, where one of the tiles has the least context.
    fade = torch.cos((torch.arange(axis.overlap, device="cpu") + 0.5) * (math.pi / 2 / axis.overlap)).square()
    with closing(_Strips(number)) as strips:
        for piece in pieces:
            fields, start = piece.fields, piece.window[number].start
            if piece.index[number] > 0:
                fade = fade.to(fields)
                weight = fade.view(-1, *[1] * (fields.ndim - dim - 1))
                fields.narrow(dim, 0, axis.overlap).lerp_(strips.before(piece), weight)
            if piece.index[number] < axis.count - 1:
                strips.keep(piece, axis.overlap)
                piece = _respan(piece, number, slice(start, start + stride), fields.narrow(dim, 0, stride))
            yield piece


def _extend_back(pieces: Iterable[TileFields], number: int, axis: Axis, width: int) -> Iterator[TileFields]:
    dim = 2 + number
    with closing(_Strips(number)) as strips:
        for piece in pieces:
            if piece.index[number] > 0:
                fields = torch.cat([strips.before(piece), piece.fields], dim)
                stop = piece.window[number].stop
                piece = _respan(piece, number, slice(stop - fields.shape[dim], stop), fields)
            if piece.index[number] < axis.count - 1:
                strips.keep(piece, width)
            yield piece


def _respan(piece: TileFields, number: int, span: slice, fields: Tensor) -> TileFields:
    return TileFields(piece.index, (*piece.window[:number], span, *piece.window[number + 1 :]), fields)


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
            tiles = torch.stack([first, *itertools.islice(unread, count - 1)])
            wanted = (~tiles.isnan().flatten(1).all(dim=1) | (blank is None)).tolist()
            if any(wanted):
                batch = (tiles if all(wanted) else tiles[wanted]).flatten(0, 1)
                fields = list(stack.pack(predict_with_void(self.inner, batch)).chunk(sum(wanted)))
                blank = fields[0].new_full((), torch.nan).expand_as(fields[0])
            assert blank is not None
            for is_run in wanted:
                yield fields.pop(0) if is_run else blank.clone()
