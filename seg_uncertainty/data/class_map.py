"""From what `--class-map` says to a class map."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from seg_uncertainty.core.class_map import ClassMap, offered_map, place_of
from seg_uncertainty.core.classes import ClassCountError, ClassTable
from seg_uncertainty.core.errors import InputError, ModelError, about
from seg_uncertainty.core.options.data import ClassMapOptions
from seg_uncertainty.data.classes import means_void, read_classes
from seg_uncertainty.data.tables import Lines, integer, read_table, rows_under_header

T = TypeVar("T")


class _Row(NamedTuple):
    where: str
    output: str
    target: str


def chosen_class_map(options: ClassMapOptions, calibrated: ClassMap | None = None) -> ClassMap | None:
    """That of the flag, or else that of a calibration. Any --classes take the place of the calibration's."""
    classes, void = (calibrated.classes, calibrated.ignore) if calibrated else (None, None)
    if options.class_map is None and calibrated is None:
        return None
    if options.classes is not None:
        classes, void = read_classes(options.classes, ignore=options.ignore)
    elif options.ignore is not None:
        void = options.ignore
    if options.class_map is not None:
        return _read(options.class_map, classes, void)
    assert calibrated and classes
    return replace(calibrated, classes=classes, ignore=void)


def load_outputs(load: Callable[[str | None], T], class_map: ClassMap) -> T:
    """Call `load` with no classes, so that a network keeps its own. A factory may need to be told a count."""
    try:
        return load(None)
    except ModelError:
        if all(output.isdecimal() for output, _ in class_map.rows):
            with suppress(InputError, ModelError):
                return load(str(len(class_map.rows)))
        raise


@contextmanager
def offering_class_map() -> Iterator[None]:
    """Where a network's outputs are not as many as the classes, the error gains a class map to start from."""
    try:
        yield
    except ClassCountError as error:
        if error.classes.overlap:
            raise
        offer = offered_map(error.outputs, error.classes)
        raise ClassCountError(f"{error}; {offer}", error.outputs, error.classes) from None


def _read(spec: str, classes: ClassTable | None, void: int | None) -> ClassMap:
    path = Path(os.path.expanduser(spec))
    is_pairs = "=" in spec and not os.path.exists(path)
    with about("--class-map" if is_pairs else f"the class map {spec}"):
        rows = _rows_of_pairs(spec) if is_pairs else read_table(path, _rows_of_json, _rows_of_lines)
        classes = classes or _numbered_classes(rows, void)
        if classes.overlap:
            raise InputError("its classes must not overlap, and those of --classes do")
        targets: dict[str, int | None] = {}
        for row in rows:
            if not row.output:
                raise InputError(f"{row.where} has no output")
            number = integer(row.output)
            id = _class_id(row, classes, void)
            if targets.setdefault(row.output if number is None else str(number), id) != id:
                raise InputError(f"{row.where} maps {row.output[:60]} a second time; keep one")
    return ClassMap(tuple(sorted(targets.items())), classes, void)


def _rows_of_pairs(spec: str) -> list[_Row]:
    rows = []
    for pair in spec.strip(", ").split(","):
        output, equals, target = pair.partition("=")
        if not equals:
            raise InputError(f"{pair[:60]!r} is not an output and its class, such as truck=car")
        rows.append(_Row(repr(pair[:60]), output.strip(), target.strip()))
    return rows


def _rows_of_json(document: Any) -> list[_Row]:
    if not isinstance(document, dict):
        raise InputError('it must map outputs to classes, such as {"truck": "car", "train": null}')
    return [
        _Row(f"the entry {output[:60]!r}", output.strip(), "" if target is None else str(target).strip())
        for output, target in document.items()
    ]


def _rows_of_lines(lines: Lines) -> list[_Row]:
    rows = rows_under_header(lines, lambda columns: {"output", "class"} <= columns)
    if not rows:
        raise InputError("it needs the header output,class and then a row for each output, such as truck,car")
    return [_Row(where, cells["output"], cells["class"]) for where, cells in rows.items()]


def _numbered_classes(rows: list[_Row], void: int | None) -> ClassTable:
    """Without --classes, ids alone say which value each class has in a mask."""
    ids = {integer(row.target) for row in rows if row.target}
    if None in ids:
        raise InputError("its classes are not all ids, so list them with --classes")
    numbered = ClassTable.of(max(filter(None, ids - {void, 255}), default=1) + 1)
    return numbered.rows([id for id in numbered.ids if id != void])


def _class_id(row: _Row, classes: ClassTable, void: int | None) -> int | None:
    """None for an output to drop. One that is given to the void label is dropped too."""
    number = integer(row.target)
    if number in classes.ids:
        return number
    place = place_of(row.target, classes.names)
    if place is not None and (number is None or row.target in classes.names):
        return classes.ids[place]
    if not row.target or means_void(row.target, void):
        return None
    raise InputError(
        f"{row.where} gives the class {row.target[:60]!r}; give an id or a name of --classes "
        f"({', '.join(classes):.300}), or nothing to drop that output"
    )
