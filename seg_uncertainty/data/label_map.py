"""Turning the raw ids in masks into class ids."""

import os
import re
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import dropwhile
from pathlib import Path
from typing import Any

from seg_uncertainty.core.errors import InputError, about
from seg_uncertainty.data.known_classes import CITYSCAPES_RAW_IDS
from seg_uncertainty.data.tables import Lines, fold, integer, read_table, rows_under_header

_SOURCES = ("from", "raw", "rawid", "source", "old", "oldid", "original", "id", "labelid")
_TARGETS = ("to", "trainid", "train", "target", "new", "newid", "classid", "class")
_WORDS = {"void": "void", "ignore": "void", "keep": "keep"}
_RANGE = re.compile(r"(\d{1,9})-(\d{1,9})")
_MAX_ENTRIES = 2**17

Target = int | str


@dataclass(frozen=True)
class LabelMap:
    """Turns raw ids or names into an id, "void" or "keep". `rest` is for unlisted ids; None refuses them."""

    targets: dict[int | str, Target]
    rest: Target | None = None

    def target(self, raw: float) -> float | str | None:
        found = self.targets.get(int(raw), self.rest) if raw == int(raw) else None
        return raw if found == "keep" else found

    def target_of_name(self, name: str, *, is_class: bool) -> Target:
        """For a name in an annotation file. `rest` is not for the name of a class."""
        raw = integer(name)
        rest = "keep" if is_class or self.rest is None else self.rest
        return self.targets.get(name.strip().casefold() if raw is None else raw, rest)

    def to_json(self) -> dict[str, Any]:
        pairs = sorted(self.targets.items(), key=lambda pair: (isinstance(pair[0], str), pair[0]))
        return {**{str(raw): target for raw, target in pairs}, "*": self.rest}


def read_label_map(spec: str, *, names: bool = False) -> LabelMap:
    """Read `cityscapes`, pairs such as `7=0,8-10=1,*=void`, or a JSON or two-column file of them.

    With `names`, those may stand in place of raw ids.
    """
    path = Path(os.path.expanduser(spec))
    if not os.path.isfile(path):
        if spec.lower() == "cityscapes":
            return LabelMap({raw: target for target, raw in enumerate(CITYSCAPES_RAW_IDS)}, "void")
        if names and "=" in spec:
            with about("--label-map"):
                parts = (part.rpartition("=") for part in spec.strip(", ").split(","))
                return _of_pairs(((repr("".join(part)), part[0], part[2]) for part in parts), names)
        if re.search(r"[\d*]\s*[=:]", spec):
            with about("--label-map"):
                return _of_pairs(_pair(repr(part), part) for part in re.split("[,;]", spec.strip("{},; ")))
    with about(f"the label map {spec}"):
        return _of_pairs(read_table(path, _pairs_of_json, _pairs_of_lines), names)


def _pairs_of_json(document: Any) -> list[tuple[str, str, str]]:
    if not isinstance(document, dict):
        raise InputError('it must map raw ids to class ids, such as {"7": 0, "*": "void"}')
    return [(f"the entry {raw[:60]!r}", raw, str(target)) for raw, target in document.items()]


def _pairs_of_lines(lines: Lines) -> list[tuple[str, str, str]]:
    sides = (_SOURCES, _TARGETS)
    if rows := rows_under_header(lines, lambda cells: all(cells & set(keys) for keys in sides)):
        header = next(iter(rows.values()))
        source, target = (next(key for key in keys if key in header) for keys in sides)
        return [(where, cells[source], cells[target]) for where, cells in rows.items()]
    untitled = dropwhile(lambda line: line[1].lstrip('" \t,;')[:1].isalpha(), lines)
    return [_pair(f"line {number}", line) for number, line in untitled]


def _pair(where: str, text: str) -> tuple[str, str, str]:
    cells = re.findall(r"[^\s,;|:=\"']+", text.split("#")[0].replace("->", " "))
    if len(cells) != 2:
        raise InputError(f"{where} is not a raw id and a class id, such as 7=0; or add the header from,to")
    return where, cells[0], cells[1]


def _of_pairs(pairs: Iterable[tuple[str, str, str]], names: bool = False) -> LabelMap:
    targets: dict[int | str, Target] = {}
    rest = None
    entries = 0
    for where, source, text in pairs:
        number = integer(text)
        target = _WORDS.get(fold(text)) if number is None else number
        if target is None:
            raise InputError(f"{where} maps to {text[:60]!r}; give a class id, void or keep")
        if source.strip() == "*":
            rest = target
            continue
        name = source.strip().casefold()
        span = _RANGE.fullmatch(name)
        first, last = map(integer, span.groups() if span else (name, name))
        if names and name and first is None:
            if targets.setdefault(name, target) != target:
                raise InputError(f"{where} maps {name[:60]} a second time; keep one")
            continue
        if first is None or last is None or first > last:
            raise InputError(f"{where} maps {source[:60]!r}; give a raw id, a range such as 1-9, or *")
        entries += last - first + 1
        if entries > _MAX_ENTRIES:
            raise InputError(f"it lists more than {_MAX_ENTRIES:,} ids, the limit; use * for the rest")
        for raw in range(first, last + 1):
            if targets.setdefault(raw, target) != target:
                raise InputError(f"{where} maps {raw} a second time; keep one")
    if not targets and rest is None:
        raise InputError("it maps nothing; write rows such as 7,0")
    return LabelMap(targets, rest)
