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
from seg_uncertainty.handoff.candidates import Candidate
from seg_uncertainty.handoff.doubt import Doubt, clear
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
    """The arrays cover `window` of the input. Labels are channels, and `geometry` is the whole input's."""

    results: Results
    chosen: Candidate
    record: ImageRecord
    window: Window
    classes: ClassTable
    background: int | None
    labels: np.ndarray
    doubt: np.ndarray
    marks: list[Mark]
    geometry: Any

    @classmethod
    def of(cls, results: Results, chosen: Candidate) -> "Task":
        record, window = chosen.record, chosen.window
        own, classes = results.classes, classes_of(results)
        with results.open_labels(record, suggested=results.has_suggestions) as saved:
            labels = LabelCode(own, None).decode(saved.read(window)[0][..., 0])
        if results.run_record.subject == "masks" and record.inputs:
            for mask in record.inputs.masks:
                files = files_of(Path(mask.path))
                if files and not mask.content.matches(*files):
                    warn(f"{mask.path} has changed since the audit, whose copy is exported; run audit again")
        if len(classes) > len(own):
            labels[labels == VOID] = len(own)
        doubt = Doubt(results).window(record, window)
        marks = list(_marks(results, chosen, window, doubt))
        return cls(
            results, chosen, record, window, classes, own.background(), labels, doubt, marks, saved.geometry
        )

    @property
    def file_stem(self) -> str:
        """With the input's extension where it would also pair with a file beside that, such as a mask."""
        name, path = (
            self.record.name,
            Path(self.record.inputs.images[0].path if self.record.inputs else self.record.file),
        )
        stem = without_extension(path.name)
        beside = {path.parent / (stem + ending) for ending in extensions()} - {path}
        shared = Path(name).name == stem and any(map(os.path.exists, beside))
        return name + path.name.removeprefix(stem) if shared else name

    def drawn(self) -> Iterator[tuple[int, np.ndarray]]:
        """Each class that is present, and its pixels. The background is what nobody paints."""
        for channel in np.unique(self.labels).tolist():
            if channel not in (VOID, self.background):
                yield channel, self.labels == channel

    def transform(self, to_map: Any) -> tuple[float, ...]:
        """The six numbers of an affine from the input's pixels, made to start from the window's."""
        shift = [[1, 0, self.window[1].start], [0, 1, self.window[0].start], [0, 0, 1]]
        return tuple((np.reshape(to_map, (3, 3))[:2] @ shift).ravel().tolist())

    @contextmanager
    def image(self) -> Iterator[ImageSource]:
        """The input, opened as the run opened it."""
        record = self.record
        item = self.results.find_input(record, trusting=True)
        if item is None:
            raise InputError(
                f"{record.file} is gone or has changed since its labels were made, and this export needs it; "
                "put it back, or run predict again"
            )
        with item.open() as source:
            if source.shape != record.shape:
                raise InputError(f"{item.image} no longer has the size of its labels; run predict again")
            yield source


def classes_of(results: Results) -> ClassTable:
    """With one more for an audited mask's void, where that would otherwise come back as background."""
    own = replace(results.classes, names=tuple(map(exported_name, results.classes)))
    if results.run_record.subject != "masks" or own.background() is None:
        return own
    name = IGNORE if _VOID in map(str.casefold, own) else _VOID
    return ClassTable((*own, name), (*own.ids, max(own.ids) + 1), (*own.palette, (128, 128, 128)))


def _marks(results: Results, chosen: Candidate, window: Window, doubt: np.ndarray) -> Iterator[Mark]:
    """The boxes that a person or an audit has flagged, then the largest patches that are likely wrong."""
    boxes = [(box, f"marked '{mark}'") for box, mark in chosen.review.flagged]
    if audited := results.run_record.subject == "masks":
        judged = [*chosen.review.fine, *(box for box, _ in boxes)]
        names = results.classes.names
        boxes += [
            (error.window, f"labelled {names[error.labelled]}, and likely {names[error.predicted]}")
            for error in chosen.record.label_errors or ()
            if error.labelled is not None and error.window not in judged
        ]
    for box, note in boxes:
        if shared := overlap(box, window):
            pairs = zip(shared, window, strict=True)
            at = tuple(slice(part.start - own.start, part.stop - own.start) for part, own in pairs)
            yield Mark(at, np.ones(doubt[at].shape, bool), _mean(doubt[at]), note)
    if audited:
        return
    # Smoothing drops the line of doubt along every outline, which would join all patches into one.
    smooth, level = ndimage.uniform_filter(doubt, 3), Doubt(results).level(doubt)
    clear(smooth, window, chosen.review.fine)
    patches, _ = ndimage.label((smooth > level) & (doubt > 0))
    sizes, places = np.bincount(patches.ravel())[1:], ndimage.find_objects(patches)
    for index in np.argsort(-sizes, kind="stable")[:_MOST_MARKS]:
        if sizes[index] >= _LEAST_PIXELS:
            inside = patches[at := places[index]] == index + 1
            yield Mark(at, inside, _mean(doubt[at][inside]), "the model is likely wrong")


def _mean(values: np.ndarray) -> float:
    return float(f"{values.mean(dtype=float):.3g}")
