"""Ranking a run's inputs and regions into its tables and its listing, in memory that does not grow."""

import json
import tempfile
from collections import Counter
from collections.abc import Iterable, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from seg_uncertainty.core.atomic import write_text
from seg_uncertainty.core.classes import ClassTable
from seg_uncertainty.data.annotations.source import DOUBTFUL
from seg_uncertainty.findings.order import Ranking
from seg_uncertainty.results.csv_files import write_csv
from seg_uncertainty.results.folder import ResultFolder
from seg_uncertainty.results.records import ImageRecord, Region

Row = dict[str, Any]

_CORNER, _EXTENT = ("x", "y", "z"), ("width", "height", "depth")
# Not the predicted class: exported with the user's own annotations, a box would pass for a label.
_QUPATH_CLASS = {"name": DOUBTFUL, "color": [255, 160, 0]}


def write_tables(
    folder: ResultFolder,
    scored: Iterable[tuple[ImageRecord, list[Row]]],
    classes: ClassTable,
    *,
    unfamiliar_first: bool,
) -> list[Path]:
    """Write each record in the order of its score, with its rows of areas.csv. Returns the slides' files.

    Args:
        unfamiliar_first: Put the unfamiliar inputs first, since their scores may be far too low.
    """
    with ExitStack() as stack:
        images, listing, regions, errors, areas = (
            Ranking(stack.enter_context(tempfile.TemporaryFile(dir=folder.private))) for _ in range(5)
        )
        columns: Row = {"score": None}
        area_columns: Row = dict.fromkeys(("name", "class_id", "class", "pixels", "area", "unit"))
        coordinates: Row = {}
        axes, masked, advised, slides = 2, False, False, []
        for record, area_rows in scored:
            place = record.columns.score, unfamiliar_first and record.columns.unfamiliar
            figures = record.columns.row() | {"regions": len(record.regions)}
            unlisted = _unlisted(record)
            size = box_columns([0] * len(record.shape), record.shape)
            images.add({"name": record.name, **figures, **unlisted, **size, "file": record.file}, *place)
            listing.add(record.replace(columns=record.columns.updated(figures)).to_json(), *place)
            for row in area_rows:
                areas.add(row, *place)
                area_columns |= row
            for number, region in record.findings.items():
                if region.object is not None:
                    continue
                table = regions if region.labelled is None else errors
                coordinates |= region.coordinates
                table.add({"name": record.name, "region": number, **_row(region, classes)}, region.score)
            if record.full_shape:
                slides.append(_write_for_qupath(folder, record, classes))
            columns |= figures | unlisted
            axes = max(axes, len(record.shape))
            masked |= record.label_errors is not None
            advised |= record.has_second_opinion

        box = [*place_columns(axes), *coordinates]
        first = ["rank", "name", "region", "score", "pixels", "class_id", "class"]
        advice = ["kind", "suggested_id", "suggested"] if advised else []
        write_csv(folder.root / "images.csv", ["rank", "name", *columns, *_EXTENT[:axes], "file"], images)
        write_csv(folder.root / "regions.csv", [*first, *advice, *box], regions)
        write_csv(folder.root / "areas.csv", [*area_columns], areas)
        if masked:
            write_csv(folder.root / "label_errors.csv", [*first, "labelled_id", "labelled", *box], errors)
        folder.write_listing({key: row[key] for key in row if key != "rank"} for row in listing)
        return slides


def _unlisted(record: ImageRecord) -> Row:
    """Columns of images.csv: how many were found and cut from each table."""
    cut = Counter(record.unlisted)
    columns = {"regions_unlisted": cut["doubtful"] + cut["unknown"]}
    if record.label_errors is not None:
        columns["label_errors_unlisted"] = cut["label-error"]
    return columns


def place_columns(axes: int) -> list[str]:
    return [*_CORNER[:axes], *_EXTENT[:axes], *(["slice"] if axes == 3 else [])]


def box_columns(start: Sequence[int], stop: Sequence[int]) -> dict[str, int]:
    """In a picture x is the column and y the row. In a volume x, y and z are the voxel's indices."""
    order = (1, 0) if len(start) == 2 else (0, 1, 2)
    box: dict[str, int] = {}
    for axis, corner, extent in zip(order, _CORNER, _EXTENT, strict=False):
        box |= {corner: start[axis], extent: stop[axis] - start[axis]}
    return box


def _row(region: Region, classes: ClassTable) -> Row:
    row: Row = {"score": region.score, "pixels": region.pixels, "kind": region.kind}
    channels = {"class": region.predicted, "labelled": region.labelled, "suggested": region.suggested}
    for column, channel in channels.items():
        if channel is not None:
            row |= {f"{column}_id": classes.ids[channel], column: classes.names[channel]}
    return row | box_columns(region.start, region.stop) | {"slice": region.slice, **region.coordinates}


def _write_for_qupath(folder: ResultFolder, record: ImageRecord, classes: ClassTable) -> Path:
    """A slide's regions as GeoJSON: boxes, in pixels of the slide's full resolution."""
    features = [_feature(number, region, record, classes) for number, region in record.findings.items()]
    path = folder.shapes(record.name)
    write_text(path, json.dumps({"type": "FeatureCollection", "features": features}))
    return path


def _feature(number: int, region: Region, record: ImageRecord, classes: ClassTable) -> Row:
    def at_full_resolution(corner: Sequence[int]) -> list[int]:
        axes = zip(corner, record.full_shape or (), record.shape, strict=True)
        return [round(at * full / size) for at, full, size in axes]

    top, left = at_full_resolution(region.start)
    bottom, right = at_full_resolution(region.stop)
    text = classes.names[region.predicted]
    if region.labelled is not None:
        text += f", but {classes.names[region.labelled]} in the mask"
    elif region.kind == "unknown":
        text = "unknown object"
    elif region.object is not None:
        text += ", perhaps missed" if region.kind == "missed" else ", perhaps false"
    ring = [[left, top], [right, top], [right, bottom], [left, bottom], [left, top]]
    return {
        "type": "Feature",
        "geometry": {"type": "Polygon", "coordinates": [ring]},
        "properties": {
            "objectType": "annotation",
            "name": f"{number}: {text}",
            "classification": _QUPATH_CLASS,
            "measurements": {"score": region.score},
        },
    }
