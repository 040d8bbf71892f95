"""Class tables."""

import csv
from pathlib import Path

from seg_uncertainty.core.classes import ClassTable


def read_classes(
    spec: str, *, ignore: int | None = None, outputs: int | None = None
) -> tuple[ClassTable, int | None]:
    if spec.isdecimal():
        return ClassTable.of(int(spec)), ignore
    rows = list(csv.DictReader(Path(spec).read_text().splitlines()))
    colors = tuple((r, g, b) for r, g, b in (bytes.fromhex(row["color"][1:]) for row in rows))
    return ClassTable(
        tuple(row["name"] for row in rows), tuple(int(row["id"]) for row in rows), colors
    ), ignore
