"""The classes of a data set."""

import colorsys
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from seg_uncertainty.core.errors import InputError
from seg_uncertainty.core.limits import MAX_CLASSES

Color = tuple[int, int, int]

# Inside the package a label is the index of the network's output channel, or VOID.
VOID = -1


@dataclass(frozen=True, eq=False)
class ClassTable(Sequence[str]):
    """The class names in the order of the network's channels, with the user's id and colour for each.

    `colors` is None where the user gave none; `palette` always has one colour for each class.
    """

    names: tuple[str, ...]
    ids: tuple[int, ...]
    colors: tuple[Color, ...] | None = None
    void_colors: tuple[Color, ...] = ()  # of the table's void rows, which have no channel

    def __post_init__(self) -> None:
        _check_count(len(self.names))
        if len(self.ids) != len(self.names) or (self.colors and len(self.colors) != len(self.names)):
            raise InputError("a class table needs one id, and one colour if any, for each name")
        for what, values in (("id", self.ids), ("name", self.names)):
            value, count = Counter[object](values).most_common(1)[0]
            if count > 1:
                raise InputError(f"the class {what} {value!r} appears {count} times; each must be unique")
        if not all(0 <= value < 2**16 - 1 for value in self.ids):
            raise InputError("class ids must lie between 0 and 65534; give a void label with --ignore")

    @classmethod
    def of(cls, classes: "int | Iterable[str] | Mapping[int, str]") -> "ClassTable":
        """Make a table from a count, a list of names, or a mapping from ids to names."""
        if isinstance(classes, ClassTable):
            return classes
        if isinstance(classes, int):
            _check_count(classes)
            classes = [f"class_{index}" for index in range(classes)]
        if isinstance(classes, str):
            raise InputError(f"classes must be a count or a list of names, not the text {classes!r}")
        named = classes if isinstance(classes, Mapping) else dict(enumerate(classes))
        if not all(str(id).strip().isdecimal() or not isinstance(id, str) for id in named):
            raise InputError("a mapping of classes goes from ids to names, such as {0: 'sky', 1: 'road'}")
        return cls(tuple(map(str, named.values())), tuple(map(int, named)))

    @property
    def palette(self) -> tuple[Color, ...]:
        return self.colors or tuple(_default_color(index) for index in range(len(self)))

    def background(self, given: str | None = None) -> int | None:
        """The channel of the class with this name or id; by default of "background", or the first of two."""
        names, wanted = [name.strip().casefold() for name in self.names], (given or "background").strip()
        if wanted.casefold() in names:
            return names.index(wanted.casefold())
        if given is None:
            return 0 if len(self) == 2 else None
        if wanted not in (ids := list(map(str, self.ids))):
            raise InputError(
                f"--background {given:.60} is no class; give a name or an id, such as {self.names[0]}"
            )
        return ids.index(wanted)

    def to_json(self) -> dict[str, Any]:
        colors = self.colors and [list(color) for color in self.colors]
        void_colors = [list(color) for color in self.void_colors]
        return {
            "names": list(self.names),
            "ids": list(self.ids),
            "colors": colors,
            "void_colors": void_colors,
        }

    @classmethod
    def from_json(cls, stored: Mapping[str, Any]) -> "ClassTable":
        colors = stored["colors"] and tuple((r, g, b) for r, g, b in stored["colors"])
        void_colors = tuple((r, g, b) for r, g, b in stored.get("void_colors", ()))
        names, ids = tuple(stored["names"]), tuple(stored["ids"])
        # `bytes` refuses any colour that is not of whole numbers from 0 to 255.
        typed = all(isinstance(name, str) for name in names) and all(type(id) is int for id in ids)
        if not (typed and all(map(bytes, (*(colors or ()), *void_colors)))):
            raise InputError("a class needs a name that is text, and an id that is a whole number")
        return cls(names, ids, colors or None, void_colors)

    def __len__(self) -> int:
        return len(self.names)

    def __getitem__(self, index: Any) -> Any:
        return self.names[index]

    def __eq__(self, other: object) -> bool:
        if isinstance(other, ClassTable):
            return self.to_json() == other.to_json()
        return isinstance(other, list | tuple) and self.names == tuple(other)

    def __hash__(self) -> int:
        return hash(self.names)


def count_advice(outputs: int, classes: ClassTable, ignore: int | None) -> str:
    """What to do about a network whose outputs are not as many as the classes."""
    if ignore is not None and outputs == len(classes) + 1 and ignore in range(outputs):
        return (
            f"if one of its outputs is for the void label {ignore}, count that too: give --classes "
            f"{outputs}, or a table that has a row for it"
        )
    return "list a class for each of its outputs, background included, and give a void label separately"


def _check_count(count: int) -> None:
    if not 2 <= count <= MAX_CLASSES:
        raise InputError(f"there must be 2 to {MAX_CLASSES} classes, background included; got {count}")


def _default_color(index: int) -> Color:
    """Black, then hues a golden angle apart, so that neighbouring classes contrast."""
    if index == 0:
        return (0, 0, 0)
    red, green, blue = colorsys.hsv_to_rgb(index * 0.381966 % 1, 0.75, (0.75, 1.0, 0.9)[index % 3])
    return (round(255 * red), round(255 * green), round(255 * blue))
