"""A GeoPackage with one layer of polygons."""

import os
from typing import Self

from seg_uncertainty.core.errors import InputError
from seg_uncertainty.data.annotations.map_layer import Feature, MapLayer
from seg_uncertainty.data.annotations.source import AS_EXPORTED, UnidentifiedFile, check_size
from seg_uncertainty.data.listing import some


class GeoPackage(MapLayer):
    title, extensions = "GeoPackage", (".gpkg",)

    @classmethod
    def open(cls, file: UnidentifiedFile) -> Self | None:
        # GDAL goes by a file's content, and some formats that it knows refer to other files.
        with file.path.open("rb") as stream:
            return cls(file) if stream.read(16) == b"SQLite format 3\0" else None

    def __init__(self, file: UnidentifiedFile) -> None:
        super().__init__(file)
        pyogrio = self.need("pyogrio")
        path = self.path.absolute()
        check_size(path.stat().st_size, self.path)
        # Edits wait there while the file is open, so a resumed run would not notice them.
        log = f"{path.resolve()}-wal"
        if os.path.isfile(log) and os.path.getsize(log):
            raise InputError(f"{self.path} is being edited; close it in the program that has it open")
        layers = [name for name, kind in pyogrio.list_layers(path) if kind]
        if len(layers) != 1:
            raise InputError(
                f"{self.path} has {len(layers)} layers ({some(layers)}); export the layer of annotations "
                "alone"
            )
        wanted = [self.class_column, AS_EXPORTED, "score"]
        meta, _, shapes, values = pyogrio.raw.read(path, layer=layers[0], columns=wanted, force_2d=True)
        columns = dict(zip(meta["fields"], values, strict=True))
        in_order = [columns.get(name, [None] * len(shapes)) for name in wanted]
        features = list(map(Feature, self._shapely.from_wkb(shapes), *in_order))
        self.crs = meta["crs"]
        self.keep(features, list(pyogrio.read_info(path, layer=layers[0])["fields"]))
