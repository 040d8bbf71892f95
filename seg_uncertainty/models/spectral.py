"""Dense 2D convolution on the CPU with fewer multiplications: a product of spectra, tile by tile.

A 7×7 kernel on 64 channels needs a sixth of the multiplications.
"""

import itertools
import math
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.autograd.function import once_differentiable
from torch.overrides import TorchFunctionMode

from seg_uncertainty.models import methods

Pair = tuple[int, int]

# Some images, and some rows and columns of their tiles.
TileBlock = tuple[range, ...]
_SIDES = (8, 12, 16, 20, 26)  # of a Fourier tile
_LARGEST_KERNEL = 15
SPECTRUM_BYTES = 40 * 2**20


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
    """Tiles are small, so real matrix products serve in place of an FFT: down the rows, then the columns."""
    matrices = _fourier(tile, kernel)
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


def blocks(counts: Sequence[int], tiles: int) -> Iterator[TileBlock]:
    """Cover `counts` images, rows and columns with blocks of about so many tiles."""
    spans: list[list[range]] = []
    for count in reversed(counts):
        step = math.ceil(count / max(1, round(count / tiles)))
        spans.insert(0, [range(count)[start : start + step] for start in range(0, count, step)])
        tiles = max(1, tiles // step)
    return itertools.product(*spans)


@dataclass(frozen=True)
class Windows:
    """Windows of `size`, one every `step` pixels, from `padding` before the maps. Outside is zero."""

    size: Pair
    step: Pair
    padding: Pair = (0, 0)

    def read(self, matrix: Tensor, maps: Tensor, block: TileBlock, bands: int) -> Iterator[Tensor]:
        """`matrix` times the windows' rows, in bands of `(row × column, tile × channel)`.

        Windows side by side share the product, and are only cut apart a band at a time, in the cache.
        """
        region, margins = self._region(maps, block)
        whole = F.pad(region, margins) if any(margins) else region
        strips = matrix @ whole.flatten(2).unfold(1, self.size[0], self.step[0]).mT
        strips = strips.view(*strips.shape[:2], bands, -1, *whole.shape[2:])
        for band in strips.unfold(4, self.size[1], self.step[1]).permute(2, 3, 6, 0, 1, 4, 5):
            yield band.reshape(len(band) * self.size[1], -1)

    def write(self, windows: Tensor, maps: Tensor, block: TileBlock) -> None:
        """Store `(row, column × tile × channel)` without overlap, less the channels that `maps` lacks."""
        region, margins = self._region(maps, block)
        whole = F.pad(region, margins) if any(margins) else region
        view = self._view(whole)
        view.copy_(windows.view(*view.shape[:-1], -1)[..., : maps.shape[3]])
        if whole is not region:
            region.copy_(whole[:, : region.shape[1], : region.shape[2]])

    def add(self, windows: Tensor, maps: Tensor, block: TileBlock) -> None:
        """Add each window to its place."""
        region, margins = self._region(maps, block)
        whole = F.pad(region, margins)
        view = self._view(whole)
        # Parts of one step each never overlap.
        parts = ([slice(at, at + step) for at in range(0, size, step)] for size, step in self._axes())
        for part in itertools.product(*parts):
            view[part].add_(windows.view(view.shape)[part])
        region.copy_(F.pad(whole, [-margin for margin in margins]))

    def _axes(self) -> Iterator[Pair]:
        return zip(self.size, self.step, strict=True)

    def _region(self, maps: Tensor, block: TileBlock) -> tuple[Tensor, list[int]]:
        """What the block covers of `maps`, and how far it reaches beyond, in the order of `F.pad`."""
        inside, margins = [slice(block[0].start, block[0].stop)], [0, 0]
        for axis, (size, step) in enumerate(self._axes()):
            tiles, padding = block[axis + 1], self.padding[axis]
            start, stop = tiles[0] * step - padding, tiles[-1] * step + size - padding
            inside.append(slice(max(start, 0), stop))
            margins[2:2] = max(-start, 0), max(stop - maps.shape[axis + 1], 0)
        return maps[tuple(inside)], margins

    def _view(self, region: Tensor) -> Tensor:
        for axis, (size, step) in enumerate(self._axes()):
            region = region.unfold(axis + 1, size, step)
        return region.permute(4, 5, 0, 1, 2, 3)


def could_gain(weight: Sequence[int]) -> bool:
    """Whether weights of this shape may, on maps that are large enough."""
    if len(weight) != 4 or weight[1] < 16:
        return False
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
        images, _, *size = shape
        outputs, channels, *kernel = weight
        out = [n + 2 * p - k + 1 for n, p, k in zip(size, padding, kernel, strict=True)]
        if not could_gain(weight) or min(*out, *size, images) < 1:
            return None
        if not all(0 <= p < k for p, k in zip(padding, kernel, strict=True)):
            return None
        tiles = [[math.ceil(n / math.ceil(n / side)) for n in out] for side in _SIDES]
        best = None
        least = uses * images * math.prod(out) * math.prod(weight) / gain
        for tile in tiles:
            option = cls(*((pair[0], pair[1]) for pair in (size, kernel, padding, tile)))
            cost = option._cost(channels, outputs, images, uses)
            if cost < least:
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
        t = self._transforms
        bands, products, channels, width = spectrum.shape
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
        t = self._transforms
        bands, products, channels, outputs = spectrum.shape
        of_images = _empty(gradient, channels, self.size).zero_()
        of_spectrum = torch.empty_like(spectrum)
        source = gradient.permute(0, 2, 3, 1)
        target = of_images.permute(0, 2, 3, 1)
        reading, writing = self._windows
        data = iter(kept)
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

    def _blocks(self, images: int) -> Iterator[TileBlock]:
        """Enough tiles to pay for reading the kernel's spectrum, and few enough to stay in the cache."""
        return blocks([images, *self._counts], max(48, 3072 // math.prod(self.tile)))

    def _cost(self, channels: int, outputs: int, images: int, uses: int) -> float:
        """In multiplications. Writing a value of the kernel's spectrum counts as 24, and reading it as 12."""
        t = self._transforms
        bands, spectrum = len(t.kernel) // len(t.columns), len(t.kernel) * channels * outputs
        if 4 * spectrum > SPECTRUM_BYTES:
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


def spectral_convolutions(model: nn.Module) -> AbstractContextManager[Any]:
    """A context in which to call `model`. It does nothing to one without large kernels on the CPU."""
    return _Mode() if any(map(_is_large, methods.parameters(model))) else nullcontext()


def _is_large(weight: Tensor) -> bool:
    return weight.is_cpu and could_gain(weight.shape)


class _Mode(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        # With all seven arguments in order, as `nn.Conv2d` gives them.
        if func is torch.conv2d and len(args) == 7 and (convolution := _choose(*args)):
            images, weight, bias = args[:3]
            if torch.is_grad_enabled():
                out = _Convolve.apply(images, weight, convolution)
            else:
                out = convolution.convolve(images, convolution.spectrum(weight), len(weight))
            return out if bias is None else out.add_(bias[:, None, None])
        return func(*args, **(kwargs or {}))


def _choose(
    images: Tensor, weight: Tensor, _: Tensor | None, stride: Any, padding: Any, dilation: Any, groups: int
) -> SpectralConvolution | None:
    plain = (stride, dilation, groups) == ((1, 1), (1, 1), 1) and isinstance(padding, tuple)
    if not (plain and len(padding) == 2 and _is_large(weight) and images.ndim == 4):
        return None
    exact = images.dtype == weight.dtype == torch.float32 and not torch.is_autocast_enabled("cpu")
    # A checkpointed block runs again during the backward pass, outside this mode, and must save the same.
    checkpointed = torch._C._autograd._top_saved_tensors_default_hooks(False) is not None
    if not exact or checkpointed or images.shape[1] != weight.shape[1]:
        return None
    # A smaller gain serves here than in sampling, since the direct gradients are slow too.
    return SpectralConvolution.choose(images.shape, weight.shape, padding, uses=1, gain=1.5)


class _Convolve(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, images: Tensor, weight: Tensor, convolution: SpectralConvolution) -> Tensor:
        kept: list[Tensor] = []
        ctx.convolution, spectrum = convolution, convolution.spectrum(weight)
        out = convolution.convolve(images, spectrum, len(weight), kept)
        ctx.save_for_backward(spectrum, *kept)
        return out

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        spectrum, *kept = ctx.saved_tensors
        return *ctx.convolution.gradients(gradient, spectrum, kept), None
