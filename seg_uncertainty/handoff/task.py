"""What is handed out of one chosen image or tile: labels to start from, marks, and its picture."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from scipy import ndimage

from seg_uncertainty.core.classes import VOID, ClassTable, LabelCode
from seg_uncertainty.core.errors import InputError, warn
from seg_uncertainty.core.windows import Window, overlap
from seg_uncertainty.data.annotations.source import IGNORE, exported_name
from seg_uncertainty.data.formats import ImageSource, extensions, files_of
from seg_uncertainty.data.listing import without_extension
from seg_uncertainty.handoff.choice import Candidate
from seg_uncertainty.handoff.doubt import Doubt, clear
from seg_uncertainty.results.by_class import result_folders
from seg_uncertainty.results.reader import Results
from seg_uncertainty.results.records import ImageRecord

_VOID = "void"
_MOST_MARKS, _LEAST_PIXELS = 20, 16


class Mark(NamedTuple):
    """The pixels that are `inside` it, in the box `at` of its task. Its `score` is their mean doubt."""

    at: Window
    inside: np.ndarray
    score: float
    note: str

    def pixels(self, shape: tuple[int, ...]) -> np.ndarray:
        whole = np.zeros(shape, bool)
        whole[self.at] = self.inside
        return whole


@dataclass(frozen=True)
class Task:
    """One image or tile to correct.

    Attributes:
        layers: Its labels, as channels of `classes`. Classes that may overlap have a layer each.
        geometry: That of the whole input.
    """

    results: Results
    chosen: Candidate
    classes: ClassTable
    background: int | None
    layers: list[np.ndarray]
    doubt: np.ndarray
    marks: list[Mark]
    geometry: Any

    @property
    def record(self) -> ImageRecord:
        return self.chosen.record

    @property
    def window(self) -> Window:
        return self.chosen.window

    @property
    def shape(self) -> tuple[int, ...]:
        return self.layers[0].shape

    @property
    def file_stem(self) -> str:
        """With the input's extension where it would also pair with a file beside that, such as a mask."""
        name, path = self.record.name, input_path(self.record)
        stem = without_extension(path.name)
        beside = {path.parent / (stem + ending) for ending in extensions()} - {path}
        if Path(name).name == stem and any(map(os.path.exists, beside)):
            return name + path.name.removeprefix(stem)
        return name

    def drawn(self) -> Iterator[tuple[int, np.ndarray]]:
        """Each class that is present, and its pixels. The background is what nobody paints."""
        unpainted = (VOID, self.background)
        for labels in self.layers:
            for channel in np.unique(labels).tolist():
                if channel not in unpainted:
                    yield channel, labels == channel

    def transform(self, to_map: Any) -> tuple[float, ...]:
        """The six numbers of an affine from the input's pixels, made to start from the window's."""
        shift = [[1, 0, self.window[1].start], [0, 1, self.window[0].start], [0, 0, 1]]
        return tuple((np.reshape(to_map, (3, 3))[:2] @ shift).ravel().tolist())

    @contextmanager
    def image(self) -> Iterator[ImageSource]:
        """The input, opened as the run opened it, but with its numbers as they are stored."""
        record = self.record
        item = self.results.find_input(record, trusting=True)
        if item is None:
            raise InputError(
                f"{record.file} is gone or has changed since its labels were made, and this export needs it; "
                "put it back, or run predict again"
            )
        with replace(item, stored_values=True).open() as source:
            if source.shape != record.shape:
                raise InputError(f"{item.image} no longer has the size of its labels; run predict again")
            yield source


class TaskMaker:
    """Makes the tasks of one result folder.

    Attributes:
        classes: As an export names them. An audit's have one more, for the void of its masks, which would
            otherwise come back as background.
    """

    def __init__(self, results: Results) -> None:
        self._results, self._doubt = results, Doubt(results)
        self._doubts_masks = results.run_record.subject == "masks"
        self._folders = _with_other_classes(results)
        classes = results.classes
        if len(self._folders) > 1:
            classes = ClassTable.of([classes[0], *(folder.classes[1] for folder in self._folders)])
        self._background = classes.background()
        self.classes = replace(classes, names=tuple(map(exported_name, classes)))
        self._void = VOID
        if self._doubts_masks and self._background is not None:
            self._void = len(classes)
            self.classes = _with_void(self.classes)

    def task(self, chosen: Candidate) -> Task:
        if self._doubts_masks:
            _check_masks_unchanged(chosen.record)
        layers = []
        for number, folder in enumerate(self._folders):
            record = chosen.record if folder is self._results else folder.record(chosen.name)
            with folder.open_labels(record, suggested=folder.has_suggestions) as saved:
                labels = LabelCode(folder.classes, None).decode(saved.read(chosen.window)[0][..., 0])
            labels[labels > 0] += number
            layers.append(labels)
        layers[0][layers[0] == VOID] = self._void
        doubt = self._doubt.window(chosen.record, chosen.window)
        marks = list(self._flagged_boxes(chosen, doubt))
        if not self._doubts_masks:
            marks += self._doubtful_patches(chosen, doubt)
        return Task(
            self._results, chosen, self.classes, self._background, layers, doubt, marks, saved.geometry
        )

    def _flagged_boxes(self, chosen: Candidate, doubt: np.ndarray) -> Iterator[Mark]:
        """Those that a person or an audit has flagged."""
        boxes = [(box, f"marked '{mark}'") for box, mark in chosen.review.flagged]
        if self._doubts_masks:
            judged = [*chosen.review.fine, *(box for box, _ in boxes)]
            names = self._results.classes.names
            boxes += [
                (error.window, f"{names[error.labelled]} in the mask, but likely {names[error.predicted]}")
                for error in chosen.record.label_errors or ()
                if error.labelled is not None and error.window not in judged
            ]
        for box, note in boxes:
            if shared := overlap(box, chosen.window):
                pairs = zip(shared, chosen.window, strict=True)
                at = tuple(slice(part.start - own.start, part.stop - own.start) for part, own in pairs)
                yield Mark(at, np.ones(doubt[at].shape, bool), _mean(doubt[at]), note)

    def _doubtful_patches(self, chosen: Candidate, doubt: np.ndarray) -> Iterator[Mark]:
        """The largest that are likely wrong."""
        # Smoothing drops the line of doubt along every outline, which would join all patches into one.
        smooth = ndimage.uniform_filter(doubt, 3)
        clear(smooth, chosen.window, chosen.review.fine)
        patches, _ = ndimage.label((smooth > self._doubt.level(doubt)) & (doubt > 0))
        sizes = np.bincount(patches.ravel())[1:]
        boxes = ndimage.find_objects(patches)
        for index in np.argsort(-sizes, kind="stable")[:_MOST_MARKS]:
            if sizes[index] >= _LEAST_PIXELS:
                at = boxes[index]
                inside = patches[at] == index + 1
                yield Mark(at, inside, _mean(doubt[at][inside]), "the network is likely wrong")


def input_path(record: ImageRecord) -> Path:
    return Path(record.inputs.images[0].path if record.inputs else record.file)


def _with_other_classes(results: Results) -> list[Results]:
    """Where classes overlap, each has a folder. Training would take those that an export lacks as absent."""
    if "output_index" not in results.run_record.identity:
        return [results]
    own = results.path.resolve()
    folders = result_folders(own.parent)
    if own in folders:
        return [results if folder == own else Results(folder) for folder in folders]
    warn(
        f"{results.path} lies apart from the results of the other classes, so this export has only "
        f"{results.classes[1]!r}; add the others before you train on all, or they count as absent"
    )
    return [results]


def _with_void(classes: ClassTable) -> ClassTable:
    name = IGNORE if _VOID in map(str.casefold, classes) else _VOID
    ids = (*classes.ids, max(classes.ids) + 1)
    return ClassTable((*classes, name), ids, (*classes.palette, (128, 128, 128)))


def _check_masks_unchanged(record: ImageRecord) -> None:
    """An audit's copy of a mask is what is exported, and it lacks whatever was corrected since."""
    for mask in record.inputs.masks if record.inputs else ():
        files = files_of(Path(mask.path))
        if not files or mask.content.matches(*files):
            continue
        # Without a checksum, a copy looks like an edit that kept the size.
        if mask.content.sha256 is None and sum(file.stat().st_size for file in files) == mask.content.size:
            warn(f"{mask.path} has another time than at the audit; if it has changed, run audit again")
            continue
        raise InputError(
            f"{mask.path} has changed since the audit, and the export would undo that; run audit again"
        )


def _mean(values: np.ndarray) -> float:
    return float(f"{values.mean(dtype=float):.3g}")
