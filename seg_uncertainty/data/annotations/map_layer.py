"""What the formats of map layers share: polygons in some CRS, found and filled a window at a time."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import partial
from types import ModuleType
from typing import Any, NamedTuple

import numpy as np

from seg_uncertainty.core.errors import InputError, about, import_extra
from seg_uncertainty.core.windows import Window, whole
from seg_uncertainty.data.annotations.areas import Box, as_points, centres, drawn_shape, polygon
from seg_uncertainty.data.annotations.source import (
    DOUBTFUL,
    FOREGROUND,
    IGNORE,
    LABELLED,
    QUPATH_NAMES,
    AnnotationFile,
    Layer,
    Layers,
    UnidentifiedFile,
    is_mark,
)
from seg_uncertainty.data.annotations.stacking import INSIDE, RepaintedShapes, stacking_order
from seg_uncertainty.data.formats.raster import RasterGeometry
from seg_uncertainty.data.formats.source import ImageSource
from seg_uncertainty.data.listing import some

LONGITUDE_AND_LATITUDE = "EPSG:4326"
# Given as --class-property, it makes one class of all shapes.
_ONE_CLASS = "none"
# These keep their meaning where all other shapes are one class.
_RESERVED = (DOUBTFUL, LABELLED, IGNORE, "void", "background")
_LINE, _POLYGON, _FIRST_COLLECTION = 1, 3, 4  # shapely's type ids
# Where a polygon touches the outline of another, so many points along each side of its box are tried.
_SAMPLES = 24


class Feature(NamedTuple):
    """One of a layer's records.

    Attributes:
        geometry: shapely's, or None.
        value: That of the layer's `class_column`.
        stamp: What `stamp` gave when it was exported, if it was.
        score: A model's, if it has one.
    """

    geometry: Any
    value: Any
    stamp: Any
    score: Any


class MapLayer(AnnotationFile):
    """Polygons over any number of rasters, or in the pixels of an image that is no map.

    A format's constructor sets `crs`, and calls `keep`.

    Attributes:
        crs: As the file states it, if it does.
        class_column: The property that holds each feature's class.
        bounds: Of all its polygons. NaN if it has none.
    """

    placed = True
    bounds: np.ndarray

    def __init__(self, file: UnidentifiedFile) -> None:
        super().__init__(file.path)
        self.crs: str | None = None
        self._one_class = (file.class_property or "").casefold() == _ONE_CLASS
        self._named_property = None if self._one_class else file.class_property
        self.class_column = self._named_property or "class"
        self._shapely = self.need("shapely")

    def need(self, module: str) -> ModuleType:
        with about(f"{self.path} is a map layer"):
            return import_extra(module, "geo")

    def keep(self, features: Sequence[Feature], properties: Sequence[str]) -> None:
        """`properties` are the names of all that the features have."""
        shapely = self._shapely
        if self._named_property and features and self._named_property not in properties:
            raise InputError(
                f"{self.path} has no property {self._named_property!r:.60}, only "
                f"{some(properties, 12) or 'shapes'}; fix --class-property"
            )
        geometries = np.array([feature.geometry for feature in features], object)
        polygons, owners, line_owners = self._polygons_of(geometries)
        names = self._class_names([_text(features[owner].value) for owner in owners])
        if FOREGROUND in names and len(line_owners):
            self.lines = {FOREGROUND}
        else:
            self.lines = {_text(features[owner].value) for owner in line_owners} - {""}
        edited = np.array([_is_edited(feature) for feature in features], bool)[owners]
        exported = np.array([isinstance(feature.stamp, str) for feature in features], bool)[owners]
        order = self._stacking_order(polygons, names, edited)
        self._polygons, self._names = polygons[order], names[order]
        self._reshaped = (edited & exported)[order]
        self._tree = shapely.STRtree(self._polygons)
        self._partly_labelled = LABELLED in self._names
        self.bounds = shapely.total_bounds(polygons) if len(polygons) else np.full(4, np.nan)
        self.names = tuple(sorted(set(names) - {LABELLED}))

    @property
    def likely_crs(self) -> str | None:
        """One that is not stated is degrees wherever it can be. None stands for the raster's own."""
        if self.crs or (np.abs(self.bounds) > [360, 90, 360, 90]).any():
            return self.crs
        return LONGITUDE_AND_LATITUDE

    def covers(self, image: ImageSource) -> bool:
        # A layer that is cut to the next raster touches this one's edge.
        return bool(_crs(image)) and self._reaches(image, margin=0.5)

    def layers(self, image: ImageSource, entry: str) -> Layers:
        if self.crs and not _crs(image):
            raise InputError(f"{self.path} lies on a map, and {image.path} has no CRS; give its raster")
        if len(self._polygons) and not self._reaches(image):
            fix = "check the CRS of both" if _crs(image) else "give its raster, or shapes in its pixels"
            raise InputError(f"no shape in {self.path} lies on {image.path}; {fix}")
        return partial(self._draw, image)

    def _polygons_of(self, geometries: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The single polygons, the index of each one's feature, and those of the features with lines."""
        shapely = self._shapely
        parts, features = geometries, np.arange(len(geometries))
        while (shapely.get_type_id(parts) >= _FIRST_COLLECTION).any():
            parts, owners = shapely.get_parts(parts, return_index=True)
            features = features[owners]
        kinds = np.where(shapely.is_empty(parts), -1, shapely.get_type_id(parts))
        if ((kinds >= 0) & (kinds != _POLYGON)).any():
            if _POLYGON not in kinds:
                raise InputError(f"{self.path} holds only lines or points; buffer them into polygons")
            self.remarks.add("lines and points are passed over")
        return parts[kinds == _POLYGON], features[kinds == _POLYGON], features[kinds == _LINE]

    def _class_names(self, values: list[str]) -> np.ndarray:
        distinct = set(values)
        names = {value: value.casefold() for value in distinct if value.casefold() in _RESERVED}
        names |= {value: value for value in distinct - names.keys() if is_mark(value)}
        stated = distinct - names.keys() - {""}
        if self._one_class or not (stated or self._named_property):
            names |= dict.fromkeys(distinct - names.keys(), FOREGROUND)
        elif "" in distinct:
            if not self._named_property:
                raise InputError(
                    f"some shapes in {self.path} have a class, and some have none; give each a class, or add "
                    f"--class-property class to make those void, or --class-property {_ONE_CLASS} to make "
                    "all one class"
                )
            self.remarks.add(f"shapes without a value of {self._named_property!r:.60} are void")
            names[""] = IGNORE
        return np.array([names.get(value, value) for value in values], object)

    def _stacking_order(self, polygons: np.ndarray, names: np.ndarray, edited: np.ndarray) -> list[int]:
        shapely = self._shapely
        if len(set(names)) < 2:
            return list(range(len(polygons)))
        sizes = shapely.area(polygons)
        points = shapely.point_on_surface(polygons)
        outer, inner = shapely.STRtree(points).query(polygons)
        # A polygon can have holes, so one that was edited covers on purpose what was not.
        may_stay_on_top = edited[inner] | ~edited[outer]
        kept = (names[inner] != names[outer]) & (sizes[inner] < sizes[outer]) & may_stay_on_top
        inner, outer = inner[kept], outer[kept]
        largest_first = np.argsort(-sizes[outer], kind="stable")
        pairs = zip(inner[largest_first].tolist(), outer[largest_first].tolist(), strict=True)

        def lies_inside(inner: int, outer: int) -> bool:
            """These tests take little longer for an outline with thousands of holes."""
            shapely.prepare(polygons[outer])
            if not shapely.intersects(polygons[outer], points[inner]):
                return False
            if shapely.contains_properly(polygons[outer], polygons[inner]):
                return True
            return self._share_in(polygons[inner], polygons[outer]) >= INSIDE

        order = stacking_order(names.tolist(), edited.tolist(), pairs, lies_inside)
        shapely.destroy_prepared(polygons)
        return order

    def _share_in(self, inner: Any, outer: Any) -> float:
        """All of it, if it is so thin that no point falls in it."""
        left, bottom, right, top = inner.bounds
        steps = (np.arange(_SAMPLES) + 0.5) / _SAMPLES
        xs, ys = np.meshgrid(left + (right - left) * steps, bottom + (top - bottom) * steps)
        own = self._shapely.contains_xy(inner, xs, ys)
        return float(self._shapely.intersects_xy(outer, xs[own], ys[own]).mean()) if own.any() else 1.0

    def _reaches(self, image: ImageSource, margin: float = 0) -> bool:
        height, width = drawn_shape(image)
        frame = self._shapely.box(margin, margin, width - margin, height - margin)
        near = self._near(image, *centres(image, whole(image.shape)))
        polygons = (self._in_pixels(image, index) for index in near)
        # Degrees that are taken for pixels make specks.
        least = 0 if _crs(image) else 1
        return any(each.envelope.area >= least and each.intersects(frame) for each in polygons)

    def _draw(self, image: ImageSource, window: Window) -> Iterator[Layer]:
        shapely = self._shapely
        ys, xs = centres(image, window)
        near = self._near(image, ys, xs)
        outside = np.full((len(ys), len(xs)), self._partly_labelled)
        shapes = dict(zip(near.tolist(), self._in_pixels(image, near), strict=True))

        def lies_inside(inner: int, outer: int) -> bool:
            smaller = shapes[inner].area < shapes[outer].area
            return smaller and self._share_in(shapes[inner], shapes[outer]) >= INSIDE

        repaints = RepaintedShapes((len(ys), len(xs)), lies_inside)
        for index, shape in shapes.items():
            name = self._names[index]
            points, rings = shapely.get_coordinates(shapely.get_rings(shape), return_index=True)
            outlines = np.split(as_points(points), np.flatnonzero(np.diff(rings)) + 1)
            found = polygon(*outlines).within(ys, xs)
            if found and name == LABELLED:
                inside, at = found
                outside[at] &= ~inside
            elif found:
                layer = Layer(name, *found)
                yield layer
                if self._reshaped[index]:
                    yield from repaints.add(index, layer)
        if self._partly_labelled:
            yield Layer(IGNORE, outside)

    def _near(self, image: ImageSource, ys: np.ndarray, xs: np.ndarray) -> np.ndarray:
        """The indices, from the bottom up, of the polygons that may reach these pixels."""
        box = _box_around(image, ys, xs, self.likely_crs)
        if not np.isfinite(box).all():
            return np.arange(0)
        return np.sort(self._tree.query(self._shapely.box(*box)))

    def _in_pixels(self, image: ImageSource, indices: np.ndarray) -> Any:
        matrix = _to_map(image)

        def move(points: np.ndarray) -> np.ndarray:
            if len(points) and _differs(self.likely_crs, image):
                warp = self.need("rasterio.warp")
                points = np.array(warp.transform(self.likely_crs, _crs(image), *points.T)).T
            return (points - matrix[:2, 2]) @ np.linalg.inv(matrix[:2, :2]).T

        return self._shapely.transform(self._polygons[indices], move)


class LayerIndex:
    """Finds the few of many layers that may reach a raster, by their bounds."""

    def __init__(self, layers: Sequence[MapLayer]) -> None:
        by_crs: dict[str | None, list[int]] = defaultdict(list)
        for index, layer in enumerate(layers):
            by_crs[layer.likely_crs].append(index)
        self._indices = {crs: np.array(indices) for crs, indices in by_crs.items()}
        self._bounds = np.array([layer.bounds for layer in layers])

    def near(self, image: ImageSource) -> Iterator[int]:
        if not _crs(image):
            return
        ys, xs = centres(image, whole(image.shape))
        for crs, indices in self._indices.items():
            west, south, east, north = _box_around(image, ys, xs, crs)
            left, bottom, right, top = self._bounds[indices].T
            yield from indices[(left <= east) & (west <= right) & (bottom <= north) & (south <= top)].tolist()


def stamp(geometry: Any) -> str:
    """A polygon's area and corner. Kept in a property, it shows later whether the polygon was edited."""
    return " ".join(f"{number:.14g}" for number in (geometry.area, *geometry.bounds[:2]))


def _is_edited(feature: Feature) -> bool:
    """Programs round coordinates a little when they save them."""
    geometry, _, stamp, score = feature
    if geometry is None or not isinstance(stamp, str):
        return not _text(score)
    try:
        area, x, y = map(float, stamp.split())
    except ValueError:
        return True
    left, bottom = geometry.bounds[:2]
    moved = (left - x) ** 2 + (bottom - y) ** 2 > 1e-8 * area
    return moved or abs(geometry.area - area) > 1e-7 * area


def _box_around(image: ImageSource, ys: np.ndarray, xs: np.ndarray, crs: str | None) -> Box:
    """Around these pixels, in a layer's CRS."""
    corners = np.array([(x, y, 1) for x in (xs[0] - 1, xs[-1] + 1) for y in (ys[0] - 1, ys[-1] + 1)])
    corners = corners @ _to_map(image)[:2].T
    box = (*corners.min(axis=0), *corners.max(axis=0))
    if not _differs(crs, image):
        return box
    west, south, east, north = import_extra("rasterio.warp", "geo").transform_bounds(_crs(image), crs, *box)
    return (west, south, east, north) if west <= east else (-180, south, 180, north)


def _differs(crs: str | None, image: ImageSource) -> bool:
    return bool(crs and _crs(image) and _crs(image) != crs)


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
    return "" if value is None else QUPATH_NAMES.get(str(value), str(value))
