"""Tables that people type, or open in a spreadsheet: small text files, as JSON or as rows under a header."""

import csv
import io
import json
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import product, zip_longest
from pathlib import Path
from typing import Any, TypeVar

from seg_uncertainty.core.atomic import atomic_path
from seg_uncertainty.core.errors import InputError
from seg_uncertainty.core.limits import MAX_NESTING, MAX_TEXT_BYTES

T = TypeVar("T")
Lines = list[tuple[int, str]]  # each with its number

_SEPARATORS = "\t;,| "
_MAX_TITLE_LINES = 20
_MAX_LINE = 2000
# "#808080 sky" is a row, and so is one that starts with a spreadsheet's "#N/A" or "#REF!".
_COMMENT = re.compile(r"\s*(#(?![0-9a-f]{6}\b|N/A|[\w/]+[!?])|sep=.\s*$|```)", re.I)
# A row ends with its line, unless that ends inside a quoted cell.
_ROW = re.compile(r'(?:(?<![^\n\t;,| ])"(?:[^"]|"")*+"(?![^\n\t;,| ])|[^\n])*+\n')
_INTEGER = re.compile(r"[+-]?\d{1,18}(\.\d*)?([eE]\+\d\d)?")
# A spreadsheet runs a cell that starts with one of these, and hides a leading apostrophe.
_ACTIVE = tuple("=+-@'＝＋－＠")


def read_table(
    path: Path, of_json: Callable[[Any], T], of_lines: Callable[[Lines], T], *, comments: bool = True
) -> T:
    """Give `of_json` the document, its numbers as text; or `of_lines` all but comments and empty rows."""
    if path.suffix.lower() in (".xlsx", ".xls", ".ods", ".xml", ".yaml", ".yml"):
        raise InputError(f"we do not read {path.suffix} tables; save it as CSV or JSON")
    text = read_text(path)
    is_json = path.suffix.lower() == ".json" or text.lstrip().startswith(("{", "["))
    if is_json:
        return of_json(_json(text))
    return of_lines(list(_lines(text, comments)))


def read_text(path: Path) -> str:
    try:
        with path.open(encoding="utf-8-sig", errors="surrogateescape") as file:
            text = file.read(MAX_TEXT_BYTES + 1)
    except OSError as error:
        raise InputError(f"cannot read it: {error.strerror}") from error
    if re.search("[\0\udc80-\udcff]", text):
        raise InputError("it is not UTF-8 text; save it as UTF-8")
    if len(text) > MAX_TEXT_BYTES:
        raise InputError(f"it is larger than {MAX_TEXT_BYTES >> 20} MiB, the limit for a table")
    return text


def rows_under_header(
    lines: Lines, is_header: Callable[[set[str]], bool], separators: str = _SEPARATORS
) -> dict[str, dict[str, str]] | None:
    """Each row by its place, with its cells by folded column name. None without a header."""
    for (top, title), separator in product(lines[:_MAX_TITLE_LINES], separators):
        header = [fold(cell) for cell in _cells(title, separator)]
        if is_header(set(header)):
            return _rows([line for line in lines if line[0] > top], header, separator)
    return None


def _rows(lines: Lines, header: list[str], separator: str) -> dict[str, dict[str, str]]:
    rows = {}
    for number, line in lines:
        cells = _cells(line, separator)
        if any(cells[len(header) :]):
            raise InputError(f"line {number} has more cells than the header; quote values with {separator!r}")
        if list(map(fold, cells)) != header:  # tables that were pasted together repeat it
            named = [(column, cell) for column, cell in zip_longest(header, cells, fillvalue="") if column]
            rows[f"line {number}"] = _unique(named)
    return rows


def write_csv(path: Path, columns: Sequence[str], rows: Iterable[Mapping[str, Any]]) -> None:
    """Text is always quoted, so that it stays one cell where the separator is taken to be a semicolon."""
    with (
        atomic_path(path) as partial,
        partial.open("w", encoding="utf-8", errors="backslashreplace", newline="") as file,
    ):
        csv.writer(file).writerow(columns)
        writer = csv.writer(file, quoting=csv.QUOTE_NONNUMERIC)
        writer.writerows([_inert(row.get(column)) for column in columns] for row in rows)


def _inert(value: Any) -> Any:
    if isinstance(value, str) and (value.lstrip().startswith(_ACTIVE) or value.startswith(("\t", "\r"))):
        return "'" + value
    return value


def fold(word: str) -> str:
    """One spelling for a column or key, whatever its case and punctuation."""
    return re.sub(r"[\W_]", "", word.casefold()).replace("colour", "color")


def integer(value: object) -> int | None:
    """The whole number that `value` spells, also as a spreadsheet's `3.0` or NumPy's `3.0e+00`."""
    text = str(value).strip().replace("−", "-")
    return int(float(text)) if _INTEGER.fullmatch(text) and float(text).is_integer() else None


def _json(text: str) -> Any:
    try:
        with suppress(RecursionError):
            document = json.loads(text, object_pairs_hook=_unique, parse_int=str, parse_float=str)
            if _depth(document) <= MAX_NESTING:
                return document
    except json.JSONDecodeError as error:
        raise InputError(f"line {error.lineno} is not valid JSON ({error.msg})") from error
    raise InputError(f"it is nested more than {MAX_NESTING} deep, the limit for a table")


def _depth(value: Any) -> int:
    parts = list(value.values()) if isinstance(value, dict) else value
    return 1 + max(map(_depth, parts), default=0) if isinstance(parts, list) else 0


def _lines(text: str, comments: bool) -> Iterator[tuple[int, str]]:
    following = 1
    for match in _ROW.finditer(text.replace("\xa0", " ") + "\n"):
        number, line = following, match[0][:-1]
        following += match[0].count("\n")
        if len(line.rstrip(_SEPARATORS)) > _MAX_LINE:
            raise InputError(f"line {number} is longer than {_MAX_LINE} characters; write one entry a line")
        if line.strip(_SEPARATORS + '"') and not (comments and _COMMENT.match(line)):
            yield number, line[:_MAX_LINE]


def _cells(line: str, separator: str) -> list[str]:
    line = " ".join(line.split()) if separator == " " else line
    rows = csv.reader(io.StringIO(line), delimiter=separator, skipinitialspace=True)
    return [cell.strip() for cell in next(rows, [])]


def _unique(pairs: list[tuple[str, T]]) -> dict[str, T]:
    if twice := [key for key, count in Counter(key for key, _ in pairs).items() if count > 1]:
        raise InputError(f"the key or column {twice[0][:60]!r} appears twice; keep one")
    return dict(pairs)
