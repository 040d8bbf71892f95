"""GeoJSON: in longitude and latitude, in the CRS that it names, or in pixels as QuPath writes it."""

import re
from typing import Any, Self

from seg_uncertainty.core.errors import InputError
from seg_uncertainty.data.annotations.map_layer import LONGITUDE_AND_LATITUDE, MapLayer
from seg_uncertainty.data.annotations.source import Candidate

_TYPES = ("FeatureCollection", "Feature", "Polygon", "MultiPolygon", "GeometryCollection")
# Only codes are taken, because GDAL would open a path or an address that is given as a CRS.
# A second code is that of the heights.
_CODE = re.compile(r"\b(EPSG|ESRI)\b[^,]*\b(\d{4,6})(,|$)", re.I)


class GeoJson(MapLayer):
    title, extensions = "GeoJSON", (".geojson", ".json")

    @classmethod
    def open(cls, file: Candidate) -> Self | None:
        if file.json == [] and file.path.suffix.lower() == ".geojson":  # QuPath's, with nothing drawn
            return cls(file)
        first = file.json[0] if file.json and isinstance(file.json, list) else file.json
        return cls(file) if isinstance(first, dict) and first.get("type") in _TYPES else None

    def __init__(self, file: Candidate) -> None:
        super().__init__(file)
        document: dict[str, Any] = {"features": file.json} if isinstance(file.json, list) else file.json
        if document.get("crs"):
            name = str(document["crs"]["properties"].get("name"))[:200]
            if not ((code := _CODE.search(name)) or name.endswith("CRS84")):
                raise InputError(f"{self.path} gives its CRS without an EPSG code; save it as a GeoPackage")
            self.crs = f"{code[1].upper()}:{code[2]}" if code else LONGITUDE_AND_LATITUDE
        features = document.get("features", [document])
        geometries = [each.get("geometry", each.get("type") != "Feature" and each) for each in features]
        properties = [each.get("properties") or {} for each in features]
        for each in properties:
            if isinstance(each.get("classification"), dict):  # QuPath's
                each.setdefault("class", each["classification"])
        self._keep(
            [self._shapely.geometry.shape(each) if each else None for each in geometries],
            [each.get(self._property or "class") for each in properties],
            list(dict.fromkeys(key for each in properties for key in each)),
        )
