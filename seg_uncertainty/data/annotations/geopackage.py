"""A GeoPackage with one layer of polygons."""

import os
from typing import Self

from seg_uncertainty.core.errors import InputError
from seg_uncertainty.data.annotations.map_layer import MapLayer
from seg_uncertainty.data.annotations.source import Candidate, check_size
from seg_uncertainty.data.listing import some


class GeoPackage(MapLayer):
    title, extensions = "GeoPackage", (".gpkg",)

    @classmethod
    def open(cls, file: Candidate) -> Self | None:
        # GDAL goes by a file's content, and some formats that it knows refer to other files.
        with file.path.open("rb") as stream:
            return cls(file) if stream.read(16) == b"SQLite format 3\0" else None

    def __init__(self, file: Candidate) -> None:
        super().__init__(file)
        pyogrio, path = self._need("pyogrio"), self.path.absolute()
        check_size(path.stat().st_size, self.path)
        # Edits wait there while the file is open, so a resumed run would not notice them.
        if os.path.isfile(log := f"{path.resolve()}-wal") and os.path.getsize(log):
            raise InputError(f"{self.path} is being edited; close it in the program that has it open")
        layers = [name for name, kind in pyogrio.list_layers(path) if kind]
        if len(layers) != 1:
            raise InputError(
                f"{self.path} has {len(layers)} layers ({some(layers)}); export the labels alone"
            )
        column = self._property or "class"
        meta, _, shapes, values = pyogrio.raw.read(path, layer=layers[0], columns=[column], force_2d=True)
        self.crs = meta["crs"]
        properties = list(pyogrio.read_info(path, layer=layers[0])["fields"])
        self._keep(
            self._shapely.from_wkb(shapes), values[0] if len(values) else [None] * len(shapes), properties
        )
