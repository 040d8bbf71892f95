"""A sample that was drawn elsewhere, at random within each mapped class."""

from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

import numpy as np

from seg_uncertainty.core.classes import UNSURE, VOID, LabelCode
from seg_uncertainty.core.errors import InputError, about, import_extra
from seg_uncertainty.data.annotations.map_layer import LONGITUDE_AND_LATITUDE
from seg_uncertainty.data.answers import Cells, index_of, label_of, name_finder, read_rows
from seg_uncertainty.data.formats.source import format_shape
from seg_uncertainty.results.reader import Results
from seg_uncertainty.spot_check.check import RECORD, AnsweredCheck, Check, Point, Stratum, results_by_class
from seg_uncertainty.spot_check.draw import MappedLabels
from seg_uncertainty.spot_check.point_layers import (
    PointLayer,
    earth_geometry,
    is_point_layer,
    read_point_layer,
)

# The input and the pixel of each point, by its place in the file.
Places = dict[str, tuple[str, tuple[int, ...]]]


@dataclass(frozen=True)
class PointsFile:
    path: Path

    def answer(self, root: Path) -> dict[str, AnsweredCheck]:
        if (root / RECORD).is_file():
            raise InputError(f"{root} is a check, which takes --answers; --points needs a result folder")
        [(overlapping, results), *_] = results_by_class(root).items()
        if overlapping is not None:
            raise InputError(f"{root} holds overlapping classes; give one of them, such as {results.path}")
        mapped = MappedLabels(results)
        layer = read_point_layer(self.path, ["answer"]) if is_point_layer(self.path) else None
        with about(self.path):
            rows = layer.rows if layer else read_rows(self.path, ("x", "y", "answer"))
            _check_sample(rows)
            labels = [_label(where, cells["answer"], results) for where, cells in rows.items()]
            places = _on_the_map(layer, mapped) if layer else _in_pixels(rows, mapped.names)
            check = _as_check({where: places[where] for where in rows}, mapped)
        skipped = sum(not cells["answer"] for cells in rows.values())
        return {"": AnsweredCheck(check, labels, "points", skipped, [self.path.name])}


def _check_sample(rows: dict[str, Cells]) -> None:
    if not any(cells["answer"] for cells in rows.values()):
        raise InputError("it holds no answer")
    if any("chance" in cells for cells in rows.values()):
        raise InputError(
            "its points were drawn with chances of their own, as ask draws them, and --points would weigh "
            "them wrongly; give assess the folder of their check, and this file as --answers"
        )


def _label(where: str, word: str, results: Results) -> int:
    with about(where):
        return label_of(word, results.classes, results.run_record.void) if word else UNSURE


def _in_pixels(rows: dict[str, Cells], names: list[str]) -> Places:
    """A name may have its file's extension, and a folder of one input needs none."""
    find, places = name_finder(names), {}
    for where, cells in rows.items():
        given = cells.get("name", "").removeprefix("'")
        stem = given.removesuffix(".gz")
        stem = stem.removesuffix(PurePosixPath(stem).suffix)
        name = names[0] if len(names) == 1 and not given else find(given) or find(stem)
        with about(where):
            if name is None:
                raise InputError(f"its name {given[:99]!r} is of no image; give one of images.csv")
            places[where] = name, index_of(cells)
    return places


def _on_the_map(layer: PointLayer, mapped: MappedLabels) -> Places:
    """Each point must lie on data in exactly one input."""
    results, wheres = mapped.results, list(layer.rows)
    places: Places = {}
    is_in_degrees = (np.abs(layer.coordinates.T) <= [360, 90]).all()
    for name in mapped.names:
        with results.open_labels(results.record(name)) as saved:
            geometry, (xs, ys) = earth_geometry(saved), layer.coordinates
            if geometry is None:
                raise InputError(f"{name} has no place on the map; give a CSV file of pixels instead")
            crs = layer.crs or (LONGITUDE_AND_LATITUDE if is_in_degrees else geometry.crs)
            xs, ys = import_extra("rasterio.warp", "geo").transform(crs, geometry.crs, xs, ys)
            pixels = np.floor(np.linalg.solve(geometry.matrix, [xs, ys, np.ones(len(xs))])[1::-1].T)
            for number in np.flatnonzero(((pixels >= 0) & (pixels < saved.shape)).all(axis=1)):
                where, index = wheres[number], tuple(map(int, pixels[number]))
                if saved.read(_pixel(index))[0].item() not in results.classes.ids:
                    continue
                if where in places:
                    raise InputError(
                        f"{where} lies in both {places[where][0]} and {name}, whose overlap would be counted "
                        "twice; join them into one map"
                    )
                places[where] = name, index
    if outside := [where for where in wheres if where not in places]:
        raise InputError(
            f"{outside[0]} lies on no pixel of the labels ({len(outside):,} of {len(wheres):,} do not); "
            "check the CRS, and remove the points that are outside the map"
        )
    return places


def _as_check(places: Places, mapped: MappedLabels) -> Check:
    results, code = mapped.results, LabelCode(mapped.results.classes, None)
    by_place, area = mapped.class_sizes()
    pixels = by_place.sum(axis=0)
    channels = np.flatnonzero(pixels).tolist()
    by_name, points = defaultdict(list), {}
    for where, (name, index) in places.items():
        by_name[name].append((where, index))
    for input, (name, here) in enumerate(by_name.items()):
        with results.open_labels(results.record(name)) as saved:
            for where, index in here:
                if len(index) != len(saved.shape) or (np.array(index) >= saved.shape).any():
                    raise InputError(
                        f"{where} lies outside {name}, which is {format_shape(saved.shape)}; give x and y, "
                        "and in a volume z, in pixels from 0, or give map coordinates as GeoJSON"
                    )
                label = code.decode(saved.read(_pixel(index))[0]).item()
                if label == VOID:
                    raise InputError(f"{where} lies where {name} has no data; remove it")
                size = np.asarray(mapped.pixel_size(saved, _pixel(index))).item()
                points[where] = Point(input=input, index=index, stratum=channels.index(label), size=size)
    return Check(
        **mapped.facts(),
        code="elsewhere",
        design="elsewhere",
        map=None,
        seed=None,
        count=len(points),
        strata=[Stratum(mapped=each, pixels=int(pixels[each]), area=area[each]) for each in channels],
        names=list(by_name),
        points=[points[where] for where in places],
    )


def _pixel(index: tuple[int, ...]) -> tuple[slice, ...]:
    return tuple(slice(at, at + 1) for at in index)
