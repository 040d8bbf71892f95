"""The processes that torchrun starts, and the few messages between them.

Only small objects are exchanged, so gloo serves GPUs too. A process that fails simply leaves: that closes
its connections, and the others find out at their next exchange.
"""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from seg_uncertainty.core.errors import SegUncertaintyError
from seg_uncertainty.core.hardware import resolve_device
from seg_uncertainty.core.launcher import launched

T = TypeVar("T")

_TO_MEET = timedelta(minutes=10)
# One process may still have a huge raster to do long after the others have finished.
_TO_FINISH = timedelta(days=14)


@dataclass(frozen=True)
class Ranks:
    """This process's place among `count`. Every process must make the same exchanges in the same order."""

    index: int = 0
    count: int = 1
    group: Any = None

    @property
    def first(self) -> bool:
        return self.index == 0

    def share(self, work: Sequence[T]) -> Sequence[T]:
        """This process's part. The parts are disjoint and unpadded, so some may be empty."""
        return work[self.index :: self.count]

    def device(self, name: str) -> torch.device:
        """`auto` and `cuda` give each process on a node a GPU of its own, as far as they go round."""
        if self.count > 1 and name in ("auto", "cuda") and torch.cuda.is_available():
            name = f"cuda:{int(os.environ.get('LOCAL_RANK', self.index)) % torch.cuda.device_count()}"
        return resolve_device(name)

    def from_first(self, value: T | None) -> T:
        box: list[Any] = [value]
        if self.count > 1:
            with _exchange():
                dist.broadcast_object_list(box, src=0, group=self.group)
        return box[0]

    def gather(self, value: T) -> list[T]:
        """Every process's value, in order. It waits for all of them."""
        values = [value] * self.count
        if self.count > 1:
            with _exchange():
                dist.all_gather_object(values, value, group=self.group)
        return values


@contextmanager
def join_ranks() -> Iterator[Ranks]:
    index, count = launched()
    if count == 1:
        yield Ranks()
        return
    with _exchange():
        dist.init_process_group("gloo", timeout=_TO_MEET)
    try:
        with _exchange():
            ranks = Ranks(index, count, dist.new_group(timeout=_TO_FINISH))
        yield ranks
    finally:
        dist.destroy_process_group()


@contextmanager
def _exchange() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        raise SegUncertaintyError(
            f"process {launched()[0]} stops, because another has stopped or cannot be reached; "
            f"see that one's message ({str(error).strip().splitlines()[0][-200:]})"
        ) from error
