"""Refusing a TIFF that is not whole. Later releases of tifffile fill in what is missing, and only log it."""

import logging
import math
import struct
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path
from typing import Any

_MAGIC = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
_errors: ContextVar[list[str] | None] = ContextVar("errors", default=None)


def is_tiff(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(4) in _MAGIC


def check_whole(file: Any, series: Any) -> None:
    """From the headers alone: the chain of pages ends, and each strip or tile lies inside the file."""
    handle = file.filehandle
    handle.seek(file.pages.next_page_offset)
    link = handle.read(file.tiff.offsetsize).ljust(file.tiff.offsetsize, b"\0")
    if struct.unpack(file.tiff.offsetformat, link)[0] >= handle.size or any(page is None for page in series):
        raise ValueError("some of its pages are missing")
    for page in series:
        key, offsets, sizes = page.keyframe, page.dataoffsets, page.databytecounts
        if min(len(offsets), len(sizes)) < math.prod(key.chunked):
            raise ValueError("its list of strips or tiles is incomplete")
        # Some writers overstate the size of an uncompressed picture.
        end = max(map(sum, zip(offsets, sizes, strict=False)), default=0)
        if (end := min(end, offsets[0] + key.nbytes) if key.is_contiguous else end) > (
            size := page.parent.filehandle.size
        ):
            raise ValueError(f"it has {size:,} bytes, and its pixels end at {end:,}")


@contextmanager
def raising_logged_errors() -> Iterator[None]:
    """tifffile logs an error where the pixels that it returns may be wrong, as for a damaged strip."""
    logging.getLogger("tifffile").addFilter(_hold_error)
    errors: list[str] = []
    token = _errors.set(errors)
    try:
        yield
    finally:
        _errors.reset(token)
    if errors:
        raise ValueError(errors[0].rpartition("> ")[2])


def _hold_error(record: logging.LogRecord) -> bool:
    if record.levelno < logging.ERROR or (errors := _errors.get()) is None:
        return True
    errors.append(record.getMessage())
    return False
