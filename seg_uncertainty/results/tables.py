"""Ranking a run's inputs and regions into its tables, and into the index that the report reads."""

import json
import tempfile
from collections.abc import Iterable, Mapping
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

from seg_uncertainty.core.atomic import atomic_path
from seg_uncertainty.core.classes import ClassTable
from seg_uncertainty.core.maps import BY_DICE
from seg_uncertainty.drawing.flat_view import FlatView
from seg_uncertainty.results.csv_files import Ranking, plain, write_csv
from seg_uncertainty.results.folder import ResultFolder
from seg_uncertainty.results.quality import Quality
from seg_uncertainty.results.qupath import write_regions
from seg_uncertainty.results.regions import Region
from seg_uncertainty.results.state import Record


def write_tables(
    folder: ResultFolder,
    records: Iterable[Record],
    classes: ClassTable,
    quality: Quality,
    *,
    by_dice: bool = False,
) -> int:
    """Returns the number of inputs."""
    with ExitStack() as stack:
        images, index, regions, errors, areas = (
            Ranking(stack.enter_context(tempfile.TemporaryFile(dir=folder.private))) for _ in range(5)
        )
        columns: dict[str, Any] = {"score": None}
        later: dict[str, Any] = {}
        area_columns: dict[str, Any] = dict.fromkeys(("name", "class_id", "class", "pixels", "area", "unit"))
        volumes = masked = False
        for record in records:
            (figures, rows), size = quality.add(record), _box([0] * len(record.shape), record.shape)
            columns |= record.columns
            later |= figures
            if by_dice:
                figures["score"] = None if figures[BY_DICE] is None else plain(1 - figures[BY_DICE])
            record = replace(record, columns=record.columns | figures)
            # Its score may be far too low, so an unfamiliar image goes ahead of all others.
            place = record.columns["score"], bool(quality.estimator and record.columns["unfamiliar"])
            images.add({**record.columns, **size, "name": record.name, "file": record.file}, *place)
            index.add(_index_entry(record, classes), *place)
            for row in rows:
                areas.add(row, *place)
            # One count for both tables, so that a name and a number say which place a mark is for.
            for number, region in enumerate([*record.regions, *(record.label_errors or [])], start=1):
                row = {"name": record.name, "region": number, **_box(region["start"], region["stop"])}
                ranking = regions if number <= len(record.regions) else errors
                ranking.add(row | _named(region, classes), region["score"])
            if record.full_shape:
                write_regions(folder, record, classes)
            area_columns |= rows[0]
            volumes |= len(record.shape) == 3
            masked |= record.label_errors is not None

        # A new column goes last, where programs that count columns do not notice it.
        corner, extent = ["x", "y", "z"][: 2 + volumes], ["width", "height", "depth"][: 2 + volumes]
        write_csv(folder.root / "images.csv", ["rank", "name", *columns, *extent, "file", *later], images)
        shared = ["rank", "name", "score", "pixels", "class_id", "class"]
        advice = ["kind", "suggested_id", "suggested"] * ("mean_novelty" in columns)
        write_csv(folder.root / "regions.csv", [*shared, *corner, *extent, *advice, "region"], regions)
        write_csv(folder.root / "areas.csv", [*area_columns], areas)
        if masked:
            header = [*shared, "labelled_id", "labelled", *corner, *extent, "region"]
            write_csv(folder.root / "label_errors.csv", header, errors)
        with atomic_path(folder.index) as partial, partial.open("w", encoding="utf-8") as file:
            file.writelines(json.dumps(entry) + "\n" for entry in index)
        return len(images)


def _box(start: list[int], stop: list[int]) -> dict[str, int]:
    """In a picture x is the column and y the row. In a volume x, y and z are the voxel's indices."""
    order = (1, 0) if len(start) == 2 else (0, 1, 2)
    box: dict[str, int] = {}
    for axis, corner, extent in zip(order, "xyz", ("width", "height", "depth"), strict=False):
        box |= {corner: start[axis], extent: stop[axis] - start[axis]}
    return box


def _named(region: Region, classes: ClassTable) -> dict[str, Any]:
    row: dict[str, Any] = {key: region[key] for key in ("score", "pixels", "kind") if key in region}
    for key, column in (("predicted", "class"), ("labelled", "labelled"), ("suggested", "suggested")):
        if key in region:
            row |= {f"{column}_id": classes.ids[region[key]], column: classes.names[region[key]]}
    return row


def _index_entry(record: Record, classes: ClassTable) -> Mapping[str, Any]:
    view = FlatView(**record.sheet)

    def shown(regions: list[Region]) -> list[dict[str, Any]]:
        return [
            {**_named(region, classes), "box": view.box(region["start"], region["stop"], record.shape)}
            | ({key: region[key] for key in ("start", "stop")} if view.slices else {})
            for region in regions
        ]

    return {
        "name": record.name,
        "file": record.file,
        "kind": record.kind,
        "shape": record.shape,
        "preview": view.preview_size,
        "slices": view.slices,
        "sheet": record.sheet,
        "masked": record.label_errors is not None,
        "columns": record.columns,
        "regions": shown(record.regions),
        "label_errors": shown(record.label_errors or []),
    }
