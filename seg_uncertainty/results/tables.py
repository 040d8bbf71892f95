"""Ranking a run's inputs and regions into its tables, and into the index that the report reads."""

import json
import tempfile
from collections.abc import Iterable, Mapping
from contextlib import ExitStack
from typing import Any

from seg_uncertainty.core.atomic import atomic_path
from seg_uncertainty.core.classes import ClassTable
from seg_uncertainty.drawing.flat_view import FlatView
from seg_uncertainty.results.csv_files import Ranking, write_csv
from seg_uncertainty.results.folder import ResultFolder
from seg_uncertainty.results.regions import Region
from seg_uncertainty.results.state import Record


def write_tables(folder: ResultFolder, records: Iterable[Record], classes: ClassTable) -> int:
    """Returns the number of inputs."""
    with ExitStack() as stack:
        images, index, regions, errors = (
            Ranking(stack.enter_context(tempfile.TemporaryFile(dir=folder.private))) for _ in range(4)
        )
        columns: dict[str, Any] = {"score": None}
        volumes = masked = False
        for record in records:
            score, size = record.columns["score"], _box([0] * len(record.shape), record.shape)
            images.add(score, {**record.columns, **size, "name": record.name, "file": record.file})
            index.add(score, _index_entry(record, classes))
            for ranking, found in ((regions, record.regions), (errors, record.label_errors or [])):
                for region in found:
                    box = _box(region["start"], region["stop"])
                    ranking.add(region["score"], {"name": record.name, **_named(region, classes), **box})
            columns |= record.columns
            volumes |= len(record.shape) == 3
            masked |= record.label_errors is not None

        corner, extent = ["x", "y", "z"][: 2 + volumes], ["width", "height", "depth"][: 2 + volumes]
        write_csv(folder.root / "images.csv", ["rank", "name", *columns, *extent, "file"], images)
        shared = ["rank", "name", "score", "pixels", "class_id", "class"]
        write_csv(folder.root / "regions.csv", [*shared, *corner, *extent], regions)
        if masked:
            header = [*shared, "labelled_id", "labelled", *corner, *extent]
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
    row = {"score": region["score"], "pixels": region["pixels"]}
    for key, column in (("predicted", "class"), ("labelled", "labelled")):
        if key in region:
            row |= {f"{column}_id": classes.ids[region[key]], column: classes.names[region[key]]}
    return row


def _index_entry(record: Record, classes: ClassTable) -> Mapping[str, Any]:
    view = FlatView(**record.sheet)

    def shown(regions: list[Region]) -> list[dict[str, Any]]:
        return [
            {**_named(region, classes), "box": view.box(region["start"], region["stop"], record.shape)}
            for region in regions
        ]

    return {
        "name": record.name,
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
