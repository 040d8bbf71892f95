"""Preparing the next few things in threads, while the caller works on one."""

from collections import deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from contextvars import ContextVar
from typing import Any, TypeVar

Key = TypeVar("Key")
Value = TypeVar("Value")

_has_threads = ContextVar("has_threads", default=True)


class _AtOnce(Executor):
    def submit(self, fn: Callable[..., Value], /, *args: Any, **kwargs: Any) -> Future[Value]:
        future: Future[Value] = Future()
        try:
            future.set_result(fn(*args, **kwargs))
        except Exception as error:
            future.set_exception(error)
        return future


def give_up_threads() -> None:
    """From now on a `thread_pool` does its work at once. Where every core is busy, threads only cost time."""
    _has_threads.set(False)


def thread_pool(threads: int, name: str) -> Executor:
    return ThreadPoolExecutor(threads, name) if _has_threads.get() else _AtOnce()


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
    with thread_pool(threads, "reader") as pool:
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
