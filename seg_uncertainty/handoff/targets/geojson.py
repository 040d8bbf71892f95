"""A GeoJSON file for each input, in its own coordinates. Outlines follow the pixels' edges."""

import json
from collections.abc import Iterable, Iterator
from itertools import groupby
from pathlib import Path
from typing import Any

import numpy as np
from scipy import ndimage

from seg_uncertainty.core.classes import VOID, ClassTable
from seg_uncertainty.core.errors import import_extra
from seg_uncertainty.data.annotations.source import DOUBTFUL, LABELLED
from seg_uncertainty.handoff.task import Task

FOLDER = "geojson"
_DEGREES = 4326


def write(tasks: Iterable[Task], classes: ClassTable, out: Path) -> None:
    for name, tiles in groupby(tasks, lambda task: task.file_stem):
        (path := out / FOLDER / f"{name}.geojson").parent.mkdir(parents=True, exist_ok=True)
        with path.open("w", encoding="ascii") as file:
            file.write('{"type":"FeatureCollection","features":[')
            separator = "\n"
            for task in tiles:
                for feature in _features(task):
                    file.write(separator + json.dumps(feature, separators=(",", ":")))
                    separator = ",\n"
            file.write(f"\n]{_crs_member(task)}}}\n")


def _features(task: Task) -> Iterator[dict[str, Any]]:
    # It tells `train` which part of the map somebody has looked at.
    if task.chosen.tile or task.geometry:
        for geometry, _ in _polygons(task, task.labels != VOID):
            yield _feature(task, geometry, LABELLED)
    for channel, inside in task.drawn():
        patches, _ = ndimage.label(inside)
        totals, sizes = (np.bincount(patches[inside], weights) for weights in (task.doubt[inside], None))
        for geometry, patch in _polygons(task, patches):
            yield _feature(
                task, geometry, task.classes[channel], float(f"{totals[patch] / sizes[patch]:.3g}")
            )
    for mark in task.marks:
        for geometry, _ in _polygons(task, mark.pixels(task.labels.shape)):
            yield _feature(task, geometry, DOUBTFUL, mark.score, mark.note)


def _feature(
    task: Task, geometry: Any, name: str, score: float | None = None, note: str | None = None
) -> dict[str, Any]:
    properties: dict[str, Any] = {"class": name, "score": score, "note": note}
    if task.record.full_shape:  # as QuPath keeps them
        properties |= {"objectType": "annotation", "classification": {"name": name}}
    return {"type": "Feature", "properties": properties, "geometry": geometry}


def _polygons(task: Task, patches: np.ndarray) -> Iterator[tuple[Any, int]]:
    """One for each connected patch that is not 0, with its value."""
    rasterio, features, warp = (import_extra(f"rasterio{part}", "geo") for part in ("", ".features", ".warp"))
    down, across = np.divide(task.record.full_shape or task.record.shape, task.record.shape)
    to_map = task.geometry.transform if task.geometry else np.diag([across, down, 1])
    transform, (crs, code) = rasterio.Affine(*task.transform(to_map)), _crs(task)
    for geometry, value in features.shapes(patches.astype(np.int32), patches != 0, transform=transform):
        yield (
            (warp.transform_geom(crs, f"EPSG:{_DEGREES}", geometry) if crs and not code else geometry),
            int(value),
        )


def _crs(task: Task) -> tuple[Any, int | None]:
    """That of a raster on the Earth, and its EPSG code. One without a code gives way to degrees."""
    crs = task.geometry and task.geometry.crs
    return (crs, crs.to_epsg(100)) if crs and (crs.is_projected or crs.is_geographic) else (None, None)


def _crs_member(task: Task) -> str:
    """Today's standard has dropped it, and GDAL still reads it. Longitude and latitude need none."""
    if (code := _crs(task)[1]) in (None, _DEGREES):
        return ""
    return ',"crs":' + json.dumps({"type": "name", "properties": {"name": f"urn:ogc:def:crs:EPSG::{code}"}})
