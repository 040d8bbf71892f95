"""Writing and reading our CSV files."""

import csv
import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from seg_uncertainty.core.atomic import atomic_path

# A spreadsheet runs a cell that starts with one of these, and hides a leading apostrophe.
_ACTIVE = tuple("=+-@'＝＋－＠")
_TEXT = ("name", "file", "class", "labelled", "unit", "kind", "suggested", "mark")


def write_csv(path: Path, columns: Sequence[str], rows: Iterable[Mapping[str, Any]]) -> None:
    """Text is always quoted, so that it stays one cell where the separator is taken to be a semicolon."""
    with (
        atomic_path(path) as partial,
        partial.open("w", encoding="utf-8", errors="backslashreplace", newline="") as file,
    ):
        csv.writer(file).writerow(columns)
        writer = csv.writer(file, quoting=csv.QUOTE_NONNUMERIC)
        writer.writerows([_inert(row.get(column)) for column in columns] for row in rows)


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


def _inert(value: Any) -> Any:
    if isinstance(value, str) and (value.lstrip().startswith(_ACTIVE) or value.startswith(("\t", "\r"))):
        return "'" + value
    return value


def plain(value: Any, digits: int = 7) -> Any:
    """A value for a table and for strict JSON."""
    value = value.item() if isinstance(value, np.generic) else value
    if isinstance(value, float):
        return float(f"{value:.{digits}g}") if np.isfinite(value) else None
    return value
