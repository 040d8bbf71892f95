"""Going through a folder: how far it has got, and which files failed."""

import errno
import math
import time
from collections.abc import Iterable, Iterator, Mapping
from concurrent.futures import Future
from contextlib import contextmanager

from tqdm import tqdm

from seg_uncertainty.core.console import explain, is_watched, note, progress_bar
from seg_uncertainty.core.errors import SegUncertaintyError
from seg_uncertainty.core.hardware import is_out_of_memory
from seg_uncertainty.core.prediction import Block
from seg_uncertainty.data.inputs import OpenItem
from seg_uncertainty.data.items import Item

_BAR = "{desc}: {percentage:3.0f}%|{bar}| {n:.1f}/{total} images [{elapsed}<{remaining}]"
_LINE = "{desc}: {n:.1f} of {total} images after {elapsed}, about {remaining} to go"
_LOG_SECONDS = 60


class Progress:
    """Shows how far a run has got. `failed` has each failed item's one-line reason, by name."""

    def __init__(self, label: str, images: int, *, shown: bool = True) -> None:
        self.failed: dict[str, str] = {}
        self._label, self._images = label, images
        self._started, self._done = 0, 0.0
        watched = is_watched()
        self._bar = progress_bar(
            desc=label, total=images, bar_format=_BAR, miniters=0, disable=not (shown and watched)
        )
        # A log file gets a plain line a minute instead, and none for a short run.
        self._began = time.monotonic()
        self._next_line = self._began + _LOG_SECONDS if shown and not watched else math.inf

    def opened(self, openings: Iterable[tuple[Item, Future[OpenItem]]]) -> Iterator[OpenItem]:
        """The items that open. The others have failed."""
        for item, opening in openings:
            with self.guard(item):
                opening.result()
            if item.name in self.failed:
                self._started += 1
            else:
                yield opening.result()

    def follow(self, blocks: Iterator[Block], shape: tuple[int, ...]) -> Iterator[Block]:
        """Start an image. A block counts as its share of it, so that one huge raster shows progress too."""
        self._reach(self._started)
        self._started += 1

        def count(block: Block) -> Block:
            share = math.prod(part.stop - part.start for part in block.window) / math.prod(shape)
            self._reach(min(self._done + share, self._started))
            return block

        return map(count, blocks)

    def add(self, images: int, failed: Mapping[str, str]) -> None:
        """Count images that another process has gone through."""
        self.failed |= failed
        self._started += images
        self._reach(self._started)

    @contextmanager
    def guard(self, item: Item) -> Iterator[None]:
        """Report a fault that is this item's own, and go on. Any other fault ends the run.

        Once it has been tried out, a network that refuses an image refuses only that image or its size.
        """
        try:
            yield
        except SegUncertaintyError as error:
            self._fail(item, error)
        except OSError as error:
            # The readers raise their own errors, so this is the result folder's: full, or not ours to write.
            if error.errno != errno.ENAMETOOLONG:
                raise
            self._fail(item, error)
        except (RuntimeError, MemoryError) as error:
            if not is_out_of_memory(error):
                raise
            self._fail(item, MemoryError())

    def close(self) -> None:
        self._bar.close()

    def _reach(self, done: float) -> None:
        self._done = done
        self._bar.update(done - self._bar.n)
        if (now := time.monotonic()) >= self._next_line:
            self._next_line = now + _LOG_SECONDS
            note(
                tqdm.format_meter(done, self._images, now - self._began, prefix=self._label, bar_format=_LINE)
            )

    def _fail(self, item: Item, error: BaseException) -> None:
        reason = explain(error)
        if item.image.name not in reason and not (item.mask and item.mask.name in reason):
            reason = f"{item.image}: {reason}"
        if item.name not in self.failed:
            self.failed[item.name] = reason
            note(f"error: {reason}")
