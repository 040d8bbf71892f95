"""The rows of a class table, in the layouts that labelling tools and people write.

Each layout becomes fields by column name, and `_row` reads them all.
"""

import re
from statistics import mode
from typing import Any, NamedTuple

from seg_uncertainty.core.classes import Color
from seg_uncertainty.core.errors import InputError
from seg_uncertainty.core.limits import MAX_CLASSES
from seg_uncertainty.data.tables import Lines, fold, integer, rows_under_header

_INDEXES = ("index", "idx", "value", "pixelvalue", "classindex")
_IDS = ("id", "classid", "labelid", "trainid", "categoryid", *_INDEXES)
_NAMES = ("name", "classname", "labelname", "categoryname", "title", "names", "classnames")
_EITHER = ("class", "label", "category", "classes", "labels")  # ids in one table, names in another
_COLORS = ("color", "rgb", "hex", "hexcolor", "colorhex", "colorrgb", "rgbcolor", "colorcode", "hexcode")
_TRIPLES = (("r", "g", "b"), ("red", "green", "blue"))
_COLUMNS = frozenset((*_IDS, *_NAMES, *_EITHER, *_COLORS, *_TRIPLES[0], *_TRIPLES[1]))
# Other ways to head a column of ids, such as `Nummer` or `grey value`.
_LIKE_ID = re.compile(r"id$|code|^n[or]$|num|value|index|gr[ae]y")
_LISTS = ("classes", "categories", "labels", "id2label", "names", "classnames")
# Without a header, the count of numbers in a row says what they are. 5 is FreeSurfer's, 7 ITK-SNAP's.
_LAYOUTS = {0: (), 1: ("id",), 3: ("r", "g", "b")} | dict.fromkeys((4, 5, 7), ("id", "r", "g", "b"))

_HEX = re.compile(r"(?:#|0x)?([0-9a-f]{6})(?:[0-9a-f]{2})?", re.I)
_PUNCTUATION = " \t,;|:=\"'"
_TOKEN = re.compile(r"[^\s,;|:=\"'()\[\]]+")
_TITLE = re.compile(r"\b(classes|labels|categories|legend|names)\b|:$|^(name|class|label)$", re.I)


class ClassRow(NamedTuple):
    """One class as its table gives it. `where` is its place, for messages."""

    where: str
    name: str | None
    id: int | None = None
    color: Color | None = None
    region: tuple[int, ...] = ()


def rows_of_json(document: Any) -> list[ClassRow]:
    """A list of names or records, or a mapping between ids, names and colours; maybe under one key."""
    if isinstance(document, dict):
        keys = {fold(key): value for key, value in document.items() if isinstance(value, dict | list)}
        document = next((keys[key] for key in _LISTS if key in keys), document)
        if "names" in keys and keys.keys() & {"ids", "colors"}:  # `ClassTable.to_json`, as in a run's record
            lists = {key[:-1]: keys[key] for key in ("names", "ids", "colors") if key in keys}
            if len(set(map(len, lists.values()))) > 1:
                raise InputError("its names, ids and colors differ in number")
            document = [dict(zip(lists, row, strict=True)) for row in zip(*lists.values(), strict=True)]
        elif isinstance(document, dict) and document is keys.get("labels") and _has_regions(document):
            return _regions(document)
    if not isinstance(document, dict | list):
        raise InputError("it must hold a list of classes, or a mapping from ids to names")
    _check_length(document)
    if isinstance(document, list):
        return [_entry(f"entry {place}", None, value) for place, value in enumerate(document, 1)]
    return [_entry(f"the entry {key[:60]!r}", key, value) for key, value in document.items()]


def rows_of_lines(lines: Lines) -> list[ClassRow]:
    """Rows under a header, one line of names, rows such as `R G B name`, or one name a line."""
    _check_length(lines)
    table = rows_under_header(lines, lambda columns: len(_COLUMNS & columns) >= 2)
    if table is None:
        table = _under_name_column(lines)
    if table is not None:
        return [_row(where, fields) for where, fields in table.items()]
    if len(lines) == 1 and len(_split(lines[0][1])[0]) < 2:
        names = re.split("[,;\t]", lines[0][1].strip(",;\t"))
        return [ClassRow("line 1", name.strip(_PUNCTUATION)) for name in names]
    rows = _bare_rows(lines) or _names(lines)
    if len(rows) > 1 and all(re.search("[,;\t|]", row.name or "") for row in rows):
        raise InputError(
            f"every row has several columns of text, as in {rows[0].name!r:.60}; add a header that calls one "
            "of them name, such as name,description"
        )
    return rows


def _under_name_column(lines: Lines) -> dict[str, dict[str, str]] | None:
    """The rows under a header of which only the column of names is known, such as `name,description`."""

    def is_header(columns: set[str]) -> bool:
        return len(columns - {""}) > 1 and not columns.isdisjoint((*_NAMES, *_EITHER))

    table = rows_under_header(lines, is_header, separators="\t;,|")
    if not table:
        return None
    rows = list(table.values())
    others = [column for column in rows[0] if column not in _COLUMNS]
    if all(integer(cell) is not None for row in rows for column, cell in row.items() if column in _COLUMNS):
        return None  # `class` holds the ids, so the names are in another column
    for column in others:
        if all(row[column].startswith("#") for row in rows):
            meaning = "color"
        elif any(integer(row[column]) is None for row in rows):
            continue
        elif _LIKE_ID.search(column):
            meaning = "id"
        else:
            raise InputError(
                f"the column {column[:60]!r} holds whole numbers; head it id if they are the values in the "
                "masks, or else add a column id"
            )
        for row in rows:
            row.setdefault(meaning, row[column])
    return table


def _check_length(entries: list[Any] | dict[str, Any]) -> None:
    """Refuse a far too long table before parsing it. The exact limit waits until titles and void are out."""
    if len(entries) > 2 * MAX_CLASSES:
        raise InputError(f"it has {len(entries):,} rows, and the limit is {MAX_CLASSES} classes")


def _has_regions(labels: dict[str, Any]) -> bool:
    """Whether these are nnU-Net's labels, and some class joins several of the masks' values."""
    joined = any(isinstance(ids, list) and integer(name) is None for name, ids in labels.items())
    return joined and "0" in labels.values()


def _regions(labels: dict[str, Any]) -> list[ClassRow]:
    _check_length(labels)
    rows = []
    for name, ids in labels.items():
        where = f"the entry {name[:60]!r}"
        values = ids if isinstance(ids, list) else [ids]
        region = tuple(
            value for value in map(integer, values) if value is not None and 0 <= value < 2**16 - 1
        )
        if not region or len(region) < len(values):
            raise InputError(
                f"{where} must be a mask value from 0 to 65534, or a list of them such as [1, 2]"
            )
        rows.append(ClassRow(where, name, region=region))
    return rows


def _entry(where: str, key: str | None, value: Any) -> ClassRow:
    fields = {} if key is None else {"name" if integer(key) is None else "id": key}
    if isinstance(value, dict):
        return _row(where, fields | {fold(name): field for name, field in value.items()})
    if isinstance(value, list) or str(value).startswith("#"):
        return _row(where, fields | {"color": value})
    return _row(where, fields | {"id" if "name" in fields else "name": value})


def _row(where: str, fields: dict[str, Any]) -> ClassRow:
    given = {key: value for key, value in fields.items() if value not in ("", None)}
    either = [given[key] for key in _EITHER if key in given]
    names = [given[key] for key in _NAMES if key in given] + [v for v in either if integer(v) is None]
    ids = {key: integer(given[key]) for key in _IDS if key in given}
    for key, number in ids.items():
        if number is None:
            raise InputError(f"{where} has the {key} {str(given[key])[:60]!r}, which is not a whole number")
    if len(set(ids.values())) > 1:
        raise InputError(f"{where} has both {' and '.join(ids)}; keep the column that the masks use")
    numbers = [*ids.values(), *(number for number in map(integer, either) if number is not None)]
    colors = [given[key] for key in _COLORS if key in given]
    colors += [[given.get(key) for key in keys] for keys in _TRIPLES if given.keys() & set(keys)]
    if not (names or numbers or colors) or not all(isinstance(name, str) for name in names):
        raise InputError(f"{where} is not a class; give each a name, and an id and a color if you wish")
    name = names[0].strip() if names else None
    color = _color(where, colors[0]) if colors else None
    return ClassRow(where, name, numbers[0] if numbers else None, color)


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
    words = [token for token in _TOKEN.finditer(line) if integer(token[0]) is None and token[0][0] != "#"]
    if not words:
        return _TOKEN.findall(line), ""
    start, end = words[0].start(), words[-1].end()
    before = _TOKEN.findall(line[:start])
    after = _TOKEN.findall(line[end:])
    gaps = _TOKEN.split(line[end:])
    # The 2 is part of the name in "3 grade 2" and "grade 2,#808080", but not in "sky 2,4,8".
    apart = before if len(after) < 2 else gaps[1].strip(" ") and len(after) != 3
    if apart and after and gaps[0] == " " and after[0][0] != "#":
        end += 1 + len(after.pop(0))
    name = line[start:end].split("\t")[0].strip(_PUNCTUATION)
    unclosed = name.count("(") - name.count(")")
    return before + after, name + ")" * unclosed


def _bare_rows(lines: Lines) -> list[ClassRow]:
    """Rows without a header, such as `R G B name` or `id,name`. Empty if the lines are just names."""
    split = {line: _split(line) for _, line in lines}
    # In "grade 2" the number is an id only if every line is like that, and no name then repeats.
    single = {line: f"{name} {values[0]}" for line, (values, name) in split.items() if len(values) == 1}
    spaced = [line for line in single if line.strip(_PUNCTUATION) == single[line]]
    if len({split[line][1] for line in spaced}) < len(lines):
        split |= {line: ([], line) for line in spaced}
    width = mode([len(split[line][0]) for _, line in reversed(lines)] or [0])
    if not width:
        return []
    rows: list[ClassRow] = []
    for number, line in lines:
        values, name = split[line]
        if not rows and len(values) != width and line.lstrip(_PUNCTUATION)[:1].isalpha():
            continue  # a title
        numbers = [value for value in values if value[0] != "#"]
        if len(values) != width or len(numbers) not in _LAYOUTS:
            raise InputError(
                f"line {number} ({line.strip()[:60]!r}) is not a row like `id name` or `R G B name`, or not "
                "like the other rows; fix it, or add a header such as id,name,color"
            )
        fields = {"name": name, "color": next((value for value in values if value[0] == "#"), None)}
        fields.update(zip(_LAYOUTS[len(numbers)], numbers, strict=False))
        rows.append(_row(f"line {number}", fields))
    return rows


def _names(lines: Lines) -> list[ClassRow]:
    rows = [ClassRow(f"line {number}", line.strip(_PUNCTUATION)) for number, line in lines]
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
