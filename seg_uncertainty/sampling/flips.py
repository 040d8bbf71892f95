"""Flips at test time: a sampler's samples for each mirror image, mirrored back."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from torch import Tensor

from seg_uncertainty.sampling.sampler import Chunk, Sampler, share_out


def flip_axes(flips: str, spatial_axes: int) -> list[tuple[int, ...]]:
    """The axes to reverse for each view, the unflipped one first. "horizontal" is the last axis."""
    axes = range(-1, -1 - {"none": 0, "horizontal": 1, "all": spatial_axes}[flips], -1)
    return [view for count in range(len(axes) + 1) for view in itertools.combinations(axes, count)]


@dataclass(frozen=True)
class Flips:
    inner: Sampler
    views: Sequence[tuple[int, ...]]

    @property
    def count(self) -> int:
        return self.inner.count * len(self.views)

    def chunks(self, images: Tensor, samples: range) -> Iterator[Chunk]:
        for index, own in share_out(samples, [self.inner.count] * len(self.views)):
            if not (axes := self.views[index]):
                yield from self.inner.chunks(images, own)
                continue
            for logits, noise in self.inner.chunks(images.flip(axes), own):
                yield Chunk(logits.flip(axes), None if noise is None else noise.flip(axes))
