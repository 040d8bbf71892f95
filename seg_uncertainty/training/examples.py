"""Image and mask pairs, read window by window through a cache of bounded size that spills to disk."""

import itertools
import math
import mmap
import shutil
import tempfile
import threading
import weakref
from collections import OrderedDict
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass
from functools import partial
from typing import IO, Protocol

import numpy as np

from seg_uncertainty.core.classes import VOID, ClassTable
from seg_uncertainty.core.console import note
from seg_uncertainty.core.windows import Window, whole
from seg_uncertainty.data.formats import ImageSource
from seg_uncertainty.data.items import Item
from seg_uncertainty.data.orientation import Turn

# Of the temporary folder's free space. The rest is left to checkpoints and other programs.
DISK_SHARE = 0.5


@dataclass(frozen=True)
class Spilled:
    """An array on disk. `axes` is the order in which its axes are stored."""

    file: IO[bytes]
    offset: int
    shape: tuple[int, ...]
    dtype: np.dtype
    axes: tuple[int, ...]

    def __getitem__(self, window: Window) -> np.ndarray:
        # Mapped for this read alone, so that the pages do not stay in the process's memory.
        size = int(np.prod(self.shape)) * self.dtype.itemsize
        pages = mmap.mmap(self.file.fileno(), size, access=mmap.ACCESS_READ, offset=self.offset)
        stored = np.frombuffer(pages, self.dtype).reshape(self.shape)
        return stored.transpose(np.argsort(self.axes))[window].copy()


class Spill:
    """Takes arrays until its share of the disk is used. The file has no name, so a kill leaves nothing."""

    def __init__(self) -> None:
        self._file: IO[bytes] | None = None
        self._end, self._limit, self._lock = 0, float("inf"), threading.Lock()

    def add(self, array: np.ndarray, *, volume: bool) -> Spilled | None:
        """None once there is no room. A volume is stored slice by slice, as a 2D network reads it."""
        axes = (2, 0, 1, *range(3, array.ndim)) if volume else tuple(range(array.ndim))
        with self._lock:
            with suppress(OSError):
                if self._file is None and self._limit:
                    self._limit = DISK_SHARE * shutil.disk_usage(tempfile.gettempdir()).free
                    self._file = tempfile.TemporaryFile()  # noqa: SIM115
                    weakref.finalize(self, _discard, self._file)
                offset = self._end + -self._end % mmap.ALLOCATIONGRANULARITY
                if self._file is not None and offset + array.nbytes <= self._limit:
                    stored = np.ascontiguousarray(array.transpose(axes))
                    self._file.seek(offset)
                    self._file.write(stored.data)
                    self._file.flush()
                    self._end = offset + array.nbytes
                    return Spilled(self._file, offset, stored.shape, stored.dtype, axes)
            self._limit = 0
            return None


def _discard(file: IO[bytes]) -> None:
    # After a full disk, closing tries the last write again.
    with suppress(OSError):
        file.close()


CACHE_BYTES = 2**29
# A raster up to this size is cached whole, like a picture. A larger one is read from disk for every crop.
_WHOLE_RASTER_BYTES = 2**25


@dataclass(frozen=True)
class Patch:
    """A window of a pair: raw `pixels (*spatial, C)`, and `labels` that are VOID outside any `valid`."""

    pixels: np.ndarray
    valid: np.ndarray | None
    labels: np.ndarray

    @property
    def nbytes(self) -> int:
        return self.pixels.nbytes + self.labels.nbytes + (0 if self.valid is None else self.valid.nbytes)

    def __getitem__(self, window: tuple[slice | int, ...]) -> "Patch":
        valid = None if self.valid is None else self.valid[window]
        return Patch(self.pixels[window], valid, self.labels[window])


class LabelReader(Protocol):
    def read(self, window: Window | None = None) -> np.ndarray: ...


class Decoder(Protocol):
    """Where the labels of training come from: a `MaskDecoder`, or a teacher."""

    @property
    def classes(self) -> ClassTable: ...

    @property
    def ignore(self) -> int | None: ...

    def open_for(self, item: Item, image: ImageSource) -> AbstractContextManager[LabelReader]: ...


class Examples:
    """The pairs of a data set. `read` may be called from several threads, and its arrays are shared.

    A pair is decoded once, unless both the cache and its share of the disk are full.
    """

    def __init__(self, items: Sequence[Item], decoder: Decoder, turns: Sequence[Turn]) -> None:
        self.items = items
        self._decoder, self._turns = decoder, turns
        self._cache: OrderedDict[int, Patch] = OrderedDict()
        self._room = CACHE_BYTES
        self._spill, self._spill_is_full = Spill(), False
        self._spilled: dict[int, tuple[Spilled, Spilled | None, Spilled]] = {}
        self._lock = threading.Lock()

    @property
    def in_memory(self) -> bool:
        """Whether every pair is in the cache. It says so only after each has been read."""
        return len(self._cache) == len(self.items)

    def read(self, index: int, window: Window) -> Patch:
        with self._lock:
            if index in self._cache:
                self._cache.move_to_end(index)
                return self._cache[index][window]
        if index in self._spilled:
            stored_pixels, stored_valid, stored_labels = self._spilled[index]
            known = None if stored_valid is None else stored_valid[window]
            return Patch(stored_pixels[window], known, stored_labels[window])
        item = self.items[index]
        with item.open() as source, self._decoder.open_for(item, source) as mask:
            size = math.prod(source.shape) * source.channels * np.dtype(source.dtype).itemsize
            part = window if source.windowed and size > _WHOLE_RASTER_BYTES else None
            pixels, valid = source.read(part)
            labels = mask.read(part)
            if (glass := source.glass(part or whole(source.shape))) is not None:
                labels = np.where(glass, VOID, labels)
        turn = self._turns[index].apply  # only scans are turned, and those are read whole
        labels = labels if valid is None else np.where(valid, labels, VOID)
        patch = Patch(turn(pixels), None if valid is None else turn(valid), turn(labels))
        if part is not None:
            return patch
        self._keep(index, patch)
        return patch[window]

    def _keep(self, index: int, patch: Patch) -> None:
        evicted = []
        with self._lock:
            if index not in self._cache:
                self._cache[index] = patch
                self._room -= patch.nbytes
            # The newest always stays, or a picture larger than the cache would be decoded for each window.
            while self._room < 0 and len(self._cache) > 1:
                evicted.append(self._cache.popitem(last=False))
                self._room += evicted[-1][1].nbytes
        for old in evicted:
            if old[0] not in self._spilled:
                self._put_on_disk(*old)

    def _put_on_disk(self, index: int, patch: Patch) -> None:
        add = partial(self._spill.add, volume=patch.labels.ndim == 3)
        pixels = add(patch.pixels)
        valid = None if patch.valid is None else add(patch.valid)
        labels = add(patch.labels)
        # A spill that has refused one array refuses all later ones.
        if pixels and labels:
            self._spilled[index] = pixels, valid, labels
        elif not self._spill_is_full:
            self._spill_is_full = True
            note(
                "the temporary folder has no room for all decoded images, so some are decoded for each crop; "
                "set TMPDIR to a larger disk to train faster"
            )


def cover(shape: Sequence[int], sides: Sequence[int]) -> Iterator[Window]:
    """Disjoint windows of nearly equal size, at most `sides` long, that cover `shape`."""
    axes = []
    for size, side in zip(shape, sides, strict=True):
        count = math.ceil(size / side)
        edges = [size * part // count for part in range(count + 1)]
        axes.append([slice(start, stop) for start, stop in itertools.pairwise(edges)])
    return itertools.product(*axes)
