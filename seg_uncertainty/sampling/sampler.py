"""What every source of samples provides."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple, Protocol

from torch import Tensor


class Chunk(NamedTuple):
    """Some samples of one image."""

    logits: Tensor  # float32 (t, K, *spatial)
    noise: Tensor | None  # (t, 1, *spatial), the variance from a data-noise head


class Sampler(Protocol):
    @property
    def count(self) -> int:
        """The number of samples."""

    def chunks(self, image: Tensor, samples: range) -> Iterator[Chunk]:
        """These samples of a `(1, C, *spatial)` image, in order."""


def share_out(samples: range, counts: Sequence[int]) -> Iterator[tuple[int, range]]:
    """Split a range over parts that are numbered end to end: each part's index, and its own range."""
    start = 0
    for index, count in enumerate(counts):
        if own := range(max(samples.start - start, 0), min(samples.stop - start, count)):
            yield index, own
        start += count
