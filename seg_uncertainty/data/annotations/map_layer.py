"""What the formats of map layers share: polygons in some CRS, found and filled a window at a time."""

from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from functools import partial
from types import ModuleType
from typing import Any

import numpy as np

from seg_uncertainty.core.errors import InputError, about, import_extra
from seg_uncertainty.core.windows import Window, whole
from seg_uncertainty.data.annotations.areas import as_points, centres, drawn_shape, layers_of, polygon
from seg_uncertainty.data.annotations.source import (
    DOUBTFUL,
    FOREGROUND,
    IGNORE,
    LABELLED,
    AnnotationFile,
    Candidate,
    Layer,
    Layers,
)
from seg_uncertainty.data.formats.raster import RasterGeometry
from seg_uncertainty.data.formats.source import ImageSource
from seg_uncertainty.data.listing import some

LONGITUDE_AND_LATITUDE = "EPSG:4326"
# These mean the same in the property `class` without --class-property.
_RESERVED = (DOUBTFUL, LABELLED, IGNORE, "void", "background")
_QUPATH = {"Ignore*": IGNORE, "Region*": LABELLED}
_POLYGON, _FIRST_COLLECTION = 3, 4  # shapely's type ids


class MapLayer(AnnotationFile):
    """Polygons over any number of rasters, or in the pixels of an image that is no map.

    A format's constructor calls `_keep`.

    Attributes:
        crs: As the file states it, if it does.
    """

    placed = True

    def __init__(self, file: Candidate) -> None:
        super().__init__(file.path)
        self._property = file.class_property
        self.crs: str | None = None
        self._shapely = self._need("shapely")

    def _need(self, module: str) -> ModuleType:
        with about(f"{self.path} is a map layer"):
            return import_extra(module, "geo")

    def _keep(self, geometries: Sequence[Any], values: Sequence[Any], properties: Sequence[str]) -> None:
        """Each feature's shapely geometry, and its value of --class-property or else of `class`."""
        shapely = self._shapely
        if self._property and len(geometries) and self._property not in properties:
            raise InputError(
                f"{self.path} has no property {self._property!r:.60}, only "
                f"{some(properties, 12) or 'shapes'}; fix --class-property"
            )
        names = np.array([self._name(value) for value in values], object)
        parts = np.array(geometries, object)
        parts, names = parts[names != DOUBTFUL], names[names != DOUBTFUL]
        while (shapely.get_type_id(parts) >= _FIRST_COLLECTION).any():
            parts, owners = shapely.get_parts(parts, return_index=True)
            names = names[owners]
        kinds = np.where(shapely.is_empty(parts), -1, shapely.get_type_id(parts))
        if ((kinds >= 0) & (kinds != _POLYGON)).any():
            if _POLYGON not in kinds:
                raise InputError(f"{self.path} holds only lines or points; buffer them into polygons")
            self.remarks.add("lines and points are passed over")
        self._polygons, self._names = parts[kinds == _POLYGON], names[kinds == _POLYGON]
        self._tree, self._partly_labelled = shapely.STRtree(self._polygons), LABELLED in self._names
        self._fits_degrees = bool((np.abs(shapely.bounds(self._polygons)) <= [360, 90] * 2).all())
        self.names = (*sorted({*self._names} - {LABELLED}),)
        if not self._property:
            self.merged = {name for name in map(_text, values) if name.casefold() not in (*_RESERVED, "")}

    def hidden(self) -> Collection[str]:
        # What is void or background was drawn to hide something.
        classes = ~np.isin(self._names, _RESERVED)
        if len({*self._names[classes]}) > 1:
            with suppress(self._shapely.errors.GEOSException):  # an outline that crosses itself
                over, under = self._tree.query(self._polygons, "covers")
                lost = (over > under) & classes[over] & classes[under]
                return {*self._names[under[lost & (self._names[over] != self._names[under])]]}
        return ()

    def covers(self, image: ImageSource) -> bool:
        # A layer that is cut to the next raster touches this one's edge.
        return bool(_crs(image)) and self._reaches(image, margin=0.5)

    def layers(self, image: ImageSource, entry: str) -> Layers:
        if self.crs and not _crs(image):
            raise InputError(f"{self.path} lies on a map, and {image.path} has no CRS; give its GeoTIFF")
        if len(self._polygons) and not self._reaches(image):
            fix = "check the CRS of both" if _crs(image) else "give its GeoTIFF, or shapes in its pixels"
            raise InputError(f"no shape in {self.path} lies on {image.path}; {fix}")
        return partial(self._draw, image)

    def _name(self, value: Any) -> str:
        name = _text(value)
        if name.casefold() in _RESERVED:
            return name.casefold()
        if not self._property:
            return FOREGROUND
        if not name:
            self.remarks.add(f"shapes without a value of {self._property!r:.60} are void")
        return name or IGNORE

    def _reaches(self, image: ImageSource, margin: float = 0) -> bool:
        shapely, (height, width) = self._shapely, drawn_shape(image)
        frame = shapely.box(margin, margin, width - margin, height - margin)
        polygons = (
            self._in_pixels(image, at) for at in self._near(image, *centres(image, whole(image.shape)))
        )
        # Degrees that are taken for pixels make specks.
        least = 0 if _crs(image) else 1
        return any(each.envelope.area >= least and each.intersects(frame) for each in polygons)

    def _draw(self, image: ImageSource, window: Window) -> Iterator[Layer]:
        shapely, (ys, xs) = self._shapely, centres(image, window)
        near = self._near(image, ys, xs)
        outlines = (map(shapely.get_coordinates, shapely.get_rings(p)) for p in self._in_pixels(image, near))
        areas = (polygon(*map(as_points, rings)) for rings in outlines)
        outside = np.full((len(ys), len(xs)), self._partly_labelled)
        for layer in layers_of(zip(self._names[near], areas, strict=True), ys, xs):
            if layer.name == LABELLED:
                outside[layer.at] &= ~layer.inside
            else:
                yield layer
        if self._partly_labelled:
            yield Layer(IGNORE, outside)

    def _near(self, image: ImageSource, ys: np.ndarray, xs: np.ndarray) -> np.ndarray:
        """The indices, in the file's order, of the polygons that may reach these pixels."""
        corners = np.array([(x, y, 1) for x in (xs[0] - 1, xs[-1] + 1) for y in (ys[0] - 1, ys[-1] + 1)])
        corners = corners @ _to_map(image)[:2].T
        box = (*corners.min(axis=0), *corners.max(axis=0))
        if crs := self._other_crs(image):
            west, south, east, north = self._need("rasterio.warp").transform_bounds(
                image.geometry.crs, crs, *box
            )
            box = (west, south, east, north) if west <= east else (-180, south, 180, north)
        return np.sort(self._tree.query(self._shapely.box(*box))) if np.isfinite(box).all() else np.arange(0)

    def _in_pixels(self, image: ImageSource, indices: np.ndarray) -> Any:
        def move(points: np.ndarray) -> np.ndarray:
            if len(points) and (crs := self._other_crs(image)):
                points = np.array(self._need("rasterio.warp").transform(crs, image.geometry.crs, *points.T)).T
            return (points - matrix[:2, 2]) @ np.linalg.inv(matrix[:2, :2]).T

        matrix = _to_map(image)
        return self._shapely.transform(self._polygons[indices], move)

    def _other_crs(self, image: ImageSource) -> str | None:
        """The polygons' CRS, if not the raster's. One that is not stated is degrees wherever it can be."""
        own = _crs(image)
        crs = self.crs or (LONGITUDE_AND_LATITUDE if self._fits_degrees else None)
        return crs if own and crs and own != crs else None


def _crs(image: ImageSource) -> Any:
    return image.geometry.crs if isinstance(image.geometry, RasterGeometry) else None


def _to_map(image: ImageSource) -> np.ndarray:
    is_raster = isinstance(image.geometry, RasterGeometry)
    return np.reshape(image.geometry.transform, (3, 3)) if is_raster else np.eye(3)


def _text(value: Any) -> str:
    """QuPath keeps the name in a record, and a column of whole numbers with gaps comes as floats."""
    if isinstance(value, dict):
        value = value.get("name") or ": ".join(value.get("names") or ())
    if isinstance(value, float | np.floating):
        return "" if np.isnan(value) else f"{value:.15g}"
    return "" if value is None else _QUPATH.get(str(value), str(value))
