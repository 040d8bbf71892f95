"""A stride-1 convolution and its gradients, from the spectra of tiles, and the choice of when that pays.

A 7×7 kernel on 64 channels needs a sixth of the multiplications, and a 3×3 kernel on many about a quarter.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from seg_uncertainty.models.spectral.tiles import Block, Windows, blocks
from seg_uncertainty.models.spectral.transforms import (
    WINOGRAD_KERNEL,
    WINOGRAD_TILE,
    Pair,
    Transforms,
    transforms,
)

_SIDES = (8, 12, 16, 20, 26)  # of a Fourier tile
_LARGEST_KERNEL = 15
_SPECTRUM_BYTES = 40 * 2**20


def could_gain(weight: Sequence[int]) -> bool:
    """Whether weights of this shape may, on maps that are large enough."""
    if len(weight) != 4 or weight[1] < 16:
        return False
    if tuple(weight[2:]) == WINOGRAD_KERNEL:
        return weight[0] >= 128 and weight[1] >= 256
    return all(5 <= side <= _LARGEST_KERNEL for side in weight[2:])


@dataclass(frozen=True)
class SpectralConvolution:
    """Convolves float32 maps of one `size` on the CPU, with zero `padding` less than the `kernel`."""

    size: Pair
    kernel: Pair
    padding: Pair
    tile: Pair

    @classmethod
    def choose(
        cls, shape: Sequence[int], weight: Sequence[int], padding: Sequence[int], uses: int, gain: float
    ) -> "SpectralConvolution | None":
        """The cheapest, where one spectrum serves `uses` batches of `shape`.

        None unless it takes `gain` times fewer operations than the direct one, which does each faster.
        """
        (images, _, *size), (outputs, channels, *kernel) = shape, weight
        out = [n + 2 * p - k + 1 for n, p, k in zip(size, padding, kernel, strict=True)]
        if not could_gain(weight) or min(*out, *size, images) < 1:
            return None
        if not all(0 <= p < k for p, k in zip(padding, kernel, strict=True)):
            return None
        tiles: list[Any] = [WINOGRAD_TILE]
        if tuple(kernel) != WINOGRAD_KERNEL:
            tiles = [[math.ceil(n / math.ceil(n / side)) for n in out] for side in _SIDES]
        best, least = None, uses * images * math.prod(out) * math.prod(weight) / gain
        for tile in tiles:
            option = cls(*((pair[0], pair[1]) for pair in (size, kernel, padding, tile)))
            if (cost := option._cost(channels, outputs, images, uses)) < least:
                best, least = option, cost
        return best

    def spectrum(self, weight: Tensor) -> Tensor:
        """`(O, C, h, w)` to `(G, P, C, O)`."""
        t, taps = self._transforms, weight.permute(2, 3, 1, 0)
        return (t.kernel @ taps.reshape(math.prod(self.kernel), -1)).view(-1, len(t.columns), *taps.shape[2:])

    def convolve(
        self, images: Tensor, spectrum: Tensor, outputs: int, kept: list[Tensor] | None = None
    ) -> Tensor:
        """The first `outputs` channels, channels-last. `kept` receives what `gradients` needs."""
        t, (bands, products, channels, width) = self._transforms, spectrum.shape
        out = _empty(images, outputs, self._out)
        source, target = images.permute(0, 2, 3, 1), out.permute(0, 2, 3, 1)
        reading, writing = self._windows
        for block in self._blocks(len(images)):
            rows = reading.read(t.rows, source, block, bands)
            mixed = out.new_empty(bands, len(t.columns_back), math.prod(map(len, block)) * width)
            # A band at a time stays in the cache from one product to the next.
            for row, kernel, result in zip(rows, spectrum, mixed, strict=True):
                data = (t.columns @ row).view(products, -1, channels)
                torch.mm(t.columns_back, data.bmm(kernel).view(products, -1), out=result)
                if kept is not None:
                    kept.append(data)
            writing.write(t.rows_back @ mixed.view(len(t.rows), -1), target, block)
        return out

    def gradients(self, gradient: Tensor, spectrum: Tensor, kept: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
        """Of the images and of the weights: `convolve` backwards, with each matrix transposed."""
        t, (bands, products, channels, outputs) = self._transforms, spectrum.shape
        of_images, of_spectrum = _empty(gradient, channels, self.size).zero_(), torch.empty_like(spectrum)
        source, target = gradient.permute(0, 2, 3, 1), of_images.permute(0, 2, 3, 1)
        (reading, writing), data = self._windows, iter(kept)
        for index, block in enumerate(self._blocks(len(gradient))):
            mixed = writing.read(t.rows_back.T.contiguous(), source, block, bands)
            rows = gradient.new_empty(bands, t.columns.shape[1], math.prod(map(len, block)) * channels)
            for result, kernel, of_kernel, row in zip(mixed, spectrum, of_spectrum, rows, strict=True):
                product = (t.columns_back.T @ result).view(products, -1, outputs)
                of_kernel.baddbmm_(next(data).mT, product, beta=min(index, 1))
                torch.mm(t.columns.T, product.bmm(kernel.mT).view(products, -1), out=row)
            reading.add(t.rows.T @ rows.view(len(t.rows), -1), target, block)
        of_taps = t.kernel.T @ of_spectrum.view(-1, channels * outputs)
        return of_images, of_taps.view(*self.kernel, channels, outputs).permute(3, 2, 0, 1)

    @property
    def _transforms(self) -> Transforms:
        return transforms(self.tile, self.kernel)

    @property
    def _out(self) -> list[int]:
        return [n + 2 * p - k + 1 for n, p, k in zip(self.size, self.padding, self.kernel, strict=True)]

    @property
    def _counts(self) -> list[int]:
        return [math.ceil(n / side) for n, side in zip(self._out, self.tile, strict=True)]

    @property
    def _windows(self) -> tuple[Windows, Windows]:
        """Of the input and of the output."""
        size = self.tile[0] + self.kernel[0] - 1, self.tile[1] + self.kernel[1] - 1
        return Windows(size, self.tile, self.padding), Windows(self.tile, self.tile)

    def _blocks(self, images: int) -> Iterator[Block]:
        """Enough tiles to pay for reading the kernel's spectrum, and few enough to stay in the cache."""
        return blocks([images, *self._counts], max(48, 3072 // math.prod(self.tile)))

    def _cost(self, channels: int, outputs: int, images: int, uses: int) -> float:
        """In multiplications. Writing a value of the kernel's spectrum counts as 24, and reading it as 12."""
        t = self._transforms
        bands, spectrum = len(t.kernel) // len(t.columns), len(t.kernel) * channels * outputs
        if 4 * spectrum > _SPECTRUM_BYTES:
            return math.inf
        there = channels * (t.rows.numel() * self.tile[1] + bands * t.columns.numel())
        back = outputs * (t.rows_back.numel() * self.tile[1] + bands * t.columns_back.numel())
        tiles = images * math.prod(self._counts)
        return (
            uses * (tiles * (there + spectrum + back) + 12 * spectrum)
            + (math.prod(self.kernel) + 24) * spectrum
        )


def _empty(like: Tensor, channels: int, size: Sequence[int]) -> Tensor:
    shape = len(like), channels, *size
    return torch.empty(shape, dtype=like.dtype, device=like.device, memory_format=torch.channels_last)
