"""Running a batch in groups of as many images as every network can take."""

from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar

from torch import Tensor

from seg_uncertainty.core.hardware import may_be_out_of_memory
from seg_uncertainty.sampling.network import NetworkSampler

T = TypeVar("T")


def group_size(networks: Sequence[NetworkSampler], spatial: Sequence[int], most: int) -> int:
    for network in networks:
        most = network.batch_size(spatial, most) if most > 1 else 1
    return most


def in_groups(
    networks: Sequence[NetworkSampler], images: Tensor, job: Callable[[slice], T]
) -> Iterator[tuple[slice, T]]:
    """Each group, as a slice of `images`, and what `job` made of it. A group that fails is run in parts."""
    start, most, refused = 0, len(images), False
    while start < len(images):
        size = group_size(networks, images.shape[2:], min(most, len(images) - start))
        try:
            result = job(group := slice(start, start + size))
        except Exception as error:
            if size == 1:
                raise
            refused = not may_be_out_of_memory(error)
            most = 1 if refused else size // 2
            continue
        # One image went through, so the fault was the batch's and not the input's.
        for network in networks if refused else ():
            network.planner.refuse_images()
        yield group, result
        del result
        start += size
