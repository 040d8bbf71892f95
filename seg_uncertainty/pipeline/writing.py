"""Predicting and writing the images that a result folder lacks, with all the cores at work."""

import math
from collections.abc import Iterator, Sequence
from contextlib import closing, suppress
from functools import partial

from seg_uncertainty.core.errors import InputError, recording_warnings
from seg_uncertainty.core.prediction import Block
from seg_uncertainty.core.workers import in_workers, most_workers
from seg_uncertainty.data.formats.nifti import NiftiSource
from seg_uncertainty.data.formats.picture import PictureSource
from seg_uncertainty.data.formats.source import held_whole
from seg_uncertainty.data.formats.tiff import TiffSource
from seg_uncertainty.data.inputs import OpenItem
from seg_uncertainty.data.items import Item
from seg_uncertainty.data.masks import MaskDecoder
from seg_uncertainty.inference.overlapping import share_blocks
from seg_uncertainty.pipeline.pipeline import Pipeline
from seg_uncertainty.pipeline.progress import Progress
from seg_uncertainty.pipeline.ranks import Ranks
from seg_uncertainty.pipeline.result_run import ResultRun
from seg_uncertainty.results.outputs import Background

# A GPU samples an image in less time than one thread takes to compress its maps.
_WRITER_THREADS = {"cpu": 1, "cuda": 4}
# A worker is worth starting for this many images, and is given so many at a time.
_FEWEST_PER_WORKER, _PER_TASK = 10, 2
# Their readers open quickly, and keep no file open from one input to the next.
_SHARED_FORMATS = (*PictureSource.extensions, *TiffSource.extensions, *NiftiSource.extensions)
# The memory that all the workers' images may take together.
_WORKER_BYTES = 2**31
# About what a pixel takes, for itself and for each of its saved probabilities.
_PIXEL_BYTES, _VALUE_BYTES = 200, 24


class Writing:
    """Does the `items` for each of the `runs`.

    A network keeps the cores busy by itself, while threads read the next images and write the last. With
    saved outputs most of the time is Python's, so the smaller inputs are shared between processes.

    Attributes:
        workers: The processes that will write at once.
    """

    def __init__(
        self,
        pipeline: Pipeline,
        decoder: MaskDecoder | None,
        runs: Sequence[ResultRun],
        items: Sequence[Item],
    ) -> None:
        self._pipeline, self._decoder, self._runs, self._items = pipeline, decoder, runs, items
        self._shared, self.workers = _for_workers(pipeline, items)

    def run(self, ranks: Ranks, warnings: dict[str, None]) -> dict[str, str]:
        """Returns the reason for each item that failed, by its name. The run's `warnings` may grow."""
        label = "sampling" if ranks.count == 1 else f"sampling (process 0 of {ranks.count})"
        with closing(Progress(label, len(self._items), shown=ranks.first)) as progress:
            if self._shared:
                self._share_out(progress, warnings)
            names = {item.name for item in self._shared}
            self._write([item for item in self._items if item.name not in names], progress)
        return progress.failed

    def _share_out(self, progress: Progress, warnings: dict[str, None]) -> None:
        starts = range(0, len(self._shared), _PER_TASK)
        with closing(in_workers(self._write_from, starts, self.workers)) as outcomes:
            for images, failed, heard in outcomes:
                progress.add(images, failed)
                warnings |= heard

    def _write_from(self, start: int) -> tuple[int, dict[str, str], dict[str, None]]:
        """A worker's task. Returns its number of images, their failures and the warnings."""
        items = self._shared[start : start + _PER_TASK]
        with closing(Progress("", len(items), shown=False)) as progress, recording_warnings({}) as warnings:
            self._write(items, progress)
        return len(items), progress.failed, warnings

    def _write(self, items: Sequence[Item], progress: Progress) -> None:
        pipeline, decoder = self._pipeline, self._decoder
        with closing(Background(_WRITER_THREADS[pipeline.device.type], progress.guard)) as background:
            write = partial(self._write_image, background)
            pipeline.run(items, decoder, write, progress, single_pass=decoder is not None)
            background.wait()

    def _write_image(self, background: Background, image: OpenItem, blocks: Iterator[Block]) -> None:
        in_memory = partial(held_whole, image.item.image, unless=image.source.windowed)
        with in_memory():
            writers = [run.image(image.item, image.source) for run in self._runs]
        for writer in writers:
            writer.warnings = image.warnings
        with (
            background.steps(image.item, last=(*(each.close for each in writers), image.close)) as later,
            recording_warnings(image.warnings),
        ):
            takers = [
                writer.writing(calibration, lambda step: later(in_memory()(step)), image.seen)
                for writer, calibration in zip(writers, self._pipeline.calibrations, strict=True)
            ]
            share_blocks(blocks, takers)


def _for_workers(pipeline: Pipeline, items: Sequence[Item]) -> tuple[list[Item], int]:
    """The items that are to be shared out, and between how many processes."""
    workers = min(most_workers(), len(items) // _FEWEST_PER_WORKER)
    if workers < 2 or not pipeline.source.saved or pipeline.device.type != "cpu":
        return [], 1
    outputs = sum(len(problem.classes) for problem in pipeline.problems)
    shared, largest = [], 1
    for item in items:
        needed = _pixels_of(item) * (_PIXEL_BYTES + _VALUE_BYTES * outputs * len(item.saved))
        if 0 < needed <= _WORKER_BYTES // 2:
            shared.append(item)
            largest = max(largest, needed)
    workers = min(workers, len(shared) // _FEWEST_PER_WORKER, _WORKER_BYTES // largest)
    return (shared, workers) if workers > 1 else ([], 1)


def _pixels_of(item: Item) -> int:
    """0 for an input that is not to be shared out."""
    if item.image.name.lower().endswith(_SHARED_FORMATS):
        with recording_warnings({}), suppress(InputError, MemoryError), item.open() as source:
            return 0 if source.windowed else math.prod(source.shape)
    return 0
