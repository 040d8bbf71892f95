"""The rows of a class table, in the layouts that labelling tools and people write."""

import re
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

from seg_uncertainty.core.classes import Color
from seg_uncertainty.core.errors import InputError
from seg_uncertainty.core.limits import MAX_CLASSES
from seg_uncertainty.data.tables import Line, content_lines, fold, integer, rows_under_header

_IDS = (
    "id",
    "index",
    "idx",
    "value",
    "pixelvalue",
    "classid",
    "labelid",
    "trainid",
    "classindex",
    "categoryid",
)
_NAMES = ("name", "classname", "labelname", "categoryname", "title", "names", "classnames")
# These hold ids in one table and names in another.
_EITHER = ("class", "label", "category", "classes", "labels")
_COLORS = ("color", "rgb", "hex", "hexcolor", "colorhex", "colorrgb", "rgbcolor", "colorcode", "hexcode")
_TRIPLES = (("r", "g", "b"), ("red", "green", "blue"))
_COLUMNS = frozenset((*_IDS, *_NAMES, *_EITHER, *_COLORS, *_TRIPLES[0], *_TRIPLES[1]))
_LISTS = ("classes", "categories", "labels", "id2label", "names", "classnames")

_HEX = re.compile(r"(?:#|0x)?([0-9a-f]{6})(?:[0-9a-f]{2})?", re.I)
_PUNCTUATION = " \t,;|:=\"'"
_TOKEN = re.compile(r"[^\s,;|:=\"'()\[\]]+")
_TITLE = re.compile(r"\b(classes|labels|categories|legend|names)\b|:$|^(name|class|label)$", re.I)
# By the count of numbers in a row: where its id and its colour stand. 5 is FreeSurfer's, 7 ITK-SNAP's.
_LAYOUTS = {0: (None, None), 1: (0, None), 3: (None, 0), 4: (0, 1), 5: (0, 1), 7: (0, 1)}


@dataclass(frozen=True)
class Row:
    where: str
    name: str | None
    id: int | None = None
    color: Color | None = None


def rows_of_json(document: Any) -> list[Row]:
    """A list of names or records, or a mapping between ids, names and colours; maybe under one key."""
    if isinstance(document, dict):
        keys = {fold(key): value for key, value in document.items() if isinstance(value, dict | list)}
        if "names" in keys and keys.keys() & {"ids", "colors"}:
            return _rows_of_columns(keys)
        document = next((keys[key] for key in _LISTS if key in keys), document)
    _check_length(document)
    if isinstance(document, list):
        return [_entry(f"entry {place}", None, value) for place, value in enumerate(document, 1)]
    if isinstance(document, dict):
        return [_entry(f"the entry {key[:60]!r}", key, value) for key, value in document.items()]
    raise InputError("it must hold a list of classes, or a mapping from ids to names")


def rows_of_text(text: str) -> list[Row]:
    lines = content_lines(text)
    _check_length(lines)
    headed = rows_under_header(lines, lambda cells: len(_COLUMNS.intersection(cells)) >= 2)
    if headed is not None:
        return [_record(f"line {number}", cells) for number, cells in headed]
    if len(lines) == 1 and not _split(lines[0][1])[0][:-1]:
        return [
            Row("line 1", name.strip(_PUNCTUATION)) for name in re.split("[,;\t]", lines[0][1].strip(",;\t"))
        ]
    return _bare_rows(lines) or _names(lines)


def _check_length(entries: object) -> None:
    """Refuse a far too long table before parsing it. The exact limit waits until titles and void are out."""
    if isinstance(entries, list | dict) and len(entries) > 2 * MAX_CLASSES:
        raise InputError(f"it has {len(entries):,} rows, and the limit is {MAX_CLASSES} classes")


def _rows_of_columns(columns: Mapping[str, Any]) -> list[Row]:
    """`ClassTable.to_json`, as found in a run's record."""
    lists = {key[:-1]: columns[key] for key in ("names", "ids", "colors") if key in columns}
    _check_length(lists["name"])
    if len({len(values) for values in lists.values()}) > 1:
        raise InputError("its names, ids and colors differ in number")
    records = (dict(zip(lists, values, strict=True)) for values in zip(*lists.values(), strict=True))
    return [_record(f"entry {place}", record) for place, record in enumerate(records, 1)]


def _entry(where: str, key: str | None, value: Any) -> Row:
    fields = {} if key is None else {"name" if integer(key) is None else "id": key}
    if isinstance(value, dict):
        return _record(where, fields | {fold(name): field for name, field in value.items()})
    if isinstance(value, list) or str(value).startswith("#"):
        return _record(where, fields | {"color": value})
    return _record(where, fields | {"id" if "name" in fields else "name": value})


def _record(where: str, fields: Mapping[str, Any]) -> Row:
    given = {key: value for key, value in fields.items() if key in _COLUMNS and value not in ("", None)}
    either = [given[key] for key in _EITHER if key in given]
    names = [given[key] for key in _NAMES if key in given] + [v for v in either if integer(v) is None]
    ids = {key: integer(given[key]) for key in _IDS if key in given}
    for key in (key for key, number in ids.items() if number is None):
        raise InputError(f"{where} has the {key} {str(given[key])[:60]!r}, which is not a whole number")
    if len(set(ids.values())) > 1:
        raise InputError(f"{where} has both {' and '.join(ids)}; keep the column that the masks use")
    numbers = [*ids.values(), *(number for number in map(integer, either) if number is not None)]
    colors = [given[key] for key in _COLORS if key in given]
    colors += [[given.get(key) for key in keys] for keys in _TRIPLES if given.keys() & set(keys)]
    if not (names or numbers or colors) or not all(isinstance(name, str) for name in names):
        raise InputError(f"{where} is not a class; give each a name, and an id and a color if you wish")
    name = names[0].strip() if names else None
    return Row(where, name, numbers[0] if numbers else None, _color(where, colors[0]) if colors else None)


def _color(where: str, value: Any) -> Color:
    parts = value if isinstance(value, list) else _TOKEN.findall(re.sub("(?i)^rgba?", "", str(value)))
    if len(parts) == 1 and (match := _HEX.fullmatch(str(parts[0]))):
        parts = list(bytes.fromhex(match[1]))
    numbers = [number for number in map(integer, parts) if number is not None and 0 <= number <= 255]
    if len(numbers) != len(parts) or len(parts) not in (3, 4):
        raise InputError(f"{where} has the colour {str(value)[:60]!r}; write #RRGGBB, or R G B from 0 to 255")
    return (numbers[0], numbers[1], numbers[2])


def _split(line: str) -> tuple[list[str], str]:
    """The numbers and hex colours at the two ends of a line, and the name between them."""
    tokens = list(_TOKEN.finditer(line))
    words = [
        place
        for place, token in enumerate(tokens)
        if integer(token[0]) is None and not token[0].startswith("#")
    ]
    if not words:
        return [token[0] for token in tokens], ""
    first, last = words[0], words[-1]
    gaps = [line[left.end() : right.start()] for left, right in pairwise(tokens[last:])]
    # The 2 is part of the name in "3 grade 2" and "grade 2,#808080", but not in "sky 2,4,8".
    if gaps[:1] == [" "] and integer(tokens[last + 1][0]) is not None:
        last += bool(first) if len(gaps) == 1 else gaps[1].strip(" ") != "" and len(gaps) != 3
    name = line[tokens[first].start() : tokens[last].end()].split("\t")[0].strip(_PUNCTUATION)
    name += ")" * (name.count("(") - name.count(")"))
    return [token[0] for token in tokens[:first] + tokens[last + 1 :]], name


def _bare_rows(lines: list[Line]) -> list[Row] | None:
    """Rows without a header, such as `R G B name` or `id,name`. None if the lines are just names."""
    split = [(number, line, *_split(line)) for number, line in lines]
    # A number after a space alone may belong to a name, as in "grade 2".
    spaced = [
        len(values) == 1 and line.strip(_PUNCTUATION) == f"{name} {values[0]}"
        for _, line, values, name in split
    ]
    if any(spaced) and not (all(spaced) and len({name for *_, name in split}) == len(split)):
        split = [(*row[:2], [], row[1]) if doubt else row for row, doubt in zip(split, spaced, strict=True)]
    counts = Counter(len(values) for _, _, values, _ in reversed(split))
    width = counts.most_common(1)[0][0] if counts else 0
    if not width:
        return None
    rows: list[Row] = []
    for number, line, values, name in split:
        if not rows and len(values) != width and line.lstrip(_PUNCTUATION)[:1].isalpha():
            continue
        hexes = [value for value in values if value.startswith("#")]
        numbers = [integer(value) for value in values if value not in hexes]
        if len(values) != width or len(numbers) not in _LAYOUTS:
            raise InputError(
                f"line {number} ({line.strip()[:60]!r}) is not a row like `id name` or `R G B name`, or not "
                "like the other rows; fix it, or add a header such as id,name,color"
            )
        where, (id_at, color_at) = f"line {number}", _LAYOUTS[len(numbers)]
        colors = [*hexes, *([] if color_at is None else [numbers[color_at : color_at + 3]])]
        rows.append(
            Row(
                where,
                name or None,
                None if id_at is None else numbers[id_at],
                _color(where, colors[0]) if colors else None,
            )
        )
    return rows


def _names(lines: list[Line]) -> list[Row]:
    rows = [Row(f"line {number}", line.strip(_PUNCTUATION)) for number, line in lines]
    titles = [place for place, (_, line) in enumerate(lines[:3]) if _TITLE.search(line.strip(' \t,;"'))]
    if titles and (titles[0] == 0 or fold(lines[titles[-1]][1]) in _COLUMNS):
        return rows[titles[-1] + 1 :]
    gaps = [place for place in range(1, len(lines)) if lines[place][0] > lines[place - 1][0] + 1]
    if len(gaps) == 1 and gaps[0] <= 2 and len(lines) > gaps[0] + 1 and " " in lines[0][1].strip():
        raise InputError(
            f"line {lines[0][0]} ({lines[0][1][:60]!r}) may be a title or a class; start a title with #, or "
            "remove the empty line below a class"
        )
    return rows
