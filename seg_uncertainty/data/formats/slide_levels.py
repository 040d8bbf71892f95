"""A slide's levels: which of its pictures they are, how large their pixels are, and reading their tiles.

Nothing else is taken from the header, since its text and its label may name the patient.
"""

import itertools
import math
import re
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

import cv2
import numpy as np
import tifffile

from seg_uncertainty.core.errors import InputError
from seg_uncertainty.core.windows import Window
from seg_uncertainty.data.formats.resampling import is_reduction
from seg_uncertainty.data.formats.source import Pixels
from seg_uncertainty.data.formats.tiff_checks import check_whole, raising_logged_errors

_OTHER_PICTURE = re.compile(r"^(label|macro|overview|thumbnail)\b", re.IGNORECASE | re.MULTILINE)
_APERIO_MPP = re.compile(r"\|\s*MPP\s*=\s*([^|]+)")
_MICRONS = {"nm": 1e-3, "mm": 1e3, "cm": 1e4, "m": 1e6}
_MICRONS |= dict.fromkeys(("um", "µm", "μm", "micron", "microns", r"\u00B5m"), 1.0)  # the last is ImageJ's
_TAG_MICRONS = {2: 25_400, 3: 10_000}  # inches and centimetres
# Programs write 72 to 600 dots per inch where they know nothing.
_COARSEST_TAG = 40
_CACHE_BYTES = 2**24
_END_OF_JPEG = b"\xff\xd9"
_FULL_COLOR = bytes([0, 3, 7, 1, 1, 7, 1, 1])  # three components of 8 bits, the second at every pixel


def plane_of(series: Any) -> tuple[int, int]:
    return series.keyframe.imagelength, series.keyframe.imagewidth


def largest_series(file: Any) -> Any:
    return max(file.series, key=lambda series: math.prod(plane_of(series)))


def levels_of(path: Path, file: Any) -> list[Any]:
    """tifffile's series for each level, the finest first. A level that was padded is passed over."""
    main = largest_series(file)
    full = plane_of(main)
    scans = [
        series
        for series in file.series
        if series is main or (not _is_other(series) and (series.is_pyramidal or plane_of(series) == full))
    ]
    planes = math.prod(size for size, axis in zip(main.shape, main.axes, strict=True) if axis not in "YXSC")
    if len(scans) * planes > 1:
        raise InputError(
            f"{path} holds {len(scans) * planes} scans or focal planes; export each as a file of its own"
        )
    smaller = (level for level in main.levels[1:] if is_reduction(plane_of(level), full))
    return [main, *(level for level in smaller if not _is_other(level))]


def stated_mpp(file: Any, series: Any) -> tuple[float, float] | None:
    """The height and width of a pixel at full resolution, in µm. The scanner's own notes come first."""
    for read_sides in (_noted_sides, _tagged_sides):
        with suppress(ValueError, KeyError, IndexError, ZeroDivisionError, ElementTree.ParseError):
            height, width = read_sides(file, series)
            if 0 < height < math.inf and 0 < width < math.inf:
                return height, width
    return None


def check_layout(path: Path, file: Any, series: Any, *, mask: bool) -> None:
    page, kinds = series.keyframe, tifffile.PHOTOMETRIC
    plain = page.photometric in (kinds.MINISBLACK, kinds.RGB)
    decoded_to_rgb = page.photometric == kinds.YCBCR and page.compression == tifffile.COMPRESSION.JPEG
    labels = mask and page.photometric in (kinds.PALETTE, kinds.MINISWHITE)
    faults = {
        "colours that are not RGB or grey": not (plain or decoded_to_rgb or labels),
        "a tag that turns it": page.tags.valueof("Orientation", 1) != 1,
        "channels in other files": any(each.parent is not file for each in series),
    }
    for fault, found in faults.items():
        if found:
            raise InputError(f"{path} is a slide with {fault}; export it as one upright, plain OME-TIFF")


def _is_other(series: Any) -> bool:
    return bool(_OTHER_PICTURE.search(f"{series.name}\n{series.keyframe.description}"))


def _noted_sides(file: Any, series: Any) -> list[float]:
    page = series.keyframe
    if file.is_svs and (found := _APERIO_MPP.search(page.description)):
        return [float(found[1].replace(",", "."))] * 2
    if file.is_philips:
        return _philips_sides(file.philips_metadata)
    if series.kind == "ome":
        return _ome_sides(file.ome_metadata, plane_of(series))
    if file.is_imagej:
        return [_MICRONS[file.imagej_metadata["unit"]] / dots for dots in page.resolution[::-1]]
    return []


def _tagged_sides(file: Any, series: Any) -> list[float]:
    page = series.keyframe
    sides = [_TAG_MICRONS[page.resolutionunit] / dots for dots in page.resolution[::-1]]
    return sides if max(sides) < _COARSEST_TAG else []


def _philips_sides(xml: str) -> list[float]:
    """The levels each state a spacing in mm, of rows and then of columns. The label states another."""
    root = ElementTree.fromstring(xml)
    spacing = "Attribute[@Name='DICOM_PIXEL_SPACING']"
    stated = root.findall(f".//DataObject[@ObjectType='PixelDataRepresentation']/{spacing}")
    stated = stated or root.findall(f".//DataObject[Attribute='WSI']/{spacing}")
    spacings = [[1000 * float(side) for side in str(each.text).replace('"', " ").split()] for each in stated]
    return min(spacings)


def _ome_sides(xml: str, plane: tuple[int, int]) -> list[float]:
    images = ElementTree.fromstring(xml).findall(".//{*}Pixels")
    stated = [
        each.attrib for each in images if (int(each.attrib["SizeY"]), int(each.attrib["SizeX"])) == plane
    ]
    return [
        float(stated[0][f"PhysicalSize{axis}"]) * _MICRONS[stated[0].get(f"PhysicalSize{axis}Unit", "µm")]
        for axis in "YX"
    ]


class Level:
    """Reads windows of one of tifffile's series. A strip is a tile as wide as the level."""

    def __init__(self, file: Any, series: Any) -> None:
        check_whole(file, series)
        self._handle, self._pages = file.filehandle, list(series)
        self._key = key = series.keyframe
        self.shape = plane_of(series)
        self.dtype = np.dtype(series.dtype.name)
        self.channels = series.size // math.prod(self.shape)
        self.tile = (key.tilelength, key.tilewidth) if key.is_tiled else (key.rowsperstrip, key.imagewidth)
        self._counts = [math.ceil(size / side) for size, side in zip(self.shape, self.tile, strict=True)]
        each = math.prod(self.tile) * self.channels * self.dtype.itemsize
        self._tile_at = lru_cache(max(1, _CACHE_BYTES // each))(self._decode)

    def read(self, window: Window) -> Pixels:
        """A tile that the scanner did not store is not valid."""
        spans = [range(*part.indices(size)) for part, size in zip(window, self.shape, strict=True)]
        pixels = np.full((*map(len, spans), self.channels), self._key.nodata, self.dtype)
        valid = None
        for pieces in itertools.product(*map(tile_pieces, spans, self.tile)):
            place, inside, at = zip(*pieces, strict=True)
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
        in_tile = slice(start - number * side, stop - number * side)
        pieces.append((number, in_tile, slice(start - span.start, stop - span.start)))
    return pieces
