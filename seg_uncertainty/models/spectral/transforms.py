"""The matrices that take a window of a map, and a kernel, to where convolving them is multiplying them.

Tiles are small, so real matrix products serve in place of an FFT: down the rows, then along the columns.
"""

import math
from functools import lru_cache
from typing import NamedTuple

import torch
from torch import Tensor

Pair = tuple[int, int]

# For 3×3 kernels and tiles of 4×4. These points round less than the usual 0, ±1, ±2.
WINOGRAD_KERNEL, WINOGRAD_TILE, _POINTS = (3, 3), (4, 4), (0, 0.625, -0.625, 1.5, -1.5)


class Transforms(NamedTuple):
    """The matrices into a spectrum: `rows` to G bands, `columns` to P values each, `kernel` to all."""

    rows: Tensor
    columns: Tensor
    columns_back: Tensor
    rows_back: Tensor
    kernel: Tensor


@lru_cache(256)
@torch.inference_mode(False)
def transforms(tile: Pair, kernel: Pair) -> Transforms:
    matrices = _winograd() if kernel == WINOGRAD_KERNEL else _fourier(tile, kernel)
    return Transforms(*(matrix.float().contiguous() for matrix in matrices))


def _fourier(tile: Pair, kernel: Pair) -> Transforms:
    """Overlap-save. A complex product is three real ones (Gauss), whose sums are part of the matrices."""
    height, width = tile[0] + kernel[0] - 1, tile[1] + kernel[1] - 1

    def waves(side: int) -> Tensor:
        steps = torch.arange(side, dtype=torch.float64, device="cpu")
        return torch.exp(-2j * math.pi / side * steps.outer(steps))

    # The input is real, so half of the rows' frequencies give the rest; those count twice on the way back.
    down, along = waves(height)[: height // 2 + 1], waves(width)
    counts = down.real.new_tensor([1 if 2 * row % height == 0 else 2 for row in range(len(down))])
    up = (down.conj() * counts[:, None] / (height * width))[:, : tile[0]]
    # (a + ib)(c + id) = (1 + i)·(a + b)c + i·a(d − c) − b(c + d)
    data = torch.cat([along, 1j * along], 1)
    back = torch.cat([factor * along.conj()[: tile[1]] for factor in (1 + 1j, 1j, -1)], 1)
    taps = (down[:, None, : kernel[0], None] * along[:, None, : kernel[1]]).conj().flatten(2)
    return Transforms(
        torch.stack([down.real, down.imag], 1).flatten(0, 1),
        torch.cat([data.real + data.imag, data.real, data.imag]),
        torch.cat([back.real, back.imag]),
        torch.stack([up.real, -up.imag], 1).flatten(0, 1).T,
        torch.cat([taps.real, taps.imag - taps.real, taps.real + taps.imag], 1).flatten(0, 1),
    )


def _winograd() -> Transforms:
    """Polynomials are evaluated at real points and at infinity (Lavin and Gray's F(4×4, 3×3))."""

    def powers(count: int) -> Tensor:
        finite = [[point**power for power in range(count)] for point in _POINTS]
        return torch.tensor([*finite, [0] * (count - 1) + [1]], dtype=torch.float64, device="cpu")

    data, back, taps = powers(6).inverse().T, powers(4).T, powers(3)
    return Transforms(data, data, back, back, torch.kron(taps, taps))
