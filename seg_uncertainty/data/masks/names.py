"""From the names in annotation files to classes. docs/annotations.md states the rules."""

import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

from seg_uncertainty.core.classes import VOID, ClassTable
from seg_uncertainty.core.console import counted, progress_bar
from seg_uncertainty.core.errors import InputError, about, warn
from seg_uncertainty.data.annotations import Annotation
from seg_uncertainty.data.annotations.source import FOREGROUND, IGNORE, class_name, is_mark
from seg_uncertainty.data.classes import printable
from seg_uncertainty.data.label_map import LabelMap
from seg_uncertainty.data.listing import some
from seg_uncertainty.data.masks.values import USUAL_VOID
from seg_uncertainty.data.tables import integer

_BACKGROUND = "background"
_VOID_NAMES = ("void", "ignore", "ignored", "nodata")


@dataclass(frozen=True)
class NamedLabels:
    """The label of each name that is drawn, or None to pass it over, and that of all `unpainted` pixels."""

    labels: dict[str, int | None]
    unpainted: int
    description: str


class AnnotationContents:
    """The names in the annotations of a data set.

    Attributes:
        drawn: The first file that draws each name.
        orders: The lists of names that the files give.
        empty: The annotations that draw nothing.
        segments: Whether any are a scan's segments, around which the first class is the background.
    """

    def __init__(self, annotations: Sequence[Annotation], *, overlapping: bool = False) -> None:
        self.drawn: dict[str, Path] = {}
        self.orders: set[tuple[str, ...]] = set()
        self.empty: list[Annotation] = []
        self.titles: set[str] = set()
        remarks: dict[str, dict[Path, None]] = defaultdict(dict)
        self.segments = False
        # In the order of their files, so that each is read once.
        for annotation in progress_bar(sorted(annotations), desc="reading masks", unit="mask", delay=2):
            file = annotation.file
            self.titles.add(file.title)
            self.segments |= not file.ordered
            self.orders.add(file.names)
            for remark in file.remarks:
                remarks[remark][file.path] = None
            names = file.names_in(annotation.entry)
            for name in names:
                self.drawn.setdefault(name, file.path)
            if all(map(is_mark, names)):
                self.empty.append(annotation)
        for remark, paths in sorted(remarks.items()):
            warn(f"{some(list(paths), 2)}: {remark}")

    def classes(self, ignore: int | None) -> ClassTable:
        """The background, then the names: in the files' order if they agree. Numbers are their own ids."""
        longest = max(sorted(self.orders), key=len)
        every = {name for order in self.orders for name in order}
        found: dict[str, str] = {}
        for name in longest if every == set(longest) else sorted(every):
            reserved = is_mark(name) or _key(name) in (_BACKGROUND, *_VOID_NAMES)
            if not reserved or class_name(name) != name:
                found.setdefault(_key(name), printable(class_name(name)))
        if not found:
            raise InputError("the annotations name no class; draw some shapes, or add --classes")
        numbers = [number for name in found if (number := integer(name)) is not None]
        with about(f"the classes in {next(iter(self.drawn.values()), 'the annotations')}"):
            if len(numbers) == len(found):
                ids = sorted({0, *numbers} - {ignore, *USUAL_VOID})
                return ClassTable.of({id: f"class_{id}" if id else _BACKGROUND for id in ids})
            ids = [id for id in range(len(found) + 2) if id != ignore]
            return ClassTable.of(dict(zip(ids, [_BACKGROUND, *found.values()], strict=False)))

    def match(self, classes: ClassTable, ignore: int | None, label_map: LabelMap | None) -> NamedLabels:
        keys = [_key(name) for name in classes.names]
        by_id = dict.fromkeys(USUAL_VOID, VOID) | {id: label for label, id in enumerate(classes.ids)}
        by_id |= {} if ignore is None else {ignore: VOID}
        by_key = dict.fromkeys(_VOID_NAMES, VOID) | {
            key: by_id[classes.ids[at]] for at, key in enumerate(keys)
        }
        first = 0 if len(keys) == 2 or self.segments else None
        background = keys.index(_BACKGROUND) if _BACKGROUND in keys else first
        if background is not None:
            by_key.setdefault(_BACKGROUND, background)
        labels: dict[str, int | None] = {IGNORE: VOID}
        labels |= {name: None for name in self.drawn if is_mark(name, classes.names)}
        unknown = []
        for name in self.drawn.keys() - labels.keys():
            own = by_id[classes.ids[classes.index(name)]] if name in classes.names else by_key.get(_key(name))
            target = label_map.target_of_name(name, is_class=own is not None) if label_map else "keep"
            number = integer(name) if target == "keep" else integer(target)
            label = VOID if target == "void" else own if target == "keep" else None
            label = by_id.get(number) if label is None and number is not None else label
            if label is None:
                unknown.append(name)
            # A body's outline that is mapped to the background must not hide the organs in it.
            labels[name] = None if label == background and target != "keep" else label
        # Of two classes, the foreground takes a lone name if either has no real name.
        other = 1 - background if background is not None and len(keys) == 2 else None
        lone = len(unknown) == 1 and other not in labels.values()
        if other is not None and lone and (unknown == [FOREGROUND] or _is_unnamed(classes[other])):
            labels[unknown.pop()] = other
        if unknown:
            raise self._refusal(sorted(unknown), classes)
        painted = {label for name, label in labels.items() if _key(name) != _BACKGROUND}
        if _BACKGROUND not in keys and background in painted:
            background = None
        return self._described(labels, classes, VOID if background is None else background)

    def _described(self, labels: dict[str, int | None], classes: ClassTable, unpainted: int) -> NamedLabels:
        shown = sorted({*range(len(classes))} & {*labels.values()} - {unpainted})
        rest = "void" if unpainted == VOID else classes[unpainted]
        if unpainted == VOID and (0 not in shown or len(shown) == 1):
            undrawn = classes[int(0 in shown)]
            warn(
                f"no class is named background, so all outside the shapes is void; if that is {undrawn}, "
                "name it background in --classes"
            )
        if self.empty:
            names = some([each.entry or each.path.name for each in self.empty], 3)
            warn(f"{counted(len(self.empty), 'image')} without any shape, and so all {rest}: {names}")
        drawn = some([classes[label] for label in shown], 8) or "nothing"
        text = f"masks are {' and '.join(sorted(self.titles))} shapes of {drawn}; the rest is {rest}"
        return NamedLabels(labels, unpainted, text)

    def _refusal(self, unknown: list[str], classes: ClassTable) -> InputError:
        path = self.drawn[unknown[0]]
        if unknown == [FOREGROUND]:
            return InputError(
                f"the shapes in {path} are one class, and the classes are {_quoted(classes.names)}; name the "
                "property that holds their classes with --class-property"
            )
        if all(map(_is_unnamed, classes.names[1:])):
            fix = "give --classes their names, in the order of the network's outputs, or ids in --label-map"
        else:
            fix = f"fix --classes, or give an id or void in --label-map '{printable(unknown[0]):.40}=ID'"
        return InputError(
            f"{path} has shapes of {_quoted(unknown)}, and the classes are {_quoted(classes.names)}; {fix}"
        )


def _key(name: str) -> str:
    """One spelling for a name, whatever its case, and for labelme's `_background_` and `__ignore__`."""
    return unicodedata.normalize("NFC", printable(class_name(name))).casefold().strip("_")


def _is_unnamed(name: str) -> bool:
    return name == FOREGROUND or name.removeprefix("class_").isdecimal()


def _quoted(names: Iterable[str]) -> str:
    return some([repr(name[:40]) for name in names], 8)
