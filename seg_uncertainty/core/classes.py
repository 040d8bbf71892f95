"""The classes of a data set, and how labels are written as their ids."""

import colorsys
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from seg_uncertainty.core.errors import InputError
from seg_uncertainty.core.limits import MAX_CLASSES, MAX_OVERLAPPING

Color = tuple[int, int, int]

# Inside the package a label is the index of the network's output channel, or VOID.
# Where classes overlap, a mask's label has a bit for each instead: see `labels_of_part`.
VOID = -1


@dataclass(frozen=True, eq=False)
class ClassTable(Sequence[str]):
    """The class names in the order of the network's channels, with the user's id and colour for each.

    `colors` is None where the user gave none; `palette` always has one colour for each class.
    With `multilabel` the classes may overlap: each has a sigmoid, and none is the background.
    """

    names: tuple[str, ...]
    ids: tuple[int, ...]
    colors: tuple[Color, ...] | None = None
    void_colors: tuple[Color, ...] = ()  # of the table's void rows, which have no channel
    multilabel: bool = False
    regions: tuple[tuple[int, ...], ...] | None = None  # with `multilabel`, the mask values of each class

    def __post_init__(self) -> None:
        _check_count(len(self.names), self.multilabel)
        if self.regions and len(self.regions) != len(self.names):
            raise InputError("a class table needs one region, if any, for each name")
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

    @property
    def parts(self) -> int:
        """The problems that share each pass: one of all the classes, or a two-class one for each."""
        return len(self) if self.multilabel else 1

    def part(self, index: int) -> "ClassTable":
        """The classes of one of those problems."""
        if not self.multilabel:
            return self
        colors = self.colors and (_default_color(0), self.colors[index])
        return ClassTable(("background", self.names[index]), (0, 1), colors)

    def overlapping(self) -> "ClassTable":
        """These classes as --multilabel takes them. One that is named background has no output."""
        kept = [row for row, name in enumerate(self.names) if not _is_background(name)]
        return self.rows(kept, multilabel=True)

    def rows(self, kept: Sequence[int], **changes: Any) -> "ClassTable":
        """These classes, in this order."""
        columns = {name: getattr(self, name) for name in ("names", "ids", "colors", "regions")}
        picked: dict[str, Any] = {
            name: each and tuple(each[row] for row in kept) for name, each in columns.items()
        }
        return replace(self, **picked | changes)

    def background(self, given: str | None = None) -> int | None:
        """The channel of the class with this name or id; by default of "background", or the first of two."""
        names, wanted = [name.strip().casefold() for name in self.names], (given or "background").strip()
        if wanted.casefold() in names:
            return names.index(wanted.casefold())
        if given is None:
            named = (channel for channel, name in enumerate(names) if _is_background(name))
            return next(named, 0 if len(self) == 2 else None)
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
            **({"multilabel": True} if self.multilabel else {}),
            **({"regions": [list(region) for region in self.regions]} if self.regions else {}),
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
        regions = tuple(tuple(map(int, region)) for region in stored.get("regions", ()))
        return cls(names, ids, colors or None, void_colors, bool(stored.get("multilabel")), regions or None)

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


def labels_of_part(labels: Any, index: int, parts: int) -> Any:
    """The labels of one of `ClassTable.parts`, from a mask's array or tensor. VOID has every bit set."""
    return labels if parts == 1 else (labels >> index & 1) - 2 * (labels == VOID)


def count_advice(outputs: int, classes: ClassTable, ignore: int | None) -> str:
    """What to do about a network whose outputs are not as many as the classes."""
    if classes.multilabel:
        return "overlapping classes need one output each, and a class that is named background has none"
    if ignore is not None and outputs == len(classes) + 1 and ignore in range(outputs):
        return (
            f"if one of its outputs is for the void label {ignore}, count that too: give --classes "
            f"{outputs}, or a table that has a row for it"
        )
    return "list a class for each of its outputs, background included, and give a void label separately"


def _check_count(count: int, multilabel: bool = False) -> None:
    if multilabel and not 2 <= count <= MAX_OVERLAPPING:
        raise InputError(
            f"--multilabel takes 2 to {MAX_OVERLAPPING} classes beside the background; got {count}"
        )
    if not 2 <= count <= MAX_CLASSES:
        raise InputError(f"there must be 2 to {MAX_CLASSES} classes, background included; got {count}")


def _default_color(index: int) -> Color:
    """Black, then hues a golden angle apart, so that neighbouring classes contrast."""
    if index == 0:
        return (0, 0, 0)
    red, green, blue = colorsys.hsv_to_rgb(index * 0.381966 % 1, 0.75, (0.75, 1.0, 0.9)[index % 3])
    return (round(255 * red), round(255 * green), round(255 * blue))


def _is_background(name: str) -> bool:
    """labelme and torchvision put underscores around it."""
    return name.casefold().strip("_ ") == "background"


class LabelCode:
    """Turns labels into class ids. `void` is the user's if files can hold it, else the highest free one."""

    def __init__(self, classes: ClassTable, ignore_index: int | None) -> None:
        self.classes = classes
        taken = set(classes.ids)
        top = 255 if max(taken) <= 255 and len(taken) <= 255 else 65535
        wanted = [] if ignore_index is None or not 0 <= ignore_index <= top else [ignore_index]
        self.void = next(value for value in (*wanted, *range(top, -1, -1)) if value not in taken)
        # VOID is -1, so it picks the last entry.
        self._ids = np.array([*classes.ids, self.void], np.uint8 if top == 255 else np.uint16)
        self.dtype = self._ids.dtype
        self.colors: dict[int, Color] = dict(zip(classes.ids, classes.palette, strict=True))

    def encode(self, labels: np.ndarray) -> np.ndarray:
        return self._ids.take(labels)

    def decode(self, ids: np.ndarray) -> np.ndarray:
        labels = np.full(2**16, VOID, np.int16)
        labels[list(self.classes.ids)] = np.arange(len(self.classes))
        return labels.take(ids)
