"""Turning the text of a flag, a config key or a keyword into the type that its setting declares.

They share this one conversion, so `1e-3`, `no` and `007` mean the same in all.
"""

import math
import os
import re
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from types import NoneType, UnionType
from typing import Any, Literal, NewType, Union, get_args, get_origin, get_type_hints

from seg_uncertainty.core.errors import InputError
from seg_uncertainty.core.maps import MAPS

Raw = str | list["Raw"] | dict[str, "Raw"] | None

# The type of a setting that names any map in the table.
MapName = NewType("MapName", str)

_TRUTH = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}
# 1.000 and 1,024 may each be one number with its thousands marked, or 1 and a pair of numbers.
_THOUSANDS = re.compile(r"\s*[1-9]\d{0,2}(\.\d{3}|,0\d\d)\s*")
_NAMES = {bool: "true or false", int: "a whole number", float: "a number", str: "text", Path: "a path"}


def alternatives(kind: Any) -> tuple[Any, ...]:
    """The members of a union, narrowest first: any text is a `str`, so that is tried last."""
    members = get_args(kind) if get_origin(kind) in (Union, UnionType) else (kind,)
    return tuple(sorted(members, key=lambda m: (m is NoneType, is_sequence(m), m in (str, Path))))


def choices(kind: Any) -> tuple[Any, ...]:
    """The words that a type allows, if it is a choice among words."""
    return tuple(MAPS) if kind is MapName else get_args(kind) if get_origin(kind) is Literal else ()


def is_sequence(kind: Any) -> bool:
    return get_origin(kind) is tuple


def converted(settings: type, given: Mapping[str, tuple[str, Raw]]) -> dict[str, Any]:
    """The arguments of a settings class, from what each is called in messages, and its text."""
    kinds, values = get_type_hints(settings), {}
    for name, (origin, raw) in given.items():
        # A key left blank, as in a template, is a key not given.
        if raw is not None or NoneType in alternatives(kinds[name]):
            try:
                values[name] = convert(_as_flag_text(name, raw), kinds[name])
            except ValueError as error:
                raise InputError(f"{origin} {error}") from error
    return values


def convert(raw: Raw, kind: Any) -> Any:
    """The value of type `kind` that `raw` spells. Raises ValueError, saying what would do."""
    for member in alternatives(kind):
        with suppress(ValueError):
            return _convert(raw, member)
    found = repr(raw[:60]) if isinstance(raw, str) else "a mapping" if isinstance(raw, dict) else "this list"
    marked = isinstance(raw, str) and re.fullmatch(r"[\d\s.,']*\d[\s.,']\d+", raw)
    fraction = isinstance(raw, str) and re.fullmatch(r"\d+\.(\d\d?|\d{4,})", raw)
    advice = "; write a decimal point, and no thousands separator" if marked and not fraction else ""
    raise ValueError(f"must be {describe(kind)}, not {found}{advice}")


def _as_flag_text(name: str, raw: Raw) -> Raw:
    """A config may hold `classes` as a list, and `label_map` as a mapping; a flag has them between commas."""
    if name == "classes" and isinstance(raw, list):
        rows = [[item] for item in raw]
    elif name == "label_map" and isinstance(raw, dict):
        rows = [[key, value] for key, value in raw.items()]
    else:
        return raw
    if not all(isinstance(word, str) and "," not in word for row in rows for word in row):
        raise ValueError("has an entry that is blank, nested or holds a comma; give a file instead")
    return ",".join("=".join(map(str, row)) for row in rows)


def describe(kind: Any) -> str:
    """The type in a user's words."""
    return " or ".join(_describe(member) for member in alternatives(kind) if member is not NoneType)


def _describe(kind: Any) -> str:
    if choices(kind):
        return "one of " + ", ".join(choices(kind))
    if is_sequence(kind):
        count = "" if _length(kind) is None else f"{_length(kind)} "
        return f"a list of {count}values, each {describe(get_args(kind)[0])}"
    return _NAMES[kind]


def _convert(raw: Raw, kind: Any) -> Any:
    if kind is NoneType:
        if raw is None or (isinstance(raw, str) and raw.lower() in ("none", "null")):
            return None
    elif is_sequence(kind):
        if isinstance(raw, str | list):
            return _sequence([raw] if isinstance(raw, str) else raw, kind)
    elif isinstance(raw, str) and raw.strip() and "\0" not in raw:
        return _scalar(raw, kind)
    raise ValueError


def _sequence(items: list[Raw], kind: Any) -> Any:
    element = get_args(kind)[0]
    if element in (int, float) and all(isinstance(item, str) for item in items):
        if any(_THOUSANDS.fullmatch(str(item)) and "," in str(item) for item in items):
            raise ValueError
        # Numbers are pasted as "0.5,0.5" or "[0.5, 0.5]" as often as they are typed apart.
        items = [*" ".join(map(str, items)).strip("[]()").replace(",", " ").split()]
    if _length(kind) not in (None, len(items)):
        raise ValueError
    return tuple(convert(item, element) for item in items)


def _length(kind: Any) -> int | None:
    return len(get_args(kind)) if ... not in get_args(kind) else None


def _scalar(text: str, kind: Any) -> Any:
    if kind is str:
        return text
    if kind is Path:
        return Path(os.path.expanduser(text))
    if kind in (int, float):
        return _number(text, kind)
    words = _TRUTH if kind is bool else {fold(choice): choice for choice in choices(kind)}
    if fold(text) not in words:
        raise ValueError
    return words[fold(text)]


def _number(text: str, kind: Any) -> Any:
    number = float(text)
    if not math.isfinite(number) or (kind is int and (not number.is_integer() or _THOUSANDS.fullmatch(text))):
        raise ValueError
    # A float would round a 64-bit seed.
    return kind(text) if text.strip().isdecimal() else kind(number)


def fold(word: str) -> str:
    """One spelling for a key or a choice, whatever its letter case and separators."""
    return "".join(word.lower().replace("-", " ").replace("_", " ").split())
