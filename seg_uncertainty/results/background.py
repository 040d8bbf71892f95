"""Writing results in background threads, so that the sampling does not wait for the disk."""

from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from itertools import cycle
from typing import Any

from seg_uncertainty.data.inputs import OpenItem
from seg_uncertainty.data.pairing import Item
from seg_uncertainty.results.run import ResultRun
from seg_uncertainty.workflows.progress import Progress

# The calls that may wait for each thread: opening, one block, finishing and closing an image.
_BACKLOG = 4


class _Unfinished(Exception):
    """Tells a writer to discard its partial files."""


class _Job:
    """One image's writer. All its methods run in one thread, in order, and after a fault do nothing."""

    def __init__(self, run: ResultRun, opened: OpenItem) -> None:
        self._run, self._opened = run, opened
        self._files = ExitStack()
        self._writer: Any = None

    def start(self) -> None:
        self._writer = self._files.enter_context(self._run.image(self._opened.item, self._opened.source))

    def call(self, method: str, *arguments: Any) -> None:
        writer, self._writer = self._writer, None
        if writer is not None:
            getattr(writer, method)(*arguments)
            self._writer = writer
            if method == "finish":
                self._files.close()

    def close(self) -> None:
        try:
            self._files.__exit__(_Unfinished, _Unfinished(), None)
        finally:
            self._opened.close()


class Writers:
    """Each image goes to one of `threads`. The backlog is bounded, and so is the memory that it holds."""

    def __init__(self, run: ResultRun, progress: Progress, threads: int) -> None:
        self._run, self._progress = run, progress
        self._threads = [ThreadPoolExecutor(1, "writer") for _ in range(threads)]
        self._turns = cycle(self._threads)
        self._waiting: deque[tuple[Item, Future[None]]] = deque()

    @contextmanager
    def image(self, opened: OpenItem) -> Iterator[Callable[..., None]]:
        """Yield `send(method, *arguments)`, which queues a call of the image's writer. Closes `opened`."""
        job, thread = _Job(self._run, opened), next(self._turns)

        def queue(function: Callable[..., None], *arguments: Any) -> None:
            self._waiting.append((opened.item, thread.submit(function, *arguments)))

        def send(method: str, *arguments: Any) -> None:
            queue(job.call, method, *arguments)
            self.wait(leaving=_BACKLOG * len(self._threads))

        try:
            queue(job.start)
            yield send
        finally:
            queue(job.close)

    def wait(self, leaving: int = 0) -> None:
        """Wait until at most `leaving` calls are outstanding. A thread's fault is raised here."""
        while self._waiting and (len(self._waiting) > leaving or self._waiting[0][1].done()):
            item, call = self._waiting.popleft()
            with self._progress.guard(item):
                call.result()

    def close(self) -> None:
        """Let the threads finish, so that an interrupted run keeps the images that it had sampled."""
        for thread in self._threads:
            thread.shutdown()
