"""From what `--classes` says to a class table and its void label."""

import os
import re
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import TypeVar

from seg_uncertainty.core.classes import ClassTable
from seg_uncertainty.core.errors import InputError, ModelError, about
from seg_uncertainty.data.class_rows import ClassRow, rows_of_json, rows_of_lines
from seg_uncertainty.data.known_classes import KNOWN_CLASSES
from seg_uncertainty.data.tables import fold, integer, read_table

T = TypeVar("T")

VOID_NAMES = ("void", "ignore", "ignored", "nodata")
# These are often trained as a class, so they are void only with the id 255.
_VOID_NAMES_AT_255 = ("unlabeled", "unlabelled", "unknown", "undefined", "border", "boundary")
# Names are printed, so terminal codes and line breaks are taken out.
_CONTROL = re.compile(r"\x1b\[[\d;]*m|[\x00-\x1f\x7f]")


def read_classes(
    spec: str | ClassTable, *, ignore: int | None = None, outputs: int | None = None
) -> tuple[ClassTable, int | None]:
    """Read a count, a data set's name, names between commas, or a file.

    Returns the classes by rising id, and the void id. That is `ignore`, or else the id of a row named void
    or ignore. Such a row is no class, unless a network with `outputs` channels already has one for it.
    """
    if isinstance(spec, ClassTable):
        return spec, ignore
    count = integer(spec)
    if count is not None:
        with about("--classes"):
            return _of_count(count, None if outputs == count else ignore), ignore
    path = Path(os.path.expanduser(spec))
    if spec.lower() in KNOWN_CLASSES and not os.path.isfile(path):
        return _of_rows(KNOWN_CLASSES[spec.lower()], ignore, outputs)
    if "," in spec and not os.path.exists(path) and path.suffix.lower() not in (".csv", ".json", ".txt"):
        with about("--classes"):
            names = spec.strip(",").split(",")
            rows = [ClassRow(f"name {place}", name.strip()) for place, name in enumerate(names, 1)]
            return _of_rows(rows, ignore, outputs)
    with about(f"the class table {spec}"):
        return _of_rows(read_table(path, rows_of_json, rows_of_lines), ignore, outputs)


def load_with_classes(
    load: Callable[[ClassTable | None, int | None], T], spec: str | ClassTable | None, ignore: int | None
) -> T:
    """Call `load` with any classes and the void id. Some networks have an output for the void row too."""
    if spec is None:
        return load(None, ignore)
    classes, void = read_classes(spec, ignore=ignore)
    try:
        return load(classes, void)
    except ModelError:
        with suppress(InputError, ModelError):
            wider, void = read_classes(spec, ignore=ignore, outputs=len(classes) + 1)
            if len(wider) > len(classes):
                return load(wider, void)
        raise


def means_void(word: str, void: int | None) -> bool:
    """Whether a cell that names no class stands for void: by a usual name or id, or by the id `void`."""
    number = integer(word)
    return fold(word) in VOID_NAMES or (number is not None and number in (void, 255, -1))


def printable(name: str) -> str:
    return _CONTROL.sub(" ", name).strip()


def _of_count(count: int, ignore: int | None) -> ClassTable:
    """A void label that is the last id was counted in. Any other is stepped over."""
    table = ClassTable.of(count)
    if ignore not in table.ids:
        return table
    ids = range(count if ignore == count - 1 and count > 2 else count + 1)
    return ClassTable.of({number: f"class_{number}" for number in ids if number != ignore})


def _of_rows(rows: list[ClassRow], ignore: int | None, outputs: int | None) -> tuple[ClassTable, int | None]:
    if rows and rows[0].region:
        return _of_regions(rows, ignore)
    if not _all_have(rows, "id"):
        # They count from 0, after labelme's `__ignore__`, which is -1.
        start = -1 if rows and rows[0].name == "__ignore__" else 0
        rows = [row._replace(id=number) for number, row in enumerate(rows, start)]
    void = [row for row in rows if _is_void(row, ignore)]
    if len(rows) - len(void) < 2 and ignore is None:
        # "void" beside a single class is its background.
        void = []
    if ignore is None and void:
        ignore = min(void, key=lambda row: row.id in (-1, 255)).id
    kept = rows if outputs == len(rows) else [row for row in rows if row not in void]
    kept = sorted(kept, key=lambda row: row.id or 0)
    table = ClassTable(
        tuple(printable(row.name or "") or f"class_{row.id}" for row in kept),
        tuple(row.id or 0 for row in kept),
        tuple(row.color for row in kept if row.color) if _all_have(kept, "color") else None,
        tuple(row.color for row in void if row.color),
    )
    return table, ignore


def _of_regions(rows: list[ClassRow], ignore: int | None) -> tuple[ClassTable, int | None]:
    """As in nnU-Net, each but the background and the void label has an output, in the file's order."""
    void = [row for row in rows if fold(row.name or "") in VOID_NAMES]
    kept = [row for row in rows if row.region != (0,) and row not in void]
    names = tuple(printable(row.name or "") for row in kept)
    regions = tuple(row.region for row in kept)
    table = ClassTable(names, tuple(range(len(kept))), overlap=True, regions=regions)
    if void and ignore is None:
        ignore = void[0].region[0]
    return table, ignore


def _is_void(row: ClassRow, ignore: int | None) -> bool:
    name = fold(row.name or "")
    if row.id in (ignore, -1) or (row.id == 255 and name in VOID_NAMES + _VOID_NAMES_AT_255):
        return True
    return ignore is None and name in VOID_NAMES


def _all_have(rows: list[ClassRow], field: str) -> bool:
    missing = [row.where for row in rows if getattr(row, field) is None]
    if 0 < len(missing) < len(rows):
        word = field.replace("color", "colour")
        raise InputError(f"{missing[0]} has no {word}; give every class one, or none")
    return not missing
