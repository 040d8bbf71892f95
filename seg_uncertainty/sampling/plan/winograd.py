"""A 3×3 convolution on the CPU with a quarter of the multiplications, by Winograd's method.

Numba takes tiles of 4×4 pixels to their spectra and back. In between, each of the 36 points of a spectrum has
its own matrix product.
"""

import math
from collections.abc import Sequence
from types import ModuleType

import numpy as np
import torch
from torch import Tensor

from seg_uncertainty.models.spectral import SPECTRUM_BYTES
from seg_uncertainty.moments.backends import load
from seg_uncertainty.sampling.plan.kernel import Geometry, Kernel, convolve_packed, has_onednn, pack

_TILE, _POINTS = 4, 36
# Enough to pay for reading the kernel's spectrum, and few enough to stay in the cache.
_BLOCK_TILES = 320
_FEWEST_CHANNELS = 32
_LEAST_GAIN = 1.25
# On AMD's CPUs, this grouped 1×1 convolution of oneDNN's is twice as fast as torch's matrix products.
_PRODUCTS = Geometry((1, 1), (0, 0), (1, 1), False, (0, 0), _POINTS)


def suits_winograd(weight: Sequence[int]) -> bool:
    """Whether weights of this shape may gain, on maps that are large enough."""
    outputs, channels, *kernel = weight
    fits = 4 * _POINTS * outputs * channels <= SPECTRUM_BYTES
    return kernel == [3, 3] and min(outputs, channels) >= _FEWEST_CHANNELS and fits


class WinogradConvolution:
    """Convolves channels-last float32 maps of one size. It is fastest on as many as `shape` has."""

    def __init__(self, kernel: Kernel, shape: Sequence[int], transforms: ModuleType) -> None:
        self._transforms = transforms
        self._padding, self._relu = kernel.geometry.padding, kernel.relu
        self._size = _output_size(shape, kernel)
        self._grid = _grid(self._size)
        # oneDNN packs the weights for one count of tiles, so every block has that count.
        tiles = shape[0] * math.prod(self._grid)
        self._block = math.ceil(tiles / _blocks(tiles))
        self._packed = has_onednn()
        self._spectrum = self._spectrum_of(kernel.weight.detach())
        bias = kernel.weight.new_zeros(len(kernel.weight)) if kernel.bias is None else kernel.bias
        self._bias = bias.detach().float().contiguous().numpy()

    @classmethod
    def choose(cls, kernel: Kernel, shape: Sequence[int], uses: int) -> "WinogradConvolution | None":
        """None unless it pays where the kernel's spectrum serves `uses` images, and Numba loads."""
        size = _output_size(shape, kernel)
        if min(size) < 1 or _gain(kernel.weight.shape, size, uses) < _LEAST_GAIN:
            return None
        transforms = load("seg_uncertainty.sampling.plan.winograd_numba")
        return cls(kernel, shape, transforms) if isinstance(transforms, ModuleType) else None

    def __call__(self, values: Tensor) -> Tensor:
        result = values.new_empty(len(values), *self._size, len(self._bias))
        block = values.new_empty(self._block, _POINTS, values.shape[1]).numpy()
        source, target = values.detach().permute(0, 2, 3, 1).numpy(), result.numpy()
        tiles = len(values) * math.prod(self._grid)
        for first in range(0, tiles, self._block):
            count = min(self._block, tiles - first)
            self._transforms.read(source, self._padding, self._grid, first, block[:count])
            block[count:] = 0
            products = self._multiply(block)
            self._transforms.write(products[:count], self._bias, self._relu, self._grid, first, target)
            del products  # so that the next block's take the same memory, which is still in the cache
        return result.permute(0, 3, 1, 2)

    def _spectrum_of(self, weight: Tensor) -> Tensor:
        """`(O, C, 3, 3)` to `(36, O, C)`, or to oneDNN's form of that."""
        outputs, channels = weight.shape[:2]
        taps = weight.permute(2, 3, 0, 1).reshape(9, -1)
        spectrum = torch.from_numpy(self._transforms.TAPS) @ taps
        if not self._packed:
            return spectrum.view(_POINTS, outputs, channels)
        shape = 1, _POINTS * channels, 1, self._block
        return pack(spectrum.view(-1, channels, 1, 1), _PRODUCTS, shape)

    def _multiply(self, block: np.ndarray) -> np.ndarray:
        """`(tiles, 36, C)` to `(tiles, 36, O)`. NumPy's views are quicker: sampling intercepts torch's."""
        if not self._packed:
            products = torch.einsum("tpc,poc->tpo", torch.from_numpy(block), self._spectrum)
            return products.contiguous().numpy()
        row = torch.from_numpy(block.reshape(1, 1, self._block, -1).transpose(0, 3, 1, 2))
        products = convolve_packed(row, self._spectrum, None, _PRODUCTS, relu=False)
        return products.numpy().transpose(0, 2, 3, 1).reshape(self._block, _POINTS, -1)


def _output_size(shape: Sequence[int], kernel: Kernel) -> list[int]:
    return [size + 2 * margin - 2 for size, margin in zip(shape[2:], kernel.geometry.padding, strict=True)]


def _grid(size: Sequence[int]) -> tuple[int, int]:
    return math.ceil(size[0] / _TILE), math.ceil(size[1] / _TILE)


def _blocks(tiles: int) -> int:
    return math.ceil(tiles / _BLOCK_TILES)


def _gain(weight: Sequence[int], size: Sequence[int], uses: int) -> float:
    """The speed over a direct convolution of one image. The unit of time is a multiplication with AVX-512."""
    multiplication = 1 if torch.backends.cpu.get_cpu_capability() == "AVX512" else 2
    outputs, channels = weight[:2]
    tiles = math.prod(_grid(size))
    spectrum = _POINTS * outputs * channels
    transforms = tiles * (1000 * channels + 800 * outputs)
    products = 1.15 * multiplication * tiles * spectrum
    calls = _blocks(tiles) * (18 * spectrum + 1e7)
    building = 600 * spectrum / uses
    direct = multiplication * math.prod(size) * math.prod(weight)
    return direct / (transforms + products + calls + building)
