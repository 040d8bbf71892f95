"""Deep ensembles (Lakshminarayanan et al., arXiv 1612.01474): the samples of each member in turn."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from torch import Tensor

from seg_uncertainty.sampling.sampler import Chunk, Sampler, share_out


@dataclass(frozen=True)
class Ensemble:
    members: Sequence[Sampler]

    @property
    def count(self) -> int:
        return sum(member.count for member in self.members)

    def chunks(self, images: Tensor, samples: range) -> Iterator[Chunk]:
        for index, own in share_out(samples, [member.count for member in self.members]):
            yield from self.members[index].chunks(images, own)
