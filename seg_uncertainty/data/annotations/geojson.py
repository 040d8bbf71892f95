"""GeoJSON: in longitude and latitude, in the CRS that it names, or in pixels as QuPath has it."""

import json
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, Self
from xml.etree.ElementTree import Element, SubElement, indent, tostring

import numpy as np

from seg_uncertainty.core.atomic import write_text
from seg_uncertainty.core.classes import Color
from seg_uncertainty.core.errors import InputError, import_extra
from seg_uncertainty.data.annotations.map_layer import LONGITUDE_AND_LATITUDE, Feature, MapLayer, stamp
from seg_uncertainty.data.annotations.source import AS_EXPORTED, LABELLED, UnidentifiedFile, is_mark
from seg_uncertainty.data.formats.raster import RasterGeometry

_Json = dict[str, Any]

_TYPES = ("FeatureCollection", "Feature", "Polygon", "MultiPolygon", "GeometryCollection")
# Only codes are taken, because GDAL would open a path or an address that is given as a CRS.
# A second code is that of the heights.
_CODE = re.compile(r"\b(EPSG|ESRI)\b[^,]*\b(\d{4,6})(,|$)", re.I)
# QuPath saves coordinates with so many decimals.
_PIXEL_DECIMALS = 2


class GeoJson(MapLayer):
    title, extensions = "GeoJSON", (".geojson", ".json")

    @classmethod
    def open(cls, file: UnidentifiedFile) -> Self | None:
        if file.json == [] and file.path.suffix.lower() == ".geojson":  # QuPath's, with nothing drawn
            return cls(file)
        first = file.json[0] if file.json and isinstance(file.json, list) else file.json
        return cls(file) if isinstance(first, dict) and first.get("type") in _TYPES else None

    def __init__(self, file: UnidentifiedFile) -> None:
        super().__init__(file)
        document: _Json = {"features": file.json} if isinstance(file.json, list) else file.json
        self.crs = stated_crs(document, self.path)
        features = []
        names: dict[str, None] = {}
        for listed in document.get("features", [document]):
            properties = _properties(listed)
            names |= dict.fromkeys(properties)
            values = map(properties.get, (self.class_column, AS_EXPORTED, "score"))
            features.append(Feature(self._geometry(listed), *values))
        self.keep(features, list(names))

    def _geometry(self, feature: _Json) -> Any:
        """A file may hold bare geometries, and features without one."""
        bare = feature.get("type") != "Feature" and "geometry" not in feature
        geometry = feature if bare else feature.get("geometry")
        return self._shapely.geometry.shape(geometry) if geometry else None


def stated_crs(document: _Json, path: Path) -> str | None:
    if not document.get("crs"):
        return None
    name = str(document["crs"]["properties"].get("name"))[:200]
    if code := _CODE.search(name):
        return f"{code[1].upper()}:{code[2]}"
    if name.endswith("CRS84"):
        return LONGITUDE_AND_LATITUDE
    raise InputError(f"{path} gives its CRS without an EPSG code; save it as a GeoPackage")


def _properties(feature: _Json) -> _Json:
    """With what QuPath keeps in records of its own."""
    properties = dict(feature.get("properties") or {})
    if isinstance(properties.get("classification"), dict):
        properties.setdefault("class", properties["classification"])
    if isinstance(properties.get("metadata"), dict) and AS_EXPORTED in properties["metadata"]:
        properties.setdefault(AS_EXPORTED, properties["metadata"][AS_EXPORTED])
    return properties


class ExportedPolygon(NamedTuple):
    """A polygon to write. Its `outline` is one that `trace` gave."""

    outline: _Json
    name: str
    color: Color
    score: float | None = None
    note: str | None = None


def trace(patches: np.ndarray, transform: Sequence[float]) -> Iterator[tuple[_Json, int]]:
    """The outline along the pixels' edges of each connected patch that is not 0, and its value."""
    affine = import_extra("rasterio", "geo").Affine(*transform)
    shapes = import_extra("rasterio.features", "geo").shapes
    for outline, value in shapes(patches.astype(np.int32), patches != 0, transform=affine):
        yield outline, int(value)


def write_geojson(path: Path, polygons: Iterable[ExportedPolygon], geometry: RasterGeometry | None) -> None:
    """For a GIS if the image has a `geometry`, and otherwise in pixels for QuPath."""
    crs = geometry.crs if geometry else None
    on_earth = bool(crs and (crs.is_projected or crs.is_geographic))
    code = crs.to_epsg(100) if crs and on_earth else None
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("w", encoding="ascii") as file:
        file.write('{"type":"FeatureCollection",')
        # Today's standard has dropped this member, and GDAL still reads it. Degrees need none.
        if code and f"EPSG:{code}" != LONGITUDE_AND_LATITUDE:
            member = {"type": "name", "properties": {"name": f"urn:ogc:def:crs:EPSG::{code}"}}
            file.write(f'"crs":{json.dumps(member)},')
        file.write('"features":[')
        for number, polygon in enumerate(polygons):
            if on_earth and not code:
                warp = import_extra("rasterio.warp", "geo")
                polygon = polygon._replace(
                    outline=warp.transform_geom(crs, LONGITUDE_AND_LATITUDE, polygon.outline)
                )
            feature = _feature(polygon) if geometry else _qupath_feature(polygon)
            file.write(",\n" if number else "\n")
            file.write(json.dumps(feature, separators=(",", ":")))
        file.write("\n]}\n")


def _feature(polygon: ExportedPolygon) -> _Json:
    shape = import_extra("shapely.geometry", "geo").shape(polygon.outline)
    properties = {
        "class": polygon.name,
        "score": polygon.score,
        "note": polygon.note,
        AS_EXPORTED: stamp(shape),
    }
    return {"type": "Feature", "properties": properties, "geometry": polygon.outline}


def _qupath_feature(polygon: ExportedPolygon) -> _Json:
    """QuPath drops every property but its own."""
    rings = [np.round(ring, _PIXEL_DECIMALS).tolist() for ring in polygon.outline["coordinates"]]
    feature = _feature(polygon._replace(outline={"type": "Polygon", "coordinates": rings}))
    properties = feature["properties"]
    properties["objectType"] = "annotation"
    properties["classification"] = {"name": polygon.name, "color": polygon.color}
    properties["metadata"] = {AS_EXPORTED: properties.pop(AS_EXPORTED)}
    if polygon.score is not None:
        properties["measurements"] = {"score": polygon.score}
    note = properties.pop("note")
    if note:
        properties["name"] = note
    return feature


def write_qgis_style(path: Path, colors: Mapping[str, Color]) -> None:
    """QGIS takes the .qml of a layer's name. Without one, the labelled area would hide the raster."""
    root = Element("qgis", version="3.22.0", styleCategories="Symbology|Forms")
    renderer = SubElement(root, "renderer-v2", type="categorizedSymbol", attr="class")
    categories = SubElement(renderer, "categories")
    symbols = SubElement(renderer, "symbols")
    # The form of a new polygon offers the classes, so that none is mistyped.
    field = SubElement(SubElement(root, "fieldConfiguration"), "field", name="class")
    config = SubElement(SubElement(field, "editWidget", type="ValueMap"), "config")
    choices = SubElement(SubElement(config, "Option", type="Map"), "Option", name="map", type="List")
    for number, (name, color) in enumerate(colors.items()):
        SubElement(categories, "category", value=name, label=name, symbol=str(number), render="true")
        symbol = SubElement(symbols, "symbol", name=str(number), type="fill", alpha="1")
        rgb = ",".join(map(str, color))
        fill = {"color": f"{rgb},100", "outline_color": f"{rgb},255", "outline_width": "0.4"}
        if name == LABELLED or is_mark(name):
            fill |= {"style": "no", "outline_style": "dash"}
        _add_options(SubElement(symbol, "layer", {"class": "SimpleFill", "enabled": "1"}), fill)
        _add_options(choices, {name: name})
    indent(root)
    write_text(path, tostring(root, "unicode") + "\n")


def _add_options(parent: Element, options: Mapping[str, str]) -> None:
    listing = SubElement(parent, "Option", type="Map")
    for name, value in options.items():
        SubElement(listing, "Option", name=name, type="QString", value=value)
