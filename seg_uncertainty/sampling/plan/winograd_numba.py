"""The transforms of Lavin and Gray's F(4×4, 3×3): channels-last maps to their tiles' spectra, and back.

One tile at a time stays in the cache. Inner loops run over the channels, so that they compile to vector code.
"""

from typing import Any

import numpy as np
from numba import njit, prange

from seg_uncertainty.moments.numba_kernels import launch

f32 = np.float32
Pair = tuple[int, int]
_OPTIONS: dict[str, Any] = {"cache": True, "nogil": True, "fastmath": {"contract"}}

_TILE, _SIDE = 4, 6  # of a tile of the output, and of the window that it reads
# These round less than the usual 0, ±1, ±2.
_POINTS = (0, 0.625, -0.625, 1.5, -1.5)


def _powers(count: int) -> np.ndarray:
    """The matrix that evaluates a polynomial of `count` terms at the points, and at infinity."""
    finite = np.vander(_POINTS, count, increasing=True)
    return np.vstack([finite, np.eye(count)[-1]])


# Numba compiles these two into the code, and leaves out their zeros, which the rounding makes exact.
_THERE = np.linalg.inv(_powers(_SIDE)).T.round(12).astype(f32, order="C")
_BACK = _powers(_TILE).T.astype(f32, order="C")
# From a kernel's 9 taps to its spectrum's 36 points.
TAPS = np.kron(_powers(3), _powers(3)).astype(f32)


def read(maps: np.ndarray, padding: Pair, grid: Pair, first: int, spectra: np.ndarray) -> None:
    """Fill `(tiles, 36, C)` spectra from `(N, H, W, C)` maps, from the tile `first` on.

    Each image has a `grid` of tiles, and they are numbered through all the images.
    """
    launch(_read_share, _read, maps, padding, grid, first, spectra)


def write(
    spectra: np.ndarray, bias: np.ndarray, relu: bool, grid: Pair, first: int, maps: np.ndarray
) -> None:
    """The way back, from the products of spectra."""
    floor = f32(0 if relu else -np.inf)
    launch(_write_share, _write, spectra, bias, floor, grid, first, maps)


@njit(parallel=True, **_OPTIONS)
def _read(maps: np.ndarray, padding: Pair, grid: Pair, first: int, spectra: np.ndarray, workers: int) -> None:
    above, left = padding
    rows, columns = grid
    for worker in prange(workers):
        _read_share(maps, (above, left), (rows, columns), first, spectra, np.int64(worker), workers)


@njit(**_OPTIONS)
def _read_share(
    maps: np.ndarray,
    padding: Pair,
    grid: Pair,
    first: int,
    spectra: np.ndarray,
    worker: np.int64,
    workers: int,
) -> None:
    _, height, width, channels = maps.shape
    window, half = _scratch(channels), _scratch(channels)
    for tile in range(len(spectra) * worker // workers, len(spectra) * (worker + 1) // workers):
        image, top, left = _corner(first + tile, grid)
        for point in range(_SIDE * _SIDE):
            y = top - padding[0] + point // _SIDE
            x = left - padding[1] + point % _SIDE
            if 0 <= y < height and 0 <= x < width:
                for channel in range(channels):
                    window[point, channel] = maps[image, y, x, channel]
            else:
                window[point] = 0
        _transform(_THERE, window, half, _SIDE)
        _transform(_THERE, half, spectra[tile], _SIDE)


@njit(parallel=True, **_OPTIONS)
def _write(
    spectra: np.ndarray,
    bias: np.ndarray,
    floor: np.float32,
    grid: Pair,
    first: int,
    maps: np.ndarray,
    workers: int,
) -> None:
    rows, columns = grid
    for worker in prange(workers):
        _write_share(spectra, bias, floor, (rows, columns), first, maps, np.int64(worker), workers)


@njit(**_OPTIONS)
def _write_share(
    spectra: np.ndarray,
    bias: np.ndarray,
    floor: np.float32,
    grid: Pair,
    first: int,
    maps: np.ndarray,
    worker: np.int64,
    workers: int,
) -> None:
    _, height, width, channels = maps.shape
    half, pixels = _scratch(channels), _scratch(channels)
    for tile in range(len(spectra) * worker // workers, len(spectra) * (worker + 1) // workers):
        image, top, left = _corner(first + tile, grid)
        _transform(_BACK, spectra[tile], half, _SIDE)
        _transform(_BACK, half, pixels, _TILE)
        for y in range(min(_TILE, height - top)):
            for x in range(min(_TILE, width - left)):
                for channel in range(channels):
                    value = pixels[y * _TILE + x, channel] + bias[channel]
                    # NaN stays NaN, as in torch's ReLU.
                    maps[image, top + y, left + x, channel] = floor if value < floor else value


@njit(**_OPTIONS)
def _corner(tile: int, grid: Pair) -> tuple[int, int, int]:
    """A tile's image, and its first row and column of pixels."""
    image, place = divmod(tile, grid[0] * grid[1])
    row, column = divmod(place, grid[1])
    return image, row * _TILE, column * _TILE


@njit(**_OPTIONS)
def _scratch(channels: int) -> np.ndarray:
    """Room for a window. It starts on a cache line, so that no vector lies across two."""
    size = _SIDE * _SIDE * channels
    room = np.empty(size + 16, f32)
    start = 16 - np.int64(room.ctypes.data) // 4 % 16
    return room[start : start + size].reshape(_SIDE * _SIDE, channels)


@njit(inline="always", **_OPTIONS)
def _transform(matrix: np.ndarray, source: np.ndarray, target: np.ndarray, lines: int) -> None:
    """Multiply each of so many lines of six pixels by `matrix`, and store it as a column.

    So a second call transforms the other axis, and turns the tile back.
    """
    for line in range(lines):
        at = line * _SIDE
        for channel in range(source.shape[1]):
            # All are read before any is written, which spares reading them again.
            values = (
                source[at, channel],
                source[at + 1, channel],
                source[at + 2, channel],
                source[at + 3, channel],
                source[at + 4, channel],
                source[at + 5, channel],
            )
            for row in range(len(matrix)):
                total = f32(-0.0)  # adding to this zero compiles to nothing
                for column in range(_SIDE):
                    if matrix[row, column] != 0:
                        total += matrix[row, column] * values[column]
                target[row * lines + line, channel] = total
