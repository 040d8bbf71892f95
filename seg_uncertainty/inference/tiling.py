"""Cutting a large input into tiles, and blending their results as a stream.

Tiles come in row-major order, and each axis is cross-faded in turn. So all that is kept between tiles is
the strip that a later neighbour shares. Fields are `(B, F, *spatial)`; nothing here knows what they mean.
"""

import itertools
import math
import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from tempfile import SpooledTemporaryFile

import torch
from torch import Tensor

from seg_uncertainty.core.windows import Window, crop

# The most memory that the strips along one axis may take.
STRIP_BYTES = 2**23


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
