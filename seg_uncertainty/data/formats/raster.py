"""GeoTIFFs, read window by window."""

import math
import os
from collections.abc import Iterator, Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from seg_uncertainty.core.errors import InputError, import_extra
from seg_uncertainty.core.limits import MAX_RASTER_PIXELS
from seg_uncertainty.core.windows import Window
from seg_uncertainty.data.formats.ground import Ground
from seg_uncertainty.data.formats.raster_writer import band_writer, raster_writer
from seg_uncertainty.data.formats.source import (
    ImageSource,
    Pixels,
    ResultFiles,
    WriteBands,
    WriteWindow,
    find_valid,
    format_shape,
    is_inverting,
    is_transparency,
    reading,
    reduced_shape,
    shown_bands,
    without_fill,
)

# GDAL's own default is a twentieth of the machine's memory, which it fills.
_CACHE_BYTES = 2**25
_MAX_CACHE_BYTES = 2**30
_ALPHA_PROBE = 64


@dataclass(frozen=True)
class RasterGeometry:
    """Where a raster lies, as rasterio's objects. `gcps` is its points, mostly none, and their CRS."""

    crs: Any
    transform: Any
    gcps: tuple[list[Any], Any]
    rpcs: Any

    def matches(self, other: "RasterGeometry", shape: tuple[int, ...]) -> bool:
        """Whether the corners of two grids of this shape lie within half a pixel."""
        if self.crs and other.crs and self.crs != other.crs:
            return False
        if self.transform.is_degenerate:
            return self.transform == other.transform
        move = np.linalg.solve(np.reshape(self.transform, (3, 3)), np.reshape(other.transform, (3, 3)))
        corners = np.array([[0, shape[1], 0], [0, 0, shape[0]], [1, 1, 1]])
        return bool(np.abs(move @ corners - corners).max() < 0.5)


class RasterSource(ImageSource):
    kind, label_suffix, map_suffix, marker_suffix = "raster", ".tif", ".tif", ".geo"
    probability_suffix = ".tif"
    windowed = True
    # GDAL has one cache for the process.
    _reserved = 0

    def __init__(self, path: Path, *, mask: bool = False) -> None:
        super().__init__(path, mask=mask)
        try:
            self._rasterio = rasterio = import_extra("rasterio", "geo")
        except InputError as error:
            raise InputError(f"{path} is a GeoTIFF, and {error}") from error
        self._reserve_cache(0)
        # Listing a folder at every open would make the time grow with the square of its files.
        with rasterio.Env(GDAL_DISABLE_READDIR_ON_OPEN="TRUE"):
            self._file = file = rasterio.open(path.absolute(), driver="GTiff")
            self.geometry = RasterGeometry(file.crs, file.transform, file.gcps, file.rpcs)
            flags = {flag.name for flag in file.mask_flag_enums[0]}
        self.shape, self.nodata = file.shape, file.nodata
        self.dtype = np.dtype("complex64" if "complex" in file.dtypes[0] else file.dtypes[0])
        self._check_dtype()
        if math.prod(self.shape) > MAX_RASTER_PIXELS:
            raise InputError(
                f"{path} is {format_shape(self.shape)}, above the limit of {MAX_RASTER_PIXELS:,} pixels "
                "for a GeoTIFF; cut it up"
            )
        self.lossy = file.profile.get("compress") == "jpeg"
        self._has_mask_band = flags == {"per_dataset"}
        self._has_alpha = file.count > 1 and file.colorinterp[-1].name == "alpha" and self._probe_alpha()
        self.channels = file.count - self._has_alpha
        self._colors = None
        if file.count == 1 and file.colorinterp[0].name == "palette":
            self._colors = np.array([color[:3] for _, color in sorted(file.colormap(1).items())], np.uint8)
            if mask:
                # As in a plain TIFF, white-is-zero labels are as stored, unless a fax coder wrote them.
                tags = file.tags(ns="IMAGE_STRUCTURE")
                stored = "MINISWHITE" in tags and not tags.get("COMPRESSION", "").startswith("CCITT")
                self.palette = None if stored or is_inverting(self._colors) else self._colors
                self._colors = None
            else:
                self.channels, self.dtype = 3, np.dtype(np.uint8)

    @property
    def unit(self) -> str:
        return "pixels" if self._ground is None else "m²"

    def pixel_size(self, window: Window) -> float | np.ndarray:
        if self._ground is None:
            return 1.0
        return self._ground.stated or self._ground.measured(window)

    @cached_property
    def _ground(self) -> Ground | None:
        return Ground.of(self.geometry.crs, self.geometry.transform, self.shape)

    def read(self, window: Window | None = None) -> Pixels:
        whole = window or (slice(None), slice(None))
        rows, columns = (axis.indices(size)[:2] for axis, size in zip(whole, self.shape, strict=True))
        height, width = self._file.block_shapes[0]
        if width >= self.shape[1] > columns[1] - columns[0]:
            # The windows of a row share whole strips. Unless these stay cached, each decodes them again.
            row_bytes = width * self._file.count * self.dtype.itemsize
            self._reserve_cache((rows[1] - rows[0] + height) * row_bytes * 5 // 4)
        return self._read(window=(rows, columns))

    def reduced(self, max_side: int) -> Pixels:
        shown = [1] if self._colors is not None else [band + 1 for band in shown_bands(self)]
        bands = shown + [self._file.count] * self._has_alpha
        return self._read(bands, out_shape=reduced_shape(self.shape, max_side))

    def write_windows(self, files: ResultFiles, stack: ExitStack) -> WriteWindow:
        return raster_writer(self, files, stack)

    def write_probabilities(self, path: Path, classes: int, dtype: np.dtype, stack: ExitStack) -> WriteBands:
        return band_writer(self, path, classes, dtype == np.float16, stack).write

    @classmethod
    def read_maps(cls, paths: Mapping[str, Path]) -> Iterator[tuple[Window, dict[str, np.ndarray]]]:
        with cls(next(iter(paths.values()))) as saved:
            bands = [saved._file.descriptions.index(map) + 1 for map in paths]
            for window in saved.blocks():
                values = saved._read(bands, window=tuple((part.start, part.stop) for part in window))[0]
                yield window, dict(zip(paths, np.moveaxis(values, -1, 0), strict=True))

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
        return without_fill(pixels, valid, self.fill)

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
        RasterSource._reserved = wanted = max(RasterSource._reserved, min(strips, _MAX_CACHE_BYTES))
        if "GDAL_CACHEMAX" not in os.environ:
            self._rasterio.env.set_gdal_config("GDAL_CACHEMAX", _CACHE_BYTES + wanted)
