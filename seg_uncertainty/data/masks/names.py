"""From the named shapes of annotation files to labels. docs/annotations.md states the rules."""

import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

import numpy as np

from seg_uncertainty.core.classes import VOID, ClassTable
from seg_uncertainty.core.console import counted, progress_bar
from seg_uncertainty.core.errors import InputError, about, warn
from seg_uncertainty.core.options.data import MaskOptions
from seg_uncertainty.core.windows import Window, whole
from seg_uncertainty.data.annotations import Annotation
from seg_uncertainty.data.annotations.source import FOREGROUND, IGNORE, Layer, class_name, is_mark
from seg_uncertainty.data.classes import VOID_NAMES, printable
from seg_uncertainty.data.formats.source import ImageSource, reading
from seg_uncertainty.data.items import Item
from seg_uncertainty.data.label_map import LabelMap, Target
from seg_uncertainty.data.listing import some
from seg_uncertainty.data.masks.contents import USUAL_VOID
from seg_uncertainty.data.tables import integer

_BACKGROUND = "background"
_BACKGROUNDS = (_BACKGROUND, "bg")
# Shapes fill their images if they leave less than this share, in so many blocks of so many images.
_GAPS, _ASKED = 0.05, 8
_UNPAINTED = VOID - 1


@dataclass(frozen=True)
class NamedLabels:
    """The label of each name that is drawn, or None to pass it over, and that of all `unpainted` pixels.

    Pixels that edited shapes of two classes claim are void with `void_overlaps`, and otherwise an error.
    """

    labels: dict[str, int | None]
    unpainted: int
    description: str
    void_overlaps: bool = False


class AnnotationContents:
    """The names in the annotations of a data set.

    Attributes:
        drawn: The first file that draws each name.
        boxes: The first file in which each name has an object with only a box.
        lines: The first file in which each name has a line.
        orders: The lists of names that the files give.
        empty: The annotations that draw nothing.
        segments: Whether any are a scan's segments, around which the first class is the background.
    """

    def __init__(self, items: Sequence[Item]) -> None:
        self._items = items
        annotations = [item.annotation for item in items if item.annotation]
        self.drawn: dict[str, Path] = {}
        self.boxes: dict[str, Path] = {}
        self.lines: dict[str, Path] = {}
        self.orders: set[tuple[str, ...]] = set()
        self.empty: list[Annotation] = []
        self.titles: set[str] = set()
        remarks: dict[str, dict[Path, None]] = defaultdict(dict)
        self.segments = False
        # In the order of their files, so that each is read once.
        for annotation in progress_bar(sorted(annotations), desc="reading masks", unit="mask", delay=2):
            file = annotation.file
            self.titles.add(file.title)
            self.segments |= file.of_segments
            self.orders.add(file.names)
            self.boxes = dict.fromkeys(file.boxes, file.path) | self.boxes
            self.lines = dict.fromkeys(file.lines, file.path) | self.lines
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
            reserved = is_mark(name) or _key(name) in (_BACKGROUND, *VOID_NAMES)
            if not reserved or class_name(name) != name:
                found.setdefault(_key(name), printable(class_name(name)))
        if not found:
            raise InputError("the annotations name no class; draw some shapes, or add --classes")
        numbers = [number for number in map(integer, found) if number is not None]
        with about(f"the classes in {next(iter(self.drawn.values()), 'the annotations')}"):
            if len(numbers) == len(found):
                ids = sorted({0, *numbers} - {ignore, *USUAL_VOID})
                return ClassTable.of({id: f"class_{id}" if id else _BACKGROUND for id in ids})
            ids = [id for id in range(len(found) + 2) if id != ignore]
            return ClassTable.of(dict(zip(ids, [_BACKGROUND, *found.values()], strict=False)))

    def match(self, classes: ClassTable, ignore: int | None, label_map: LabelMap | None) -> NamedLabels:
        lookup = _Lookup(classes, ignore, label_map)
        background = lookup.stated_background()
        assumed = background is None and (len(classes) == 2 or self.segments or _is_unnamed(classes[0]))
        if assumed:
            background = 0
        labels: dict[str, int | None] = {IGNORE: VOID}
        unknown = []
        for name in self.drawn.keys() - {IGNORE}:
            label = lookup.label(name, background)
            # A body's outline that is mapped to the background must not hide the organs in it.
            dropped = label is not None and label == background and lookup.is_mapped(name)
            if is_mark(name, classes.names) or dropped:
                labels[name] = None
            elif label is None:
                unknown.append(name)
            else:
                labels[name] = label
        # Of two classes, the foreground takes a lone name if either has no real name.
        if len(classes) == 2 and background in (0, 1) and len(unknown) == 1:
            foreground = 1 - background
            unnamed = unknown == [FOREGROUND] or _is_unnamed(classes[foreground])
            if unnamed and foreground not in labels.values():
                labels[unknown.pop()] = foreground
        if unknown:
            raise self._refusal(sorted(unknown), classes)
        drawn = {label for name, label in labels.items() if _key(name) != _BACKGROUND}
        if background is None or (assumed and background in drawn):
            own = {label for name, label in labels.items() if not lookup.falls_to_rest(name)}
            self._check_rest_is_void(NamedLabels(labels, _UNPAINTED, "", void_overlaps=True), classes, own)
            background = VOID
        return self._described(labels, classes, background)

    def check_outlined(
        self, named: NamedLabels, classes: ClassTable, label_map: LabelMap | None, options: MaskOptions
    ) -> None:
        """A box does not show which pixels are its object's, nor does a line. Dropped names do not matter."""
        foreground = {*range(len(classes))} - {named.unpainted}
        for name, path in sorted(self.boxes.items()):
            if named.labels.get(name) in foreground and not options.fill_boxes:
                raise InputError(
                    f"{path} has objects of {_quoted([name])} with a box and no outline, as for detection; "
                    "export their outlines, or add --fill-boxes if they fill their boxes"
                )
        lookup = _Lookup(classes, options.ignore, label_map)
        for name, path in sorted(self.lines.items()):
            if named.labels.get(name, lookup.label(name, None)) in foreground and not options.skip_lines:
                raise InputError(
                    f"{path} has lines of {_quoted([name])}, which have no width, so their pixels would not "
                    "count as that class; turn them into polygons, or add --skip-lines"
                )

    def _check_rest_is_void(self, named: NamedLabels, classes: ClassTable, drawn: set[int | None]) -> None:
        """A class that no shape has could be all that lies between them. As void, that would hide errors."""
        undrawn = [label for label in range(len(classes)) if label not in drawn]
        if undrawn and not self._fill_their_images(named, classes):
            name, id = classes[undrawn[0]], classes.ids[undrawn[0]]
            raise InputError(
                f"no class is named background, and no shape is {_quoted(classes[at] for at in undrawn)}; "
                f"say what lies outside the shapes with --label-map background={id} if it is {name}, or "
                "--label-map background=void if its class is unknown"
            )

    def _fill_their_images(self, named: NamedLabels, classes: ClassTable) -> bool:
        unpainted = pixels = 0
        for item in self._items[:: -(-len(self._items) // _ASKED)]:
            assert item.annotation is not None
            with suppress(InputError), item.open() as image:  # a fault is reported when its turn comes
                reader = AnnotationReader(item.annotation, image, named, classes)
                for window in islice(image.blocks(), _ASKED):
                    labels = reader.read(window)
                    unpainted += int(np.count_nonzero(labels == named.unpainted))
                    pixels += int(np.count_nonzero(labels != VOID))
        return unpainted <= _GAPS * pixels

    def _described(self, labels: dict[str, int | None], classes: ClassTable, unpainted: int) -> NamedLabels:
        shown = sorted({*range(len(classes))} & {*labels.values()} - {unpainted})
        rest = "void" if unpainted == VOID else classes[unpainted]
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
            if len(unknown) > 1:
                fix += ", where * stands for all other names"
        return InputError(
            f"{path} has shapes of {_quoted(unknown)}, and the classes are {_quoted(classes.names)}; {fix}"
        )


class _Lookup:
    """The label of a name in a file: by --label-map, by a class's name, or by its id."""

    def __init__(self, classes: ClassTable, ignore: int | None, label_map: LabelMap | None) -> None:
        self._label_map = label_map or LabelMap({})
        self._by_id = dict.fromkeys(USUAL_VOID, VOID) | {id: label for label, id in enumerate(classes.ids)}
        if ignore is not None:
            self._by_id[ignore] = VOID
        self._by_name = {name: self._by_id[id] for name, id in zip(classes.names, classes.ids, strict=True)}
        self._by_key = dict.fromkeys(VOID_NAMES, VOID) | {_key(n): at for n, at in self._by_name.items()}

    def stated_background(self) -> int | None:
        """The label of all that is outside the shapes, if --label-map or a class's name gives it."""
        target = self._label_map.targets.get(_BACKGROUND, "keep")
        if target == "void":
            return VOID
        if target == "keep":
            return next((self._by_key[key] for key in _BACKGROUNDS if key in self._by_key), None)
        if int(target) not in self._by_id:
            raise InputError(f"--label-map gives the background the id {target}, which no class has")
        return self._by_id[int(target)]

    def label(self, name: str, background: int | None) -> int | None:
        """None for a name that is unknown."""
        target = self._target(name)
        if target == "void":
            return VOID
        if target != "keep":
            return self._by_id.get(int(target))
        if _key(name) == _BACKGROUND:
            return background
        own, number = self._of_class(name), integer(name)
        return self._by_id.get(number) if own is None and number is not None else own

    def is_mapped(self, name: str) -> bool:
        return self._target(name) not in ("keep", "void") and _key(name) != _BACKGROUND

    def falls_to_rest(self, name: str) -> bool:
        """Whether only the `*` of --label-map gives it a class."""
        return self._label_map.target_of_name(name, is_class=True) != self._target(name)

    def _of_class(self, name: str) -> int | None:
        return self._by_name.get(name, self._by_key.get(_key(name)))

    def _target(self, name: str) -> Target:
        is_class = self._of_class(name) is not None or _key(name) == _BACKGROUND
        return self._label_map.target_of_name(name, is_class=is_class)


class AnnotationReader:
    """Reads an annotation as a `MaskReader` reads a mask, on the grid of its image."""

    def __init__(
        self, annotation: Annotation, image: ImageSource, named: NamedLabels, classes: ClassTable
    ) -> None:
        self._file, self._shape, self._named, self._classes = annotation.file, image.shape, named, classes
        self._image = image.path
        dropped = {name for name, label in named.labels.items() if label is None}
        with reading(annotation.path):
            self._layers = self._file.without(dropped).layers(image, annotation.entry)

    def read(self, window: Window | None = None) -> np.ndarray:
        """int16 labels `(*spatial)`."""
        window, unpainted = self._bounded(window), self._named.unpainted
        labels = np.full([part.stop - part.start for part in window], unpainted, np.int16)
        for label, (_, inside, at, contested) in self._labelled(window):
            if len({self._named.labels[name] for name in contested}) == 1:  # both names are one class
                continue
            if contested and not self._named.void_overlaps:
                raise InputError(
                    f"in {self._file.path}, shapes of {_quoted(contested)} on {self._image.name} were both "
                    "edited and now overlap, and the file does not show which is the correction; erase the "
                    "overlap from one, or add --void-overlaps to leave those pixels out"
                )
            if not self._file.ordered and label != VOID:
                under = labels[at][inside]
                others = under[~np.isin(under, (label, unpainted, VOID))]
                if others.size:
                    raise InputError(
                        f"{self._classes[others[0]]} and {self._classes[label]} overlap in "
                        f"{self._file.path}; add --multilabel, or leave one out with --label-map"
                    )
            labels[at][inside] = label
        return labels

    def read_layers(self, window: Window | None = None) -> np.ndarray:
        """int16 `(K, *spatial)`: for each class 1, 0 or VOID. Only void and the background hide a class."""
        window, unpainted = self._bounded(window), self._named.unpainted
        layers = np.zeros([len(self._classes), *(part.stop - part.start for part in window)], np.int16)
        for label, (_, inside, at, contested) in self._labelled(window):
            if contested:
                continue
            part = layers[(slice(None), *at)]
            if label == VOID:
                part[:, inside] = VOID
                continue
            cleared = inside if label == unpainted else inside & (part[0] == VOID)
            part[:, cleared] = 0
            part[label, inside] = 1
        if unpainted != VOID:
            layers[unpainted] = np.where(layers[unpainted] == VOID, VOID, 0)
            layers[unpainted][~layers.any(axis=0)] = 1
        return layers

    def _bounded(self, window: Window | None) -> Window:
        pairs = zip(window or whole(self._shape), self._shape, strict=True)
        return tuple(slice(*part.indices(size)[:2]) for part, size in pairs)

    def _labelled(self, window: Window) -> Iterator[tuple[int, Layer]]:
        with reading(self._file.path):
            for layer in self._layers(window):
                if layer.name not in self._named.labels:
                    raise InputError(
                        f"{self._file.path} has changed since it was read; run the command again"
                    )
                label = self._named.labels[layer.name]
                if label is not None:
                    yield label, layer


def _key(name: str) -> str:
    """One spelling for a name, whatever its case, and for labelme's `_background_` and `__ignore__`."""
    return unicodedata.normalize("NFC", printable(class_name(name))).casefold().strip("_")


def _is_unnamed(name: str) -> bool:
    return name == FOREGROUND or name.removeprefix("class_").isdecimal()


def _quoted(names: Iterable[str]) -> str:
    return some([repr(name[:40]) for name in names], 8)
