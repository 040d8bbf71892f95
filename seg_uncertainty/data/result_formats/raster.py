"""The results of an image that lies on the map, written window by window."""

import errno
import warnings
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from seg_uncertainty.core.atomic import atomic_path
from seg_uncertainty.core.errors import InputError, import_extra
from seg_uncertainty.core.maps import MapPrecision
from seg_uncertainty.core.windows import Window
from seg_uncertainty.data.formats.raster import RasterSource
from seg_uncertainty.data.formats.source import ImageSource, reading
from seg_uncertainty.data.result_formats.base import (
    MapBlocks,
    Maps,
    ResultFiles,
    ResultFormat,
    WriteBands,
    WriteWindow,
)

_BLOCK = 256
# Sparse, so that a run which stops early does not first fill in every remaining block.
_LAYOUT = {
    "tiled": True,
    "blockxsize": _BLOCK,
    "blockysize": _BLOCK,
    "bigtiff": "if_safer",
    "sparse_ok": True,
}
_PACKING: dict[MapPrecision, dict[str, Any]] = {
    "full": {},
    "rounded": {"compress": "deflate", "zlevel": 1},
    "half": {"nbits": 16},
}


class RasterResults(ResultFormat):
    """One GeoTIFF of labels, and one with a band for each map."""

    reader = RasterSource
    windowed = True
    label_suffix, map_suffix, marker_suffix = ".tif", ".tif", ".geo"
    probability_suffix = ".tif"

    def write_windows(self, source: ImageSource, files: ResultFiles, stack: ExitStack) -> WriteWindow:
        code, names = files.code, tuple(files.maps)
        ids = {"count": 1, "dtype": code.dtype, "nodata": code.void, "compress": "deflate", "zlevel": 1}
        label_file = stack.enter_context(_writing(files.labels, source, ids))
        label_file.dataset.write_colormap(1, code.colors)
        if names:
            bands = _float_bands(len(names), files.precision)
            map_file = stack.enter_context(_writing(files.maps[names[0]], source, bands))
            map_file.dataset.descriptions = names

        def write(window: Window, labels: np.ndarray, maps: Maps) -> None:
            label_file.write(window, code.encode(labels)[None])
            if names:
                map_file.write(window, np.stack([maps[name] for name in names]))

        return write

    def write_probabilities(
        self, source: ImageSource, path: Path, classes: int, dtype: np.dtype, stack: ExitStack
    ) -> WriteBands:
        bands = _float_bands(classes, "half" if dtype == np.float16 else "full")
        return stack.enter_context(_writing(path, source, bands)).write

    def read_maps(self, paths: Mapping[str, Path]) -> MapBlocks:
        [path] = set(paths.values())
        with RasterSource(path) as saved:
            for window in saved.blocks():
                bands = saved.read_named(list(paths), window)
                yield window, dict(zip(paths, np.moveaxis(bands, -1, 0), strict=True))


def _float_bands(count: int, precision: MapPrecision) -> dict[str, Any]:
    return {"count": count, "dtype": "float32", "nodata": np.nan, "interleave": "band", **_PACKING[precision]}


class _Tiff:
    def __init__(self, dataset: Any, partial: Path, path: Path) -> None:
        self.dataset, self._partial, self._path = dataset, partial, path
        self.checksum = 0

    def write(self, window: Window, values: np.ndarray) -> None:
        bounds = [part.indices(size)[:2] for part, size in zip(window, self.dataset.shape, strict=True)]
        values = values.astype(self.dataset.dtypes[0], copy=False)
        try:
            self.dataset.write(values, window=tuple(bounds))
        except OSError as error:
            raise _write_error(self._partial, self._path) from error
        self.checksum += _checksum(values)


@contextmanager
def _writing(path: Path, source: ImageSource, profile: Mapping[str, Any]) -> Iterator[_Tiff]:
    """GDAL only logs a write that fails as the file closes, so the file is read back and compared."""
    rasterio = import_extra("rasterio", "geo")
    geometry, (height, width) = source.geometry, source.shape
    points, points_crs = geometry.gcps
    place = {"gcps": points, "crs": points_crs or rasterio.CRS()} if points else {"crs": geometry.crs}
    if geometry.transform.is_identity:
        warnings.filterwarnings("ignore", category=rasterio.errors.NotGeoreferencedWarning)
    else:
        place = {"crs": geometry.crs, "transform": geometry.transform}
    with atomic_path(path) as partial:
        try:
            dataset = rasterio.open(
                partial.absolute(),
                "w",
                "GTiff",
                width,
                height,
                rpcs=geometry.rpcs,
                **place,
                **_LAYOUT,
                **profile,
            )
        except OSError as error:
            raise _write_error(partial, path) from error
        with dataset:
            tiff = _Tiff(dataset, partial, path)
            yield tiff
        try:
            with reading(partial), RasterSource(partial, mask=True) as saved:
                found = sum(_checksum(saved.read(window)[0]) for window in saved.blocks())
        except InputError as error:
            raise _write_error(partial, path) from error
        if found != tiff.checksum:
            raise _write_error(partial, path)


def _checksum(values: np.ndarray) -> int:
    """A sum of the values' bits, which the order of the windows cannot change. Every NaN counts alike."""
    if values.dtype.kind == "f":
        values = np.where(np.isnan(values), np.float32(-1), values).view(np.uint32)
    return int(values.sum(dtype=np.uint64))


def _write_error(partial: Path, path: Path) -> OSError:
    """GDAL does not pass on why a write failed, so write once more and let the system say."""
    try:
        with partial.open("ab") as file:
            file.write(bytes(4 * _BLOCK**2))
    except OSError as error:
        return OSError(error.errno, error.strerror, str(path))
    return OSError(errno.EIO, "could not be written in full; check the disk's free space", str(path))
