"""What every source of samples provides."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple, Protocol

from torch import Tensor

from seg_uncertainty.core.errors import ModelError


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


def share_out(samples: range, counts: Sequence[int]) -> Iterator[tuple[int, range]]:
    """Split a range over parts that are numbered end to end: each part's index, and its own range."""
    start = 0
    for index, count in enumerate(counts):
        if own := range(max(samples.start - start, 0), min(samples.stop - start, count)):
            yield index, own
        start += count
