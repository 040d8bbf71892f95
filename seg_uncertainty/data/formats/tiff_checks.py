"""What pictures and slides share as TIFFs: GDAL's tags, and the refusal of a file that is not whole.

Later releases of tifffile fill in what is missing, and only log it.
"""

import logging
import math
import struct
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

from seg_uncertainty.data.formats.source import Scaling

_MAGIC = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
_errors: ContextVar[list[str] | None] = ContextVar("errors", default=None)


def is_tiff(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(4) in _MAGIC


def declared_nodata(page: Any) -> float | None:
    return float(page.tags.valueof("GDAL_NODATA")) if "GDAL_NODATA" in page.tags else None


def declared_scaling(page: Any, channels: int) -> Scaling | None:
    if "GDAL_METADATA" not in page.tags:
        return None
    declared = {"scale": [1.0] * channels, "offset": [0.0] * channels}
    for item in ElementTree.fromstring(page.tags.valueof("GDAL_METADATA")):
        role = item.get("role", "").lower()
        if role in declared and int(item.get("sample", 0)) < channels:
            declared[role][int(item.get("sample", 0))] = float(item.text or "nan")
    return Scaling.of(declared["scale"], declared["offset"])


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
        end = max(map(sum, zip(offsets, sizes, strict=False)), default=0)
        # Some writers overstate the size of an uncompressed picture.
        if key.is_contiguous:
            end = min(end, offsets[0] + key.nbytes)
        size = page.parent.filehandle.size
        if end > size:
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
    errors = _errors.get()
    if record.levelno < logging.ERROR or errors is None:
        return True
    errors.append(record.getMessage())
    return False
