"""Cutting `(B, H, W, C)` maps into windows, a block of them at a time, and putting windows back."""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch.nn.functional as F
from torch import Tensor

from seg_uncertainty.models.spectral.transforms import Pair

# Some images, and some rows and columns of their tiles.
Block = tuple[range, ...]


def blocks(counts: Sequence[int], tiles: int) -> Iterator[Block]:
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

    def read(self, matrix: Tensor, maps: Tensor, block: Block, bands: int) -> Iterator[Tensor]:
        """`matrix` times the windows' rows, in bands of `(row × column, tile × channel)`.

        Windows side by side share the product, and are only cut apart a band at a time, in the cache.
        """
        region, margins = self._region(maps, block)
        whole = F.pad(region, margins) if any(margins) else region
        strips = matrix @ whole.flatten(2).unfold(1, self.size[0], self.step[0]).mT
        strips = strips.view(*strips.shape[:2], bands, -1, *whole.shape[2:])
        for band in strips.unfold(4, self.size[1], self.step[1]).permute(2, 3, 6, 0, 1, 4, 5):
            yield band.reshape(len(band) * self.size[1], -1)

    def write(self, windows: Tensor, maps: Tensor, block: Block) -> None:
        """Store `(row, column × tile × channel)` without overlap, less the channels that `maps` lacks."""
        region, margins = self._region(maps, block)
        whole = F.pad(region, margins) if any(margins) else region
        view = self._view(whole)
        view.copy_(windows.view(*view.shape[:-1], -1)[..., : maps.shape[3]])
        if whole is not region:
            region.copy_(whole[:, : region.shape[1], : region.shape[2]])

    def add(self, windows: Tensor, maps: Tensor, block: Block) -> None:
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

    def _region(self, maps: Tensor, block: Block) -> tuple[Tensor, list[int]]:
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
