"""objects.csv, counts.csv, and the objects' figures in metrics.json."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np

from seg_uncertainty.core.classes import ClassTable
from seg_uncertainty.findings.tables import box_columns, place_columns
from seg_uncertainty.results.csv_files import plain, write_csv
from seg_uncertainty.results.folder import ResultFolder
from seg_uncertainty.results.records import ImageRecord, RunRecord

Row = dict[str, Any]

_NAMES = ("name", "object", "class_id", "class", "kind", "pixels", "area", "unit")
_STORED = {"channel", "missed", "pixels", "area", "start", "stop", "point", "doubt", "false"}


def write_object_tables(folder: ResultFolder, run: RunRecord) -> None:
    """From the folder's listing, and in its order."""
    records, classes = partial(folder.read_listing, run), run.class_table
    axes, masked, coordinates = 2, False, dict[str, None]()
    for record in records():
        axes = max(axes, len(record.shape))
        masked |= record.label_errors is not None
        coordinates |= dict.fromkeys(name for name in folder.read_objects(record.name) if name not in _STORED)
    columns = [*_NAMES, *place_columns(axes), "doubt", *(["false"] if masked else []), *coordinates]
    objects = (row for record in records() for row in _objects(folder, record, classes))
    write_csv(folder.root / "objects.csv", columns, objects)

    columns = ["name", "class_id", "class", "count", "estimate"]
    columns += ["low", "high"] * bool(run.identity.get("calibration")) + ["true_count"] * masked
    counts = (
        {"name": record.name, **_class_columns(count.channel, classes), **count.model_dump()}
        for record in records()
        for count in record.counts or ()
    )
    write_csv(folder.root / "counts.csv", columns, counts)


def object_metrics(folder: ResultFolder, run: RunRecord) -> Row:
    """Of inputs with masks: for all classes together, and for each."""
    records, classes = folder.read_listing(run), run.class_table
    by_class: dict[int, Counter[str]] = defaultdict(Counter)
    for count in (count for record in records for count in record.counts or ()):
        true = count.true_count or 0
        errors = {"count_error": abs(count.count - true), "estimate_error": abs(count.estimate - true)}
        tallies = count.model_dump(include={"count", "true_count", "found", "judged", "false"})
        by_class[count.channel].update({"rows": 1, **tallies, **errors})
    rows = [
        {"id": classes.ids[channel], "name": classes.names[channel], **_figures(sums)}
        for channel, sums in sorted(by_class.items())
    ]
    return {**_figures(sum(by_class.values(), Counter())), "classes": rows}


def _figures(sums: Counter[str]) -> Row:
    precision = _share(sums["judged"] - sums["false"], sums["judged"])
    recall = _share(sums["found"], sums["true_count"])
    f1 = 2 * precision * recall / (precision + recall) if precision and recall else 0.0
    return {
        "predicted": sums["count"],
        "true": sums["true_count"],
        "false": sums["false"],
        "found": sums["found"],
        "precision": precision,
        "recall": recall,
        "f1": None if precision is None and recall is None else f1,
        "count_error": _share(sums["count_error"], sums["rows"]),
        "estimate_error": _share(sums["estimate_error"], sums["rows"]),
    }


def _share(part: float, whole: float) -> float | None:
    return part / whole if whole else None


def _objects(folder: ResultFolder, record: ImageRecord, classes: ClassTable) -> Iterator[Row]:
    stored = folder.read_objects(record.name)
    for number, values in enumerate(zip(*stored.values(), strict=True), start=1):
        row = {name: value.tolist() for name, value in zip(stored, values, strict=True)}
        yield row | {
            "name": record.name,
            "object": number,
            **_class_columns(row["channel"], classes),
            "kind": "missed" if row["missed"] else "predicted",
            "area": plain(row["area"]),
            "unit": record.sums.unit,
            **box_columns(row["start"], row["stop"]),
            "slice": row["point"][2] if len(record.shape) == 3 else None,
            "doubt": plain(row["doubt"], 6),
            "false": None if np.isnan(row["false"]) else bool(row["false"]),
        }


def _class_columns(channel: int, classes: ClassTable) -> Row:
    return {"class_id": classes.ids[channel], "class": classes.names[channel]}
