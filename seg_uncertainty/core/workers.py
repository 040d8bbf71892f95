"""Sharing work between copies of this process, where Python's lock would hold threads back.

The copies are forked, as those of torch's `DataLoader` are, so they start at once and need nothing pickled
but their tasks and results. That is safe only on Linux.
"""

import io
import multiprocessing
import os
import signal
import sys
import threading
import warnings
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import Future, ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from contextlib import contextmanager, redirect_stderr
from multiprocessing.process import BaseProcess
from typing import Any, NamedTuple, TypeVar

import cv2
import torch
from tqdm import tqdm

from seg_uncertainty.core.console import note
from seg_uncertainty.core.errors import SegUncertaintyError
from seg_uncertainty.core.prefetch import give_up_threads

Task = TypeVar("Task")
Result = TypeVar("Result")

# What this process does with each task, if it is a worker.
_work: Callable[[Any], Any] | None = None


class _Outcome(NamedTuple):
    result: Any
    notes: list[str]
    warnings: list[Warning | str]


def most_workers() -> int:
    """One for each thread that torch may use. A server's other threads could be holding locks."""
    is_main_thread = threading.current_thread() is threading.main_thread()
    can_fork = sys.platform == "linux" and is_main_thread and not multiprocessing.current_process().daemon
    return torch.get_num_threads() if can_fork else 1


def in_workers(
    work: Callable[[Task], Result], tasks: Iterable[Task], count: int
) -> Generator[Result, None, None]:
    """Each task's result, in order. Its notes and warnings are given here, and its errors raised here.

    It is for the main thread. If the generator is closed early, the tasks that have begun are finished first.
    """
    pool = ProcessPoolExecutor(count, multiprocessing.get_context("fork"), _become_worker, (work,))
    others, workers = set(multiprocessing.active_children()), set[BaseProcess]()
    pending: deque[Future[_Outcome]] = deque()
    try:
        with _uninterrupted(), _ready_to_fork():
            pool.submit(int)  # the first task starts all the processes
            workers = set(multiprocessing.active_children()) - others
        for task in tasks:
            pending.append(pool.submit(_run, task))
            if len(pending) > 4 * count:
                yield _passed_on(pending.popleft().result())
        while pending:
            yield _passed_on(pending.popleft().result())
    except BrokenProcessPool as error:
        raise SegUncertaintyError(
            "a worker process was ended, perhaps for lack of memory; set OMP_NUM_THREADS=1 to use none"
        ) from error
    finally:
        try:
            pool.shutdown(cancel_futures=True)
        finally:
            # Any are left only after a second Ctrl-C.
            for worker in workers:
                worker.kill()
                worker.join()


@contextmanager
def _uninterrupted() -> Iterator[None]:
    """Put off Ctrl-C until the end. Python's hooks around a fork would swallow it."""
    heard: list[int] = []
    stops = (signal.SIGINT, signal.SIGTERM)
    before = [signal.signal(stop, lambda number, _: heard.append(number)) for stop in stops]
    try:
        yield
    finally:
        for stop, handler in zip(stops, before, strict=True):
            signal.signal(stop, handler or signal.SIG_DFL)
        if heard:
            signal.raise_signal(heard[0])


@contextmanager
def _ready_to_fork() -> Iterator[None]:
    # A copy has none of our threads, and OpenCV would wait there for its own.
    threads = cv2.getNumThreads()
    cv2.setNumThreads(1)
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*fork", DeprecationWarning)
            yield
    finally:
        cv2.setNumThreads(threads)


def _become_worker(work: Callable[[Any], Any]) -> None:
    global _work
    _work = work
    torch.set_num_threads(1)
    give_up_threads()
    tqdm.set_lock(threading.RLock())  # another thread may have held it during the fork
    # The parent decides when to stop, and lets each task finish.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    threading.Thread(target=_end_with_parent, daemon=True).start()


def _end_with_parent() -> None:
    """A worker whose parent was killed would wait for ever, and hold the locks that it inherited."""
    parent = multiprocessing.parent_process()
    assert parent is not None
    parent.join()
    os._exit(1)


def _run(task: object) -> _Outcome:
    assert _work is not None
    with redirect_stderr(io.StringIO()) as printed, warnings.catch_warnings(record=True) as caught:
        result = _work(task)
    return _Outcome(result, printed.getvalue().splitlines(), [each.message for each in caught])


def _passed_on(outcome: _Outcome) -> Any:
    for warning in outcome.warnings:
        warnings.warn(warning, stacklevel=2)
    for line in outcome.notes:
        note(line)
    return outcome.result
