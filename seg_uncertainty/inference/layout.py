"""Choosing the tiles for an input."""

import math
from collections.abc import Sequence
from numbers import Integral

from seg_uncertainty.core.errors import InputError
from seg_uncertainty.core.limits import AUTO_TILE_PIXELS, AUTO_TILE_VALUES, MAX_CLASSES
from seg_uncertainty.inference.tiling import Axis

Size = int | Sequence[int] | None

# The side of a tile that nobody asked for, by the number of axes that the network sees.
AUTO_TILE = {2: 1024, 3: 128}
# The most pixels times classes in a tile that many classes call for. Blending takes memory too.
_TILE_VALUES = 2**25


class Layout:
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
