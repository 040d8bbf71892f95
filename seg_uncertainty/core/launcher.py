"""What torchrun tells a process. It can be read without torch."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

_following = ContextVar("following", default=False)


@contextmanager
def following_launcher() -> Iterator[None]:
    """For the command line. A call from Python runs in its own process alone, also under torchrun."""
    token = _following.set(True)
    try:
        yield
    finally:
        _following.reset(token)


def launched() -> tuple[int, int]:
    """The rank and the number of processes that a launcher has set."""
    if not (_following.get() and {"RANK", "WORLD_SIZE", "MASTER_ADDR"} <= os.environ.keys()):
        return 0, 1
    return int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
