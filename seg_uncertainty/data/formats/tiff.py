"""TIFFs: any depth and any number of bands."""

import math
from pathlib import Path
from typing import Any

import numpy as np
import tifffile

from seg_uncertainty.core.errors import InputError
from seg_uncertainty.data.formats.picture import PictureSource, split_alpha, upright
from seg_uncertainty.data.formats.raster import RasterSource
from seg_uncertainty.data.formats.source import ImageSource, Pixels, is_transparency

# Pixel scale, tie points, transformation, geo keys and RPCs.
_GEO_TAGS = (33550, 33922, 34264, 34735, 50844)
_MAGIC = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
_WORLD_FILES = (".tfw", ".TFW", ".tifw", ".wld")
_ORIENTATION = 274
_NODATA = 42113


def _open_tiff(path: Path, mask: bool) -> ImageSource:
    with tifffile.TiffFile(path) as file:
        page = file.pages.first
        series = [part for part in file.series if not (part.keyframe.is_reduced or part.keyframe.is_mask)]
        if len(series) != 1 or series[0].axes not in ("YX", "YXS", "SYX", "CYX", "YXC"):
            count = max(len(file.pages), sum(part.size // part.keyframe.size for part in series))
            if count > 1:
                raise InputError(
                    f"{path} is a stack of {count} pages; save each page as a file, a volume as NIfTI, or "
                    "channels as the bands of one page"
                )
        if any(code in page.tags for code in _GEO_TAGS) or any(
            path.with_suffix(suffix).exists() for suffix in _WORLD_FILES
        ):
            return RasterSource(path, mask=mask)
        plain = page.photometric in (tifffile.PHOTOMETRIC.MINISBLACK, tifffile.PHOTOMETRIC.RGB)
        if page.bitspersample <= 8 and (not plain or page.bitspersample < 8):
            return PictureSource(path, mask=mask)
        if not plain and page.photometric != tifffile.PHOTOMETRIC.MINISWHITE:
            raise InputError(f"{path} has {page.bitspersample}-bit colours that are not RGB; save it as RGB")
        return TiffSource(path, file.series[0], mask=mask)


class TiffSource(ImageSource):
    """A TIFF of plain bands. It hands one that is on the map, or has other colours, to those formats."""

    extensions = (".tif", ".tiff")

    @classmethod
    def open(cls, path: Path, mask: bool) -> ImageSource | None:
        with path.open("rb") as file:
            return _open_tiff(path, mask) if file.read(4) in _MAGIC else None

    def __init__(self, path: Path, series: Any, *, mask: bool = False) -> None:
        super().__init__(path, mask=mask)
        page = series.keyframe
        self._axes = (series.axes.index("Y"), series.axes.index("X"))
        self._orientation = int(page.tags.valueof(_ORIENTATION, 1))
        self._inverted = page.photometric == tifffile.PHOTOMETRIC.MINISWHITE
        self.shape = tuple(series.shape[axis] for axis in self._axes)[:: -1 if self._orientation > 4 else 1]
        self.channels = series.size // max(1, math.prod(self.shape))
        self.dtype = np.dtype(series.dtype.name)
        self.lossy = page.compression == tifffile.COMPRESSION.JPEG
        self.nodata = float(page.tags.valueof(_NODATA)) if _NODATA in page.tags else None
        self._check_size()
        if self.channels in (2, 4) and any(page.extrasamples[-1:]):
            array = self._bands()
            self.channels -= int(mask or is_transparency(array[..., -1]))
            self._whole = split_alpha(array, self.channels, mask=mask, nodata=self.nodata)

    def _decode(self) -> Pixels:
        return split_alpha(self._bands(), self.channels, mask=self._mask, nodata=self.nodata)

    def _bands(self) -> np.ndarray:
        with tifffile.TiffFile(self.path) as file:
            array = np.moveaxis(file.series[0].asarray(maxworkers=1), self._axes, (0, 1))
        array = array.reshape(*array.shape[:2], -1).astype(self.dtype, copy=False)
        return upright(~array if self._inverted and self.dtype.kind == "u" else array, self._orientation)
