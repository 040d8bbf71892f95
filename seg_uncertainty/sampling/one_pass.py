"""A network run once, with nothing random, as a source of one sample."""

from collections.abc import Iterator
from dataclasses import dataclass

from torch import Tensor

from seg_uncertainty.sampling.network import NetworkSampler
from seg_uncertainty.sampling.sampler import Chunk


@dataclass(frozen=True)
class OnePass:
    network: NetworkSampler
    count: int = 1

    def chunks(self, images: Tensor, samples: range) -> Iterator[Chunk]:
        yield self.network.single_pass(images)
