"""Writing results in background threads, so that the sampling does not wait for the disk."""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import AbstractContextManager, contextmanager
from itertools import cycle

from seg_uncertainty.data.items import Item

Step = Callable[[], object]

# The steps that may wait for each thread: all of an input that has one block.
_BACKLOG = 5


class Background:
    """Runs each input's steps in order on one of `threads`. The backlog is bounded, and so is its memory.

    A step's fault is raised in the caller's thread, inside its input's `guard`.
    """

    def __init__(self, threads: int, guard: Callable[[Item], AbstractContextManager[object]]) -> None:
        self._threads = [ThreadPoolExecutor(1, "writer") for _ in range(threads)]
        self._turns, self._guard = cycle(self._threads), guard
        self._waiting: deque[tuple[Item, Future[object]]] = deque()

    @contextmanager
    def steps(self, item: Item, last: Sequence[Step]) -> Iterator[Callable[[Step], None]]:
        """Yield a function that queues a step. After one has failed, only the `last` still run."""
        thread = next(self._turns)
        latest: Future[object] | None = None

        def later(step: Step) -> None:
            nonlocal latest
            if latest and latest.done():
                latest.result()  # so that the caller stops making steps for a lost input
            latest = thread.submit(lambda before: (before and before.result(), step())[1], latest)
            self._waiting.append((item, latest))
            self.wait(leaving=_BACKLOG * len(self._threads))

        try:
            yield later
        finally:
            self._waiting += [(item, thread.submit(step)) for step in last]

    def wait(self, leaving: int = 0) -> None:
        """Wait until at most `leaving` steps are outstanding."""
        while self._waiting and (len(self._waiting) > leaving or self._waiting[0][1].done()):
            item, step = self._waiting.popleft()
            with self._guard(item):
                step.result()

    def close(self) -> None:
        """Let the threads finish, so that an interrupted run keeps the images that it had sampled."""
        for thread in self._threads:
            thread.shutdown()
