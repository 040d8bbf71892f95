"""Preparing the next few things in threads, while the caller works on one."""

from collections import deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

Key = TypeVar("Key")
Value = TypeVar("Value")


def prefetched(
    prepare: Callable[[Key], Value],
    keys: Iterable[Key],
    ahead: int,
    *,
    threads: int,
    discard: Callable[[Value], None] | None = None,
) -> Generator[tuple[Key, Future[Value]], None, None]:
    """Each key in order, with its value, while up to `ahead` later ones are prepared.

    If the generator is closed early, `discard` gets the values that were prepared and never handed out.
    """
    pending: deque[tuple[Key, Future[Value]]] = deque()
    with ThreadPoolExecutor(threads, "reader") as pool:
        try:
            for key in keys:
                pending.append((key, pool.submit(prepare, key)))
                if len(pending) > ahead:
                    yield pending.popleft()
            while pending:
                yield pending.popleft()
        finally:
            begun = [future for _, future in pending if not future.cancel()]
            for future in begun:
                if discard and future.exception() is None:
                    discard(future.result())
