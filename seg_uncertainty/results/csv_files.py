"""Writing and reading our CSV files."""

import csv
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from seg_uncertainty.data.tables import write_csv as write_csv

_TEXT = ("name", "file", "class", "labelled", "unit", "kind", "suggested", "mark")


def read_csv(path: Path) -> list[dict[str, Any]]:
    return list(csv_rows(path))


def csv_rows(path: Path) -> Iterator[dict[str, Any]]:
    """The rows as they were given to `write_csv`."""
    with path.open(encoding="utf-8-sig", newline="") as file:
        for row in csv.DictReader(file):
            yield {key: _value(key, cell) for key, cell in row.items()}


def _value(column: str, cell: str) -> Any:
    if not isinstance(cell, str):
        raise ValueError("a row is longer or shorter than the header")
    return cell.removeprefix("'") if column in _TEXT else json.loads(cell.lower() or "null")


def plain(value: Any, digits: int = 7) -> Any:
    """A value for a table and for strict JSON."""
    value = value.item() if isinstance(value, np.generic) else value
    if isinstance(value, float):
        return float(f"{value:.{digits}g}") if np.isfinite(value) else None
    return value
