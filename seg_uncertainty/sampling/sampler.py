"""What every source of samples provides, and the sources that are made of others."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from seg_uncertainty.core.class_map import ClassMap
from seg_uncertainty.core.errors import ModelError

# Two classes have changed places if this share of each became the other, and each has this many pixels and
# this share of the image. Small things that the network is unsure of do that by chance.
_SWAPPED_SHARE, _SWAPPED_PIXELS, _SWAPPED_AREA = 0.8, 64, 0.002


class Chunk(NamedTuple):
    """Some samples of a batch of B images. The first axis holds each sample's images in turn."""

    logits: Tensor  # float32 (t·B, K, *spatial)
    noise: Tensor | None  # (t·B, 1, *spatial), the variance from a data-noise head


class BatchRefused(ModelError):
    """The network must be given these images one at a time."""


class Sampler(Protocol):
    @property
    def count(self) -> int:
        """The number of samples."""

    def chunks(self, images: Tensor, samples: range) -> Iterator[Chunk]:
        """These samples of `(B, C, *spatial)` images, in order."""


def _share_out(samples: range, counts: Sequence[int]) -> Iterator[tuple[int, range]]:
    """Split a range over parts that are numbered end to end: each part's index, and its own range."""
    start = 0
    for index, count in enumerate(counts):
        if own := range(max(samples.start - start, 0), min(samples.stop - start, count)):
            yield index, own
        start += count


@dataclass(frozen=True)
class Ensemble:
    """A deep ensemble (Lakshminarayanan et al., arXiv 1612.01474): the samples of each member in turn."""

    members: Sequence[Sampler]

    @property
    def count(self) -> int:
        return sum(member.count for member in self.members)

    def chunks(self, images: Tensor, samples: range) -> Iterator[Chunk]:
        for index, own in _share_out(samples, [member.count for member in self.members]):
            yield from self.members[index].chunks(images, own)


@dataclass(frozen=True)
class AddedUp:
    """Each sample with its outputs added up into the classes of a class map."""

    inner: Sampler
    class_map: ClassMap

    @property
    def count(self) -> int:
        return self.inner.count

    def chunks(self, images: Tensor, samples: range) -> Iterator[Chunk]:
        for logits, noise in self.inner.chunks(images, samples):
            yield Chunk(self.class_map.add_up(logits), noise)
            del logits, noise


def added_up(sampler: Sampler, class_map: ClassMap | None) -> Sampler:
    return AddedUp(sampler, class_map) if class_map else sampler


def flip_axes(flips: str, spatial_axes: int) -> list[tuple[int, ...]]:
    """The axes to reverse for each view, the unflipped one first. "horizontal" is the last axis."""
    flipped = {"none": 0, "horizontal": 1, "all": spatial_axes}[flips]
    axes = range(-1, -1 - flipped, -1)
    return [view for count in range(len(axes) + 1) for view in itertools.combinations(axes, count)]


@dataclass(frozen=True)
class Flips:
    """Flips at test time: a sampler's samples for each mirror image, mirrored back."""

    inner: Sampler
    views: Sequence[tuple[int, ...]]

    @property
    def count(self) -> int:
        return self.inner.count * len(self.views)

    def chunks(self, images: Tensor, samples: range) -> Iterator[Chunk]:
        labels: dict[int, Tensor] = {}  # of each view's first sample
        for index, own in _share_out(samples, [self.inner.count] * len(self.views)):
            for chunk in self._mirrored_back(images, self.views[index], own):
                if index not in labels and len(self.views) > 1:
                    labels[index] = chunk.logits[: len(images)].max(dim=1).indices.int()
                yield chunk
        # Only now, and in one copy, so that a GPU is not stopped between the views.
        if 0 in labels and len(labels) > 1:
            unflipped, *mirrored = torch.stack(list(labels.values())).cpu()
            for flipped in mirrored:
                _refuse_swapped_classes(unflipped, flipped)

    def _mirrored_back(self, images: Tensor, axes: tuple[int, ...], samples: range) -> Iterator[Chunk]:
        if not axes:
            yield from self.inner.chunks(images, samples)
            return
        for logits, noise in self.inner.chunks(images.flip(axes), samples):
            yield Chunk(logits.flip(axes), None if noise is None else noise.flip(axes))


def _refuse_swapped_classes(unflipped: Tensor, flipped: Tensor) -> None:
    """A mirror turns a left lung into a right one. The mean of both views would then be neither.

    Both are labels `(B, *spatial)` in the images' own orientation.
    """
    for before, after in zip(unflipped.flatten(1), flipped.flatten(1), strict=True):
        sizes = before.bincount()
        least = max(_SWAPPED_PIXELS, _SWAPPED_AREA * len(before))
        became = {}
        for label in (sizes >= least).nonzero().flatten().tolist():
            count, other = after[before == label].bincount().max(dim=0)
            if other != label and count >= _SWAPPED_SHARE * sizes[label]:
                became[label] = int(other)
        for label, other in became.items():
            if became.get(other) == label:
                raise ModelError(
                    f"the network's outputs {label} and {other} change places in a mirrored image, as a left "
                    "and a right organ do, so flips would mix them up; leave out --flips"
                )
