"""Where an image lies on the map, and the true area of its pixels."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from seg_uncertainty.core.errors import InputError, import_extra
from seg_uncertainty.core.windows import Window
from seg_uncertainty.data.formats.source import ImageSource

# GIS programs also keep mere statistics in an .aux.xml file. A position comes before those.
_POSITIONS = (b"<GeoTransform", b"<GCPList", b"<GeodataXform")
_XML_START = 2**16
# A projection that is this near to true, as UTM is, counts at its stated pixel size.
_DISTORTION = 0.005
# A smooth function is computed at so many points along each side of a window, and interpolated between them.
_POINTS = 17
_EARTH_CENTRED, _DEGREES = "EPSG:4978", "EPSG:4326"


@dataclass(frozen=True)
class RasterGeometry:
    """Where a raster lies, as rasterio's objects. `gcps` is its points, mostly none, and their CRS."""

    crs: Any
    transform: Any
    gcps: tuple[list[Any], Any]
    rpcs: Any

    @classmethod
    def of(cls, dataset: Any) -> "RasterGeometry":
        crs = dataset.crs or _crs_beside(Path(dataset.name))
        return cls(crs, dataset.transform, dataset.gcps, dataset.rpcs)

    @property
    def placed(self) -> bool:
        """Whether it has a transform. GDAL gives the identity to a file that has none."""
        return not (self.transform.is_identity or self.transform.is_degenerate)

    @property
    def matrix(self) -> np.ndarray:
        """From `(column, row, 1)`, counted from the first pixel's corner, to `(x, y, 1)`."""
        return np.reshape(self.transform, (3, 3))

    def matches(self, other: "RasterGeometry", shape: tuple[int, ...]) -> bool:
        """Whether the corners of two grids of this shape lie within half a pixel."""
        if self.crs and other.crs and self.crs != other.crs:
            return False
        if self.transform.is_degenerate:
            return self.transform == other.transform
        move = np.linalg.solve(self.matrix, other.matrix)
        corners = np.array([[0, shape[1], 0], [0, 0, shape[0]], [1, 1, 1]])
        # Programs differ by just half a pixel on whether a position is a pixel's corner or its centre.
        return bool(np.abs(move @ corners - corners).max() < 0.501)


class OnTheMap(ImageSource):
    """An image with a position. Its results are GeoTIFFs, and its areas are on the ground."""

    kind = "raster"
    geometry: RasterGeometry

    @property
    def unit(self) -> str:
        return "pixels" if self._ground is None else "m²"

    def pixel_size(self, window: Window) -> float | np.ndarray:
        if self._ground is None:
            return 1.0
        return self._ground.stated or interpolated(self._ground.areas, window)

    def coordinates(self, points: np.ndarray) -> dict[str, np.ndarray]:
        """In the raster's own system, and where that lies on the Earth also in degrees of WGS 84."""
        if not self.geometry.placed:
            return {}
        xs, ys, _ = self.geometry.matrix @ np.c_[points[:, ::-1] + 0.5, np.ones(len(points))].T
        places = {"map_x": xs, "map_y": ys}
        if self._ground:
            degrees = import_extra("rasterio.warp", "geo").transform(self.geometry.crs, _DEGREES, xs, ys)
            places |= {"longitude": np.array(degrees[0]), "latitude": np.array(degrees[1])}
        return {name: values.round(7) for name, values in places.items()}

    @cached_property
    def _ground(self) -> "Ground | None":
        return Ground.of(self.geometry, self.shape)


@dataclass(frozen=True)
class Ground:
    """The m² that a raster's pixels cover on the WGS 84 ellipsoid. Any `stated` area holds for all."""

    geometry: RasterGeometry
    stated: float | None = None

    @classmethod
    def of(cls, geometry: RasterGeometry, shape: tuple[int, ...]) -> "Ground | None":
        """None for a raster that is not placed on the Earth, or reaches beyond it."""
        if not (geometry.crs and geometry.placed):
            return None
        points = np.meshgrid(*(np.linspace(0, size - 1, _POINTS) for size in shape), indexing="ij")
        try:
            areas = cls(geometry).areas(*points)
        except Exception:  # GDAL's errors have no public type
            return None
        if not np.isfinite(areas).all():
            return None
        if geometry.crs.is_projected:
            stated = abs(geometry.transform.determinant) * geometry.crs.linear_units_factor[1] ** 2
            if (np.abs(areas / stated - 1) < _DISTORTION).all():
                return cls(geometry, stated)
        return cls(geometry)

    def areas(self, rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
        """From two short lines across the middle of each of these pixels."""
        down, across = np.array([[0.25, 0.75, 0.5, 0.5], [0.5, 0.5, 0.25, 0.75]])[..., None, None]
        ends = [(columns + across).ravel(), (rows + down).ravel(), np.ones(4 * rows.size)]
        xs, ys, _ = self.geometry.matrix @ ends
        warp = import_extra("rasterio.warp", "geo")
        points = warp.transform(self.geometry.crs, _EARTH_CENTRED, xs, ys, np.zeros_like(xs))
        top, bottom, left, right = np.array(points).T.reshape(4, *rows.shape, 3)
        return 4 * np.linalg.norm(np.cross(bottom - top, right - left), axis=-1)


def interpolated(function: Callable[[np.ndarray, np.ndarray], np.ndarray], window: Window) -> np.ndarray:
    """A smooth, costly function of rows and columns, at every pixel of a window."""
    from scipy.interpolate import make_interp_spline

    known = [np.unique(np.linspace(part.start, part.stop - 1, _POINTS).round()) for part in window]
    values = function(*np.meshgrid(*known, indexing="ij"))
    for axis, (part, points) in enumerate(zip(window, known, strict=True)):
        curve = make_interp_spline(points, values, k=min(3, len(points) - 1), axis=axis)
        values = curve(np.arange(part.start, part.stop))
    return np.ascontiguousarray(values)


@contextmanager
def open_dataset(path: Path, driver: str) -> Iterator[Any]:
    """rasterio's dataset, for the caller to close. Ask it for its position within this block."""
    try:
        rasterio = import_extra("rasterio", "geo")
    except InputError as error:
        what = "a GeoTIFF" if driver == "GTiff" else f"put on the map by {position_file(path)}"
        raise InputError(f"{path} is {what}, and {error}") from error
    # Listing a folder at every open would make the time grow with the square of its files.
    with rasterio.Env(GDAL_DISABLE_READDIR_ON_OPEN="TRUE"):
        yield rasterio.open(path.absolute(), driver=driver)


def position_file(path: Path) -> Path | None:
    """The world file (a.pgw, a.pngw or a.wld for a.png), or the a.png.aux.xml that holds a position."""
    extension = path.suffix[1:]
    for ending in (f"{extension[:1]}{extension[-1:]}w", f"{extension}w", "wld"):
        if world := _beside(path, ending):
            return world
    xml = Path(f"{path}.aux.xml")
    if os.path.isfile(xml):
        with xml.open("rb") as file:
            start = file.read(_XML_START)
        if any(tag in start for tag in _POSITIONS):
            return xml
    return None


def _crs_beside(path: Path) -> Any:
    """A world file holds no CRS, so GIS programs put it in a.prj. GDAL does not look there."""
    if prj := _beside(path, "prj"):
        with suppress(ValueError):
            return import_extra("rasterio", "geo").CRS.from_wkt(prj.read_text("utf-8-sig", "replace"))
    return None


def _beside(path: Path, ending: str) -> Path | None:
    spellings = (path.with_suffix(f".{ending.lower()}"), path.with_suffix(f".{ending.upper()}"))
    return next(filter(os.path.isfile, spellings), None)
