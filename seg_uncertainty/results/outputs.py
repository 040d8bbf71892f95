"""Writing one input's labels and maps, in background threads, so that sampling does not wait for the disk."""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from itertools import cycle

import numpy as np

from seg_uncertainty.core.classes import LabelCode
from seg_uncertainty.core.options.results import StorageOptions
from seg_uncertainty.core.prefetch import thread_pool
from seg_uncertainty.core.windows import Window
from seg_uncertainty.data.formats.source import ImageSource
from seg_uncertainty.data.items import Item
from seg_uncertainty.data.result_formats import Maps, ResultFiles, WriteBands, WriteWindow, format_of
from seg_uncertainty.results.fields import Fields
from seg_uncertainty.results.folder import ResultFolder

Step = Callable[[], object]

# The steps that may wait for each thread: all of an input that has one block.
_BACKLOG = 5
# Of the 23 in a float32's mantissa.
_DROPPED_BITS = 14


def rounded(values: np.ndarray) -> np.ndarray:
    """Float32 values, each within 1 part in 1,024. The zeros at their ends compress well."""
    bits = values.astype(np.float32).view(np.uint32)
    bits += 1 << (_DROPPED_BITS - 1)
    bits &= 2**32 - (1 << _DROPPED_BITS)
    result = bits.view(np.float32)
    np.copyto(result, values, where=np.isnan(values))
    return result


class OutputFiles:
    """One input's labels, `maps`, suggestions and probabilities. They appear at `finish`, or not at all."""

    def __init__(
        self,
        folder: ResultFolder,
        name: str,
        source: ImageSource,
        maps: Sequence[str],
        code: LabelCode,
        storage: StorageOptions,
    ) -> None:
        self._source, self._format, self._compact = source, format_of(source.kind), storage.compact
        paths = {map: folder.maps(name, source.kind, map) for map in maps}
        seg = bool(storage.dicom_seg)
        self._results = ResultFiles(folder.labels(name, source.kind), paths, code, storage.map_precision, seg)
        self._suggestions = ResultFiles(
            folder.optional("suggestions", name, source.kind), {}, code, dicom_seg=seg
        )
        self._probabilities = folder.optional("probabilities", name, source.kind)
        self._open_files = ExitStack()
        self._write_results: WriteWindow | None = None
        self._write_suggestions: WriteWindow | None = None
        self._write_probabilities: WriteBands | None = None

    def add(self, window: Window, labels: np.ndarray, maps: Maps, suggested: np.ndarray | None) -> None:
        """A format that is not written in windows is written by `finish`."""
        format, source = self._format, self._source
        if not format.windowed:
            return
        if self._write_results is None:
            self._write_results = format.write_windows(source, self._results, self._open_files)
        self._write_results(window, labels, self._stored(maps))
        if suggested is not None:
            if self._write_suggestions is None:
                self._write_suggestions = format.write_windows(source, self._suggestions, self._open_files)
            self._write_suggestions(window, suggested, {})

    def add_probabilities(self, window: Window, probs: np.ndarray) -> None:
        dtype = np.dtype(np.float16 if self._compact else np.float32)
        if self._write_probabilities is None:
            self._write_probabilities = self._format.write_probabilities(
                self._source, self._probabilities, len(probs), dtype, self._open_files
            )
        self._write_probabilities(window, probs.astype(dtype, copy=False))

    def finish(self, fields: Fields) -> None:
        self._open_files.close()
        if self._format.windowed:
            return
        self._format.write_results(self._source, self._results, fields.labels, self._stored(fields.maps))
        if fields.suggested is not None:
            self._format.write_results(self._source, self._suggestions, fields.suggested, {})

    def abandon(self) -> None:
        with suppress(OSError):
            # An error tells the files that are still open not to move into place.
            self._open_files.__exit__(GeneratorExit, GeneratorExit(), None)

    def _stored(self, maps: Maps) -> Maps:
        kept = {name: maps[name] for name in self._results.maps}
        if not self._compact:
            return kept
        most = float(np.finfo(np.float16).max)
        return {name: values.clip(-most, most).astype(np.float16) for name, values in kept.items()}


class Background:
    """Runs each input's steps in order on one of `threads`. The backlog is bounded, and so is its memory.

    A step's fault is raised in the caller's thread, inside its input's `guard`.
    """

    def __init__(self, threads: int, guard: Callable[[Item], AbstractContextManager[object]]) -> None:
        self._threads = [thread_pool(1, "writer") for _ in range(threads)]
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
            latest = thread.submit(_after, latest, step)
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


def _after(earlier: Future[object] | None, step: Step) -> object:
    if earlier is not None:
        earlier.result()  # raises its fault again, in place of this step
    return step()
