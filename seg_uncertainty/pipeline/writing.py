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
# The memory that all the workers may take together.
_WORKER_BYTES = 2**31
# About what a worker takes to write a pixel's results, and to run a network on an image of any size.
_PIXEL_BYTES, _NETWORK_BYTES = 200, 2**28


class Writing:
    """Does the `items` for each of the `runs`.

    Much of an image's time is Python's, so on a CPU the smaller inputs are shared between processes. The
    others are predicted here, while threads read the next images and write the last.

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
    source, cores = pipeline.source, most_workers()
    has_network = not source.saved or pipeline.has_second_opinion
    # A worker has one thread, so too few of them would run a network more slowly than this process does.
    fewest = max(2, math.ceil(cores * 3 / 4)) if has_network else 2
    workers = min(cores, len(items) // _FEWEST_PER_WORKER)
    if workers < fewest or source.pixel_bytes is None or pipeline.device.type != "cpu":
        return [], 1
    fixed, each = _NETWORK_BYTES if has_network else 0, _PIXEL_BYTES + source.pixel_bytes()
    shared, largest = [], 1.0
    for item in items:
        pixels = _pixels_of(item)
        needed = fixed + pixels * each
        if pixels and needed * fewest <= _WORKER_BYTES:
            shared.append(item)
            largest = max(largest, needed)
    workers = min(workers, len(shared) // _FEWEST_PER_WORKER, int(_WORKER_BYTES / largest))
    return (shared, workers) if workers >= fewest else ([], 1)


def _pixels_of(item: Item) -> int:
    """0 for an input that is not to be shared out."""
    if item.image.name.lower().endswith(_SHARED_FORMATS):
        with recording_warnings({}), suppress(InputError, MemoryError), item.open() as source:
            return 0 if source.windowed else math.prod(source.shape)
    return 0
