"""The types of options, and how a value is read as people type it.

Flags, configs and keywords share this one reading, so `1e-3`, `no` and `007` mean the same in all of them.
pydantic then converts and checks the value.
"""

import os
import re
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from decimal import Decimal
from pathlib import Path
from types import NoneType, UnionType
from typing import (
    TYPE_CHECKING,
    Annotated,
    Any,
    Generic,
    Literal,
    NewType,
    TypeVar,
    Union,
    get_args,
    get_origin,
)

from seg_uncertainty.core.maps import MAPS

Given = TypeVar("Given")
Kept = TypeVar("Kept")


class Converted(Generic[Given, Kept]):
    """Tells editors that an option is given as one type and kept as another. It is never instantiated."""

    if TYPE_CHECKING:

        def __get__(self, options: object, owner: object = None) -> Kept: ...

        def __set__(self, options: object, value: Given) -> None: ...


PathLike = str | os.PathLike[str]

if TYPE_CHECKING:
    File = Converted[PathLike, Path]
    OptionalFile = Converted[PathLike | None, Path | None]
    Files = Converted[PathLike | Sequence[PathLike], tuple[Path, ...]]
    Integers = Converted[int | Sequence[int] | None, tuple[int, ...]]
    OptionalIntegers = Converted[int | Sequence[int] | None, tuple[int, ...] | None]
    OptionalNumbers = Converted[float | Sequence[float] | None, tuple[float, ...] | None]
    Names = Converted[str | Sequence[str], tuple[str, ...]]
    MapName = str
else:
    File = Path
    OptionalFile = Path | None
    Files = tuple[Path, ...]
    Integers = tuple[int, ...]
    OptionalIntegers = tuple[int, ...] | None
    OptionalNumbers = tuple[float, ...] | None
    Names = tuple[str, ...]
    # Any map in the table, which a program may extend.
    MapName = NewType("MapName", str)

# 1.000 and 1,024 may each be one number with its thousands marked, or 1 and a pair of numbers.
_THOUSANDS_POINT = re.compile(r"\s*[1-9]\d{0,2}\.\d{3}\s*")
_THOUSANDS_COMMA = re.compile(r"\s*[1-9]\d{0,2},0\d\d\s*")
_GROUPED_DIGITS = re.compile(r"[\d\s.,']*\d[\s.,']\d+")
_FRACTION = re.compile(r"\d+\.(\d\d?|\d{4,})")
# By the first word of pydantic's name for a fault.
_EXPECTED = {
    "bool": "true or false",
    "int": "a whole number",
    "float": "a number",
    "finite": "a number",
    "string": "text",
    "path": "a path",
}


def fold(word: str) -> str:
    """One spelling for a key or a choice, whatever its letter case and separators."""
    return "".join(word.lower().replace("-", " ").replace("_", " ").split())


def alternatives(kind: Any) -> list[Any]:
    """The members of a union, or the one type, without pydantic's annotations."""
    if get_origin(kind) is Annotated:
        return alternatives(get_args(kind)[0])
    if get_origin(kind) in (Union, UnionType):
        return [member for part in get_args(kind) for member in alternatives(part)]
    return [kind]


def choices(kind: Any) -> list[str]:
    """The words that a type allows, if it is a choice among words."""
    words: list[str] = []
    for member in alternatives(kind):
        if member is MapName:
            words += MAPS
        elif get_origin(member) is Literal:
            words += get_args(member)
    return words


def item_type(kind: Any) -> Any:
    """The type of a list's items, or None for a type that takes no list."""
    return next((get_args(member)[0] for member in alternatives(kind) if get_origin(member) is tuple), None)


def as_typed(value: Any, kind: Any) -> Any:
    """A value in a form that pydantic takes for `kind`. Raises ValueError, saying what it must be."""
    members = alternatives(kind)
    if kind is Any:
        return value
    if hasattr(value, "tolist"):
        value = value.tolist()
    if isinstance(value, os.PathLike | bytes):
        value = os.fsdecode(value)
    if isinstance(value, str):
        words = {fold(word): word for word in choices(kind)}
        if fold(value) in words:
            return words[fold(value)]
        takes_any_text = str in members or Path in members
        if fold(value) in ("none", "null") and NoneType in members and not takes_any_text:
            return None
    if item := item_type(kind):
        return [as_typed(each, item) for each in _items(value, numbers=item in (int, float))]
    if choices(kind):
        raise ValueError(f"one of {', '.join(choices(kind))}")
    if isinstance(value, bool) and bool not in members:
        raise ValueError("a whole number" if int in members else "a number" if float in members else "text")
    return _from_text(value, members) if isinstance(value, str) else value


def _items(value: Any, numbers: bool) -> list[Any]:
    is_list = isinstance(value, Iterable) and not isinstance(value, str | Mapping)
    items = list(value) if is_list else [value]
    if not (numbers and all(isinstance(item, str) for item in items)):
        return items
    if any(map(_THOUSANDS_COMMA.fullmatch, items)):
        raise ValueError("one or more numbers")
    # Numbers are pasted as "0.5,0.5" or "[0.5, 0.5]" as often as they are typed apart.
    return " ".join(items).strip("[]()").replace(",", " ").split()


def _from_text(text: str, members: list[Any]) -> Any:
    if not text.strip() or "\0" in text:
        raise ValueError("a path" if Path in members else "a value")
    if Path in members:
        return Path(os.path.expanduser(text))
    if int in members:
        if _THOUSANDS_POINT.fullmatch(text):
            raise ValueError("a whole number")
        with suppress(ArithmeticError):
            number = Decimal(text)  # a float would round a 64-bit seed
            if abs(number) < 2**128 and number == number.to_integral_value():
                return int(number)
    return text.strip() if bool in members else text


def problem_of(fault: Mapping[str, Any], value: Any) -> str:
    """One of pydantic's faults as the end of a sentence that starts with the option's name."""
    if fault["type"] == "missing" and len(fault["loc"]) == 1:
        return "is required"
    expected = _EXPECTED.get(fault["type"].partition("_")[0]) or _in_our_words(fault)
    if isinstance(value, Mapping):
        return f"must be {expected}, not a mapping"
    if not isinstance(value, str | int | float | list | tuple | os.PathLike):
        return f"must be {expected}, not a {type(value).__name__}"
    problem = f"must be {expected}, not {value!r:.60}"
    if isinstance(value, str) and _GROUPED_DIGITS.fullmatch(value) and not _FRACTION.fullmatch(value):
        problem += "; write a decimal point, and no thousands separator"
    return problem


def _in_our_words(fault: Mapping[str, Any]) -> str:
    limits = fault.get("ctx", {})
    for rule, words in {"ge": "at least", "gt": "above", "le": "at most", "lt": "below"}.items():
        if rule in limits:
            return f"{words} {limits[rule]}"
    if "max_length" in limits:
        return f"a list of at most {limits['max_length']} values"
    if fault["type"] == "missing":
        return "a longer list"
    return str(limits.get("error") or fault["msg"].removeprefix("Input should be "))
