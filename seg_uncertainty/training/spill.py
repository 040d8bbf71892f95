"""Decoded arrays in a temporary file, from which a window is read without the rest."""

import mmap
import shutil
import tempfile
import threading
import weakref
from contextlib import suppress
from dataclasses import dataclass
from typing import IO

import numpy as np

from seg_uncertainty.core.windows import Window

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
