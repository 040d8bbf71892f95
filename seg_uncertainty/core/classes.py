"""The classes of a data set, and how labels are written as their ids."""

import colorsys
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from seg_uncertainty.core.errors import InputError, ModelError
from seg_uncertainty.core.limits import MAX_CLASSES, MAX_OVERLAPPING

Color = tuple[int, int, int]

# Inside the package a label is the index of the network's output channel, or VOID.
# Where classes overlap, a mask's label has a bit for each instead: see `labels_of_class`.
VOID = -1
# The label of a point at which a person could not tell the class.
UNSURE = -2


@dataclass(frozen=True, eq=False)
class ClassTable(Sequence[str]):
    """The class names in the order of the network's channels, with the user's id and colour for each.

    `colors` is None where the user gave none; `palette` always has one colour for each class.
    With `overlap` the classes may overlap: each has a sigmoid, and none is the background.
    """

    names: tuple[str, ...]
    ids: tuple[int, ...]
    colors: tuple[Color, ...] | None = None
    void_colors: tuple[Color, ...] = ()  # of the table's void rows, which have no channel
    overlap: bool = False
    regions: tuple[tuple[int, ...], ...] | None = None  # with `overlap`, the mask values of each class

    def __post_init__(self) -> None:
        _check_count(len(self.names), self.overlap)
        if self.regions and len(self.regions) != len(self.names):
            raise InputError("a class table needs one region, if any, for each name")
        if len(self.ids) != len(self.names) or (self.colors and len(self.colors) != len(self.names)):
            raise InputError("a class table needs one id, and one colour if any, for each name")
        for what, values in (("id", self.ids), ("name", self.names)):
            value, count = Counter[object](values).most_common(1)[0]
            if count > 1:
                raise InputError(f"the class {what} {value!r} appears {count} times; each must be unique")
        if not all(0 <= value < 2**16 - 1 for value in self.ids):
            raise InputError(
                "class ids must lie between 0 and 65534; give the value that means void with --ignore"
            )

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
    def problems(self) -> list["Problem"]:
        """What one pass of a network solves: these classes, or else a two-class problem for each of them."""
        if not self.overlap:
            return [Problem(self)]
        problems = []
        for index, name in enumerate(self.names):
            colors = (_default_color(0), self.colors[index]) if self.colors else None
            problems.append(Problem(ClassTable(("background", name), (0, 1), colors), name, index))
        return problems

    def overlapping(self, wanted: bool = True) -> "ClassTable":
        """If `wanted`, these classes as --multilabel takes them. One named background then has no output."""
        if not wanted:
            return self
        kept = [row for row, name in enumerate(self.names) if not _is_background(name)]
        return self.rows(kept, overlap=True)

    def rows(self, kept: Sequence[int], **changes: Any) -> "ClassTable":
        """These classes, in this order."""
        columns = {name: getattr(self, name) for name in ("names", "ids", "colors", "regions")}
        picked: dict[str, Any] = {
            name: each and tuple(each[row] for row in kept) for name, each in columns.items()
        }
        return replace(self, **picked | changes)

    def background(self, given: str | None = None) -> int | None:
        """The channel of the class with this name or id; by default of "background", or the first of two."""
        names = [name.strip().casefold() for name in self.names]
        wanted = (given or "background").strip()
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
            **({"multilabel": True} if self.overlap else {}),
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


@dataclass(frozen=True)
class Problem:
    """Classes that exclude each other. All that follows the network takes one problem at a time.

    Attributes:
        name, index: For one of several overlapping classes, its name and its place in their table.
    """

    classes: ClassTable
    name: str = ""
    index: int | None = None

    def labels(self, mask: Any) -> Any:
        """Its labels, from a decoded mask's array or tensor."""
        return mask if self.index is None else labels_of_class(mask, self.index)

    def void_id(self, ignore: int | None) -> int | None:
        """The user's void label, where the problem has the user's ids."""
        return ignore if self.index is None else None

    def about(self, text: str) -> str:
        """`text`, and which class it is for if there are several."""
        return f"{text} for {self.name}" if self.name else text


def labels_of_class(mask: Any, index: int) -> Any:
    """0, 1 or VOID for one overlapping class, from labels with a bit for each. VOID has every bit set."""
    return (mask >> index & 1) - 2 * (mask == VOID)


class ClassCountError(InputError, ModelError):
    """A network's `outputs` are not as many as the `classes` that were given."""

    def __init__(self, message: str, outputs: ClassTable, classes: ClassTable) -> None:
        super().__init__(message)
        self.outputs, self.classes = outputs, classes

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.args[0], self.outputs, self.classes), vars(self)


def check_outputs(outputs: int, classes: ClassTable, ignore: int | None, of: object = "the network") -> None:
    if outputs != len(classes):
        advice = count_advice(outputs, classes, ignore)
        message = f"{of} predicts {outputs} classes, and {len(classes)} are listed; {advice}"
        raise ClassCountError(message, ClassTable.of(max(2, outputs)), classes)


def count_advice(outputs: int, classes: ClassTable, ignore: int | None) -> str:
    """What to do about a network whose outputs are not as many as the classes."""
    if classes.overlap:
        return "overlapping classes need one output each, and a class that is named background has none"
    if ignore is not None and outputs == len(classes) + 1 and ignore in range(outputs):
        return (
            f"if one of its outputs is for the void value {ignore}, count that too: give --classes "
            f"{outputs}, or a table that has a row for it"
        )
    return (
        "list a class for each of its outputs, background included, and give the value that means void "
        "separately"
    )


def _check_count(count: int, overlap: bool = False) -> None:
    if overlap and not 2 <= count <= MAX_OVERLAPPING:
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
