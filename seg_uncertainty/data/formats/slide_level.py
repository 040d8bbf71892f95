"""One level of a slide, read through a small cache of decoded tiles."""

import itertools
import math
from functools import lru_cache
from typing import Any

import cv2
import numpy as np
import tifffile

from seg_uncertainty.core.windows import Window
from seg_uncertainty.data.formats.slide_header import plane_of
from seg_uncertainty.data.formats.source import Pixels
from seg_uncertainty.data.formats.tiff_checks import check_whole, raising_logged_errors

_CACHE_BYTES = 2**24
_END_OF_JPEG = b"\xff\xd9"
_FULL_COLOR = bytes([0, 3, 7, 1, 1, 7, 1, 1])  # three components of 8 bits, the second at every pixel


class Level:
    """Reads windows of one of tifffile's series. A strip is a tile as wide as the level."""

    def __init__(self, file: Any, series: Any) -> None:
        check_whole(file, series)
        self._handle, self._pages = file.filehandle, list(series)
        self._key = key = series.keyframe
        self.shape, self.dtype = plane_of(series), np.dtype(series.dtype.name)
        self.channels = series.size // math.prod(self.shape)
        self.tile = (key.tilelength, key.tilewidth) if key.is_tiled else (key.rowsperstrip, key.imagewidth)
        self._counts = [math.ceil(size / side) for size, side in zip(self.shape, self.tile, strict=True)]
        each = math.prod(self.tile) * self.channels * self.dtype.itemsize
        self._tile_at = lru_cache(max(1, _CACHE_BYTES // each))(self._decode)

    def read(self, window: Window) -> Pixels:
        """A tile that the scanner did not store is not valid."""
        spans = [range(*part.indices(size)) for part, size in zip(window, self.shape, strict=True)]
        pixels, valid = np.full((*map(len, spans), self.channels), self._key.nodata, self.dtype), None
        for parts in itertools.product(*map(tile_pieces, spans, self.tile)):
            place, inside, at = zip(*parts, strict=True)
            if (tile := self._tile_at(*place)) is not None:
                pixels[at] = tile[inside]
            else:
                valid = np.ones(pixels.shape[:2], bool) if valid is None else valid
                valid[at] = False
        return pixels, valid

    def close(self) -> None:
        self._tile_at.cache_clear()

    def _decode(self, row: int, column: int) -> np.ndarray | None:
        count = math.prod(self._counts)
        indices = range(row * self._counts[1] + column, self._key.shaped[0] * count, count)
        planes = list(itertools.product(self._pages, indices))
        if not all(page.dataoffsets[index] and page.databytecounts[index] for page, index in planes):
            return None
        try:
            return np.concatenate([self._plane(page, index) for page, index in planes], axis=-1)
        except (ValueError, RuntimeError) as error:
            place = f"x={column * self.tile[1]}, y={row * self.tile[0]}"
            raise ValueError(f"the tile at {place} of its level of width {self.shape[1]}: {error}") from None

    def _plane(self, page: Any, index: int) -> np.ndarray:
        self._handle.seek(page.dataoffsets[index])
        data, key = self._handle.read(page.databytecounts[index]), self._key
        # The decoder would fill the rest with grey.
        if key.compression == tifffile.COMPRESSION.JPEG and not key.jpegheader and _END_OF_JPEG not in data:
            raise ValueError("it ends early")
        with raising_logged_errors():
            tile = key.decode(data, index, jpegtables=page.jpegtables, jpegheader=key.jpegheader)[0][0]
        # The JPEG 2000 decoder takes it for YCbCr only if the header says that the colour is subsampled.
        if key.compression == tifffile.COMPRESSION.APERIO_JP2000_YCBC and data[40:48] == _FULL_COLOR:
            return cv2.cvtColor(tile[..., [0, 2, 1]], cv2.COLOR_YCrCb2RGB)
        return tile


def tile_pieces(span: range, side: int) -> list[tuple[int, slice, slice]]:
    """Along one axis: each tile's number, and the pixels that it shares, in it and in the span."""
    pieces = []
    for number in range(span.start // side, math.ceil(span.stop / side)):
        start, stop = max(span.start, number * side), min(span.stop, (number + 1) * side)
        shared = (slice(start - origin, stop - origin) for origin in (number * side, span.start))
        pieces.append((number, next(shared), next(shared)))
    return pieces
