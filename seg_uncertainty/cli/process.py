"""Settings for a process that runs one command and ends. A call from Python leaves its caller's alone."""

import ctypes
import gc
import platform
from collections.abc import Iterator
from contextlib import contextmanager

# The growth in objects after which the garbage collector runs.
_NEW_OBJECTS = 20_000
# glibc's M_TRIM_THRESHOLD and M_MMAP_THRESHOLD, with their values in bytes.
_MALLOC_SETTINGS = {-1: 2**28, -3: 2**25}


@contextmanager
def tuned_process() -> Iterator[None]:
    # glibc would give each image's buffers back to the system, and fault them in again for the next.
    if platform.libc_ver()[0] == "glibc":
        for setting, value in _MALLOC_SETTINGS.items():
            ctypes.CDLL(None).mallopt(setting, value)
    # Python would search torch's many objects for cycles again and again as it loads, and at exit.
    gc.set_threshold(_NEW_OBJECTS)
    try:
        yield
    finally:
        gc.freeze()
