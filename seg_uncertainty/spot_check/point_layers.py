"""Points on the map: the questions as GeoJSON, and answers that come back as GeoJSON or a GeoPackage."""

import json
from collections.abc import Mapping, Sequence
from itertools import groupby
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from seg_uncertainty.core.errors import InputError, import_extra
from seg_uncertainty.data.annotations.geojson import stated_crs
from seg_uncertainty.data.annotations.map_layer import LONGITUDE_AND_LATITUDE
from seg_uncertainty.data.annotations.source import check_size
from seg_uncertainty.data.answers import Cells, Question
from seg_uncertainty.data.formats.georeference import RasterGeometry
from seg_uncertainty.data.formats.source import ImageSource, reading
from seg_uncertainty.data.tables import fold
from seg_uncertainty.results.reader import Results

_GEOPACKAGE = b"SQLite format 3\0"


class PointLayer(NamedTuple):
    """Each point's properties, as text by its place in the file, and their `(2, N)` coordinates."""

    rows: dict[str, Cells]
    coordinates: np.ndarray
    crs: str | None


def is_point_layer(path: Path) -> bool:
    return path.suffix.lower() in (".geojson", ".json", ".gpkg")


def earth_geometry(source: ImageSource) -> RasterGeometry | None:
    """None unless the image has a place on the Earth."""
    geometry = source.geometry
    if not (isinstance(geometry, RasterGeometry) and geometry.placed and geometry.crs):
        return None
    return geometry if geometry.crs.is_projected or geometry.crs.is_geographic else None


def questions_geojson(
    results: Results, questions: Sequence[Question], answers: Mapping[str, str]
) -> str | None:
    """Each pixel's centre, in longitude and latitude. None unless every input has a place on the Earth."""
    places: dict[Question, tuple[float, float]] = {}
    for name, group in groupby(sorted(questions, key=lambda each: each.name), lambda each: each.name):
        with results.open_labels(results.record(name)) as saved:
            geometry = earth_geometry(saved)
        if geometry is None:
            return None
        here = list(group)
        rows, columns = np.array([question.index for question in here]).T + 0.5
        xs, ys, _ = geometry.matrix @ [columns, rows, np.ones(len(here))]
        warp = import_extra("rasterio.warp", "geo")
        degrees = zip(*warp.transform(geometry.crs, LONGITUDE_AND_LATITUDE, xs, ys), strict=True)
        places |= dict(zip(here, degrees, strict=True))
    features = [
        {
            "type": "Feature",
            "properties": {"order": order, **question.row(), "answer": answers.get(question.id, "")},
            "geometry": {"type": "Point", "coordinates": places[question]},
        }
        for order, question in enumerate(questions, 1)
    ]
    return '{"type": "FeatureCollection", "features": [\n' + ",\n".join(map(json.dumps, features)) + "\n]}\n"


def read_point_layer(path: Path, needed: Sequence[str]) -> PointLayer:
    """Every point has the `needed` properties, which may be empty."""
    with reading(path):
        check_size(path.stat().st_size, path)
        read = _geopackage if path.suffix.lower() == ".gpkg" else _geojson
        properties, geometries, crs = read(path)
        rows = [{fold(key): _text(value) for key, value in each.items()} for each in properties]
        if missing := [name for name in needed if not any(name in row for row in rows)]:
            raise InputError(f"{path} has no point with the property {missing[0]}; add it")
        places = [f"point {number}" for number in range(1, len(rows) + 1)]
        coordinates = [_position(each, f"{path}: {at}") for at, each in zip(places, geometries, strict=True)]
        filled = (dict.fromkeys(needed, "") | row for row in rows)
        return PointLayer(dict(zip(places, filled, strict=True)), np.array(coordinates, float).T, crs)


def _geojson(path: Path) -> tuple[list[Any], list[Any], str | None]:
    document = json.loads(path.read_bytes())
    features = document["features"]
    properties = [feature["properties"] or {} for feature in features]
    return properties, [feature["geometry"] for feature in features], stated_crs(document, path)


def _geopackage(path: Path) -> tuple[list[Any], list[Any], str | None]:
    # GDAL goes by a file's content, and some formats that it knows refer to other files.
    with path.open("rb") as file:
        if file.read(len(_GEOPACKAGE)) != _GEOPACKAGE:
            raise InputError(f"{path} is no GeoPackage; save the points as one, or as GeoJSON")
    pyogrio, shapely = import_extra("pyogrio", "geo"), import_extra("shapely", "geo")
    layers = [name for name, kind in pyogrio.list_layers(path.absolute()) if kind]
    if len(layers) != 1:
        raise InputError(f"{path} has {len(layers)} layers; export the points alone")
    meta, _, shapes, columns = pyogrio.raw.read(path.absolute(), layer=layers[0], force_2d=True)
    properties = [dict(zip(meta["fields"], row, strict=True)) for row in zip(*columns, strict=True)]
    geometries = [getattr(shape, "__geo_interface__", None) for shape in shapely.from_wkb(shapes)]
    return properties, geometries, meta["crs"]


def _position(geometry: Mapping[str, Any] | None, where: str) -> Sequence[float]:
    if geometry and geometry["type"] == "Point":
        return geometry["coordinates"][:2]
    if geometry and geometry["type"] == "MultiPoint" and len(geometry["coordinates"]) == 1:
        return geometry["coordinates"][0][:2]
    raise InputError(f"{where} is not a single point; give a layer of points alone")


def _text(value: Any) -> str:
    """An empty cell of numbers is NaN, which differs from itself."""
    return "" if value is None or value != value else str(value).strip()
