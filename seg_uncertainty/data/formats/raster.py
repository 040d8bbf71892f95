"""GeoTIFFs, read window by window."""

import math
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from seg_uncertainty.core.errors import InputError, import_extra
from seg_uncertainty.core.limits import MAX_RASTER_PIXELS
from seg_uncertainty.core.windows import Window
from seg_uncertainty.data.formats.georeference import OnTheMap, RasterGeometry, open_dataset
from seg_uncertainty.data.formats.no_data import find_valid, is_transparency
from seg_uncertainty.data.formats.source import (
    Pixels,
    Scaling,
    format_shape,
    is_inverting,
    reading,
    reduced_shape,
    shown_bands,
)

# GDAL's own default is a twentieth of the machine's memory, which it fills.
_CACHE_BYTES = 2**25
_MAX_CACHE_BYTES = 2**30
_ALPHA_PROBE = 64


class RasterSource(OnTheMap):
    windowed = True
    # GDAL has one cache for the process.
    _reserved = 0

    def __init__(self, path: Path, *, mask: bool = False) -> None:
        super().__init__(path, mask=mask)
        with open_dataset(path, "GTiff") as file:
            self._file = file
            self.geometry = RasterGeometry.of(file)
            flags = {flag.name for flag in file.mask_flag_enums[0]}
        self._reserve_cache(0)
        self.shape, self.nodata = file.shape, file.nodata
        self.dtype = np.dtype("complex64" if "complex" in file.dtypes[0] else file.dtypes[0])
        self._check_dtype()
        if math.prod(self.shape) > MAX_RASTER_PIXELS:
            raise InputError(
                f"{path} is {format_shape(self.shape)}, above the limit of {MAX_RASTER_PIXELS:,} pixels for "
                "a raster; cut it up"
            )
        self.lossy = file.profile.get("compress") == "jpeg"
        self._has_mask_band = flags == {"per_dataset"}
        self._has_alpha = file.count > 1 and file.colorinterp[-1].name == "alpha" and self._probe_alpha()
        self.channels = file.count - self._has_alpha
        self._colors: np.ndarray | None = None
        if file.count == 1 and file.colorinterp[0].name == "palette":
            self._take_palette()
        else:
            self.scaling = Scaling.of(file.scales[: self.channels], file.offsets[: self.channels])

    def read(self, window: Window | None = None) -> Pixels:
        whole = window or (slice(None), slice(None))
        rows, columns = (axis.indices(size)[:2] for axis, size in zip(whole, self.shape, strict=True))
        height, width = self._file.block_shapes[0]
        if width >= self.shape[1] > columns[1] - columns[0]:
            # The windows of a row share whole strips. Unless these stay cached, each decodes them again.
            row_bytes = width * self._file.count * np.dtype(self._file.dtypes[0]).itemsize
            self._reserve_cache((rows[1] - rows[0] + height) * row_bytes * 5 // 4)
        return self._measurements(*self._read(window=(rows, columns)))

    def reduced(self, max_side: int) -> Pixels:
        shown = [1] if self._colors is not None else [band + 1 for band in shown_bands(self)]
        bands = [*shown, self._file.count] if self._has_alpha else shown
        pixels, valid = self._read(bands, out_shape=reduced_shape(self.shape, max_side))
        return self._measurements(pixels, valid, shown_bands(self))

    def read_named(self, names: Sequence[str], window: Window) -> np.ndarray:
        """The bands that have these descriptions, as `(*window, len(names))`."""
        bands = [self._file.descriptions.index(name) + 1 for name in names]
        return self._read(bands, window=tuple((part.start, part.stop) for part in window))[0]

    def close(self) -> None:
        with self._lock:
            self._file.close()

    def _read(self, indexes: list[int] | None = None, **part: Any) -> Pixels:
        with self._lock, reading(self.path):
            bands = np.moveaxis(self._file.read(indexes, **part), 0, -1)
            alpha = self._file.read_masks(1, **part) if self._has_mask_band else None
        if self._has_alpha:
            bands, alpha = bands[..., :-1], bands[..., -1]
        valid = find_valid(bands, None if self._mask else self.nodata, alpha)
        pixels = np.ascontiguousarray(bands if self._colors is None else self._colors[bands[..., 0]])
        return pixels, valid

    def _take_palette(self) -> None:
        """An image is read as its colours, and a mask as its indices."""
        colors = np.array([color[:3] for _, color in sorted(self._file.colormap(1).items())], np.uint8)
        if not self._mask:
            self._colors = colors
            self.channels = 3
            self.dtype = np.dtype(np.uint8)
            return
        # As in a plain TIFF, white-is-zero labels are as stored, unless a fax coder wrote them.
        tags = self._file.tags(ns="IMAGE_STRUCTURE")
        as_stored = "MINISWHITE" in tags and not tags.get("COMPRESSION", "").startswith("CCITT")
        self.palette = None if as_stored or is_inverting(colors) else colors

    def _block_shape(self, pixels: int) -> tuple[int, ...]:
        height, width = self._file.block_shapes[0]
        width = min(self.shape[1], width * max(1, pixels // (height * width)))
        rows = max(1, pixels // width)
        return (rows - rows % height or rows, width)

    def _probe_alpha(self) -> bool:
        """Judge the last band by a few patches along the diagonal."""
        patches = []
        for quarter in (1, 2, 3):
            starts = [size * quarter // 4 for size in self.shape]
            window = [(at, min(at + _ALPHA_PROBE, size)) for at, size in zip(starts, self.shape, strict=True)]
            patches.append(self._file.read(self._file.count, window=tuple(window)).ravel())
        return is_transparency(np.concatenate(patches))

    def _reserve_cache(self, strips: int) -> None:
        RasterSource._reserved = max(RasterSource._reserved, min(strips, _MAX_CACHE_BYTES))
        if "GDAL_CACHEMAX" not in os.environ:
            rasterio = import_extra("rasterio", "geo")
            rasterio.env.set_gdal_config("GDAL_CACHEMAX", _CACHE_BYTES + RasterSource._reserved)
