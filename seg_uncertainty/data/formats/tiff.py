"""TIFFs: any depth and any number of bands."""

import math
from pathlib import Path
from typing import Any

import numpy as np
import tifffile

from seg_uncertainty.core.errors import InputError
from seg_uncertainty.core.limits import MAX_PIXELS, MAX_VALUES
from seg_uncertainty.data.formats.georeference import position_file
from seg_uncertainty.data.formats.no_data import is_transparency
from seg_uncertainty.data.formats.picture import PictureSource, split_alpha, upright
from seg_uncertainty.data.formats.raster import RasterSource
from seg_uncertainty.data.formats.slide import SlideSource
from seg_uncertainty.data.formats.slide_levels import largest_series, plane_of
from seg_uncertainty.data.formats.source import ImageSource, Pixels
from seg_uncertainty.data.formats.tiff_checks import (
    check_whole,
    declared_nodata,
    declared_scaling,
    is_tiff,
    raising_logged_errors,
)

# Pixel scale, tie points, transformation, geo keys and RPCs.
_GEO_TAGS = (33550, 33922, 34264, 34735, 50844)
_FAX = (2, 3, 4)
_ORIENTATION = 274


def is_placed(path: Path, *pages: Any) -> bool:
    """Whether the file is on the map."""
    return any(code in page.tags for code in _GEO_TAGS for page in pages) or bool(position_file(path))


def _open_tiff(path: Path, mask: bool) -> ImageSource:
    with tifffile.TiffFile(path) as file:
        if _is_slide(path, file, mask):
            return SlideSource(path, mask=mask)
        index = _main_series(path, file)
        series = file.series[index]
        check_whole(file, series)
        page, first = series.keyframe, file.pages.first
        plain = page.photometric in (tifffile.PHOTOMETRIC.MINISBLACK, tifffile.PHOTOMETRIC.RGB)
        inverted = page.photometric == tifffile.PHOTOMETRIC.MINISWHITE
        # ImageJ and tifffile store labels as they are under this tag. A fax coder inverts them to suit it.
        stored_labels = mask and inverted and page.compression not in _FAX
        if is_placed(path, page, first):
            other: type[ImageSource] = RasterSource
        elif page.bitspersample <= 8 and (not plain or page.bitspersample < 8) and not stored_labels:
            other = PictureSource
        elif plain or inverted:
            return TiffSource(path, series, index, mask=mask)
        else:
            raise InputError(f"{path} has {page.bitspersample}-bit colours that are not RGB; save it as RGB")
        # Those formats read the first page alone.
        if page.offset != first.offset:
            raise InputError(f"{path} starts with a thumbnail; save its full picture as a file of one page")
        if series.size > page.size:
            raise InputError(f"{path} has a page for each channel; save them as the bands of one page")
        return other(path, mask=mask)


def _is_slide(path: Path, file: Any, mask: bool) -> bool:
    """A tiled TIFF that cannot be read as a picture. A plain mask reads alike either way, and is not held."""
    series = largest_series(file)
    page, pixels = series.keyframe, math.prod(plane_of(series))
    if not page.is_tiled or is_placed(path, page, file.pages.first):
        return False
    if len(_full_series(file)) > 1:
        return bool(file.is_svs or series.is_pyramidal)
    if pixels > MAX_PIXELS or series.size > MAX_VALUES:
        return True
    plain = page.photometric in (tifffile.PHOTOMETRIC.MINISBLACK, tifffile.PHOTOMETRIC.PALETTE)
    turned = page.tags.valueof(_ORIENTATION, 1) != 1
    whole_bytes = page.bitspersample >= 8 and series.size == pixels
    return mask and series.is_pyramidal and plain and whole_bytes and not turned


def _full_series(file: Any) -> dict[int, Any]:
    return {
        index: series
        for index, series in enumerate(file.series)
        if not (series.keyframe.is_reduced or series.keyframe.is_mask)
    } or {0: file.series[0]}


def _main_series(path: Path, file: Any) -> int:
    """Which of the file's series is its one picture. Thumbnails, overviews and masks may lie on any side."""
    full = _full_series(file)
    index = min(full)
    if len(full) > 1 or full[index].axes not in ("YX", "YXS", "SYX", "CYX", "YXC"):
        count = sum(series.size // series.keyframe.size for series in full.values())
        if count > 1:
            raise InputError(
                f"{path} is a stack of {count} pages; save each page as a file, a volume as NIfTI, or "
                "channels as the bands of one page"
            )
    return index


class TiffSource(ImageSource):
    """A TIFF of plain bands. It hands on one that is a slide, is on the map, or has other colours."""

    extensions = (".tif", ".tiff")

    @classmethod
    def open(cls, path: Path, mask: bool) -> ImageSource | None:
        return _open_tiff(path, mask) if is_tiff(path) else None

    def __init__(self, path: Path, series: Any, index: int, *, mask: bool = False) -> None:
        super().__init__(path, mask=mask)
        page, self._series = series.keyframe, index
        self._axes = (series.axes.index("Y"), series.axes.index("X"))
        self._orientation = int(page.tags.valueof(_ORIENTATION, 1))
        self._inverted = page.photometric == tifffile.PHOTOMETRIC.MINISWHITE and not mask
        stored = tuple(series.shape[axis] for axis in self._axes)
        self.shape = stored[::-1] if self._orientation > 4 else stored
        self.channels = series.size // max(1, math.prod(self.shape))
        self.dtype = np.dtype(series.dtype.name)
        self.lossy = page.compression == tifffile.COMPRESSION.JPEG
        self.nodata = declared_nodata(page)
        self.check_size()
        if self.channels not in (1, 3) and any(page.extrasamples[-1:]):
            array = self._bands()
            self.channels -= int(mask or is_transparency(array[..., -1]))
            self._whole = split_alpha(array, self.channels, mask=mask, nodata=self.nodata)
        self.scaling = declared_scaling(page, self.channels)

    def _decode(self) -> Pixels:
        return split_alpha(self._bands(), self.channels, mask=self._mask, nodata=self.nodata)

    def _bands(self) -> np.ndarray:
        with tifffile.TiffFile(self.path) as file:
            series = file.series[self._series]
            with raising_logged_errors():
                array = np.moveaxis(series.asarray(maxworkers=1), self._axes, (0, 1))
        array = array.reshape(*array.shape[:2], -1).astype(array.dtype.name, copy=False)
        if self._inverted and array.dtype.kind == "u":
            array = ~array
        return upright(array, self._orientation)
