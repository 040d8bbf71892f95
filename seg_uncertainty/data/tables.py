"""What class tables and label maps share: small text files, as JSON or as rows under a header."""

import csv
import json
import re
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from seg_uncertainty.core.errors import InputError
from seg_uncertainty.core.limits import MAX_NESTING, MAX_TEXT_BYTES

Line = tuple[int, str]

_SEPARATORS = "\t;,| "
_MAX_TITLE_LINES = 20
_MAX_LINE = 2000
# "#808080 sky" is a row, and so is one that starts with a spreadsheet's "#N/A" or "#REF!".
_COMMENT = re.compile(r"\s*(#(?![0-9a-f]{6}\b|N/A|[\w/]+[!?])|sep=.\s*$)", re.I)
_INTEGER = re.compile(r"[+-]?\d{1,18}(\.\d*)?([eE]\+\d\d)?")


@contextmanager
def about(source: object) -> Iterator[None]:
    """Put the file's name in front of the messages raised inside."""
    try:
        yield
    except InputError as error:
        raise InputError(f"{source}: {error}") from error


def read_text(path: Path) -> str:
    if path.suffix.lower() in (".xlsx", ".xls", ".ods", ".xml", ".yaml", ".yml"):
        raise InputError(f"we do not read {path.suffix} tables; save it as CSV or JSON")
    try:
        with path.open(encoding="utf-8-sig") as file:
            text = file.read(MAX_TEXT_BYTES + 1)
    except OSError as error:
        raise InputError(f"cannot read it: {error.strerror}") from error
    except UnicodeError as error:
        raise InputError("it is not UTF-8 text; save it as UTF-8") from error
    if len(text) > MAX_TEXT_BYTES:
        raise InputError(f"it is larger than {MAX_TEXT_BYTES >> 20} MiB, the limit for a table")
    if "\0" in text:
        raise InputError("it is not UTF-8 text; save it as UTF-8")
    return text


def is_json(path: Path, text: str) -> bool:
    return path.suffix.lower() == ".json" or text.lstrip().startswith(("{", "["))


def parse_json(text: str) -> Any:
    too_deep = InputError(f"it is nested more than {MAX_NESTING} deep, the limit for a table")
    try:
        document = json.loads(text, object_pairs_hook=_unique_keys, parse_int=str, parse_float=str)
    except json.JSONDecodeError as error:
        raise InputError(f"line {error.lineno} is not valid JSON ({error.msg})") from error
    except RecursionError as error:
        raise too_deep from error
    level = [document]
    for _ in range(MAX_NESTING):
        nested = [
            item.values() if isinstance(item, dict) else item
            for item in level
            if isinstance(item, dict | list)
        ]
        level = [value for values in nested for value in values]
    if any(isinstance(item, dict | list) for item in level):
        raise too_deep
    return document


def content_lines(text: str) -> list[Line]:
    """The numbered lines, less comments and empty rows."""
    lines = []
    for number, line in enumerate(text.replace("\xa0", " ").split("\n"), 1):
        if len(line) > _MAX_LINE and len(line.rstrip(_SEPARATORS)) > _MAX_LINE:
            raise InputError(f"line {number} is longer than {_MAX_LINE} characters; write one entry a line")
        if line.strip(_SEPARATORS + '"') and not _COMMENT.match(line):
            lines.append((number, line[:_MAX_LINE]))
    return lines


def rows_under_header(
    lines: list[Line], is_header: Callable[[list[str]], bool]
) -> list[tuple[int, dict[str, str]]] | None:
    """The numbered rows, keyed by folded column name; None without a header. Titles above it are skipped."""
    for place, (_, line) in enumerate(lines[:_MAX_TITLE_LINES]):
        for separator in _SEPARATORS:
            header = [fold(cell) for cell in _cells(line, separator)]
            if is_header(header):
                return _rows(lines[place + 1 :], header, separator)
    return None


def fold(word: str) -> str:
    """One spelling for a column or key, whatever its case and punctuation."""
    return re.sub(r"[\W_]", "", word.casefold()).replace("colour", "color")


def integer(value: object) -> int | None:
    """The whole number that `value` spells, also as a spreadsheet's `3.0` or NumPy's `3.0e+00`."""
    text = str(value).strip().replace("−", "-")
    return int(float(text)) if _INTEGER.fullmatch(text) and float(text).is_integer() else None


def _rows(lines: list[Line], header: list[str], separator: str) -> list[tuple[int, dict[str, str]]]:
    if twice := [name for name, count in Counter(header).items() if name and count > 1]:
        raise InputError(f"the column {twice[0]!r} appears twice; keep one")
    rows = []
    for number, line in lines:
        cells = _cells(line, separator)
        if any(cells[len(header) :]):
            raise InputError(
                f"line {number} has more cells than the header; put values with {separator!r} in quotes"
            )
        if [fold(cell) for cell in cells] != header:
            rows.append((number, dict(zip(header, cells + [""] * len(header), strict=False))))
    return rows


def _cells(line: str, separator: str) -> list[str]:
    line = " ".join(line.split()) if separator == " " else line
    return [cell.strip() for cell in next(csv.reader([line], delimiter=separator, skipinitialspace=True))]


def _unique_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if twice := [key for key, count in Counter(key for key, _ in pairs).items() if count > 1]:
        raise InputError(f"the key {twice[0][:60]!r} appears twice; keep one")
    return dict(pairs)
