"""A teacher's suggestions as the labels of training, beside the true masks of any references."""

from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np
import torch

from seg_uncertainty.calibration.expected import true_counts
from seg_uncertainty.core.class_map import ClassMap
from seg_uncertainty.core.classes import VOID, LabelCode
from seg_uncertainty.core.errors import InputError
from seg_uncertainty.core.windows import Window, evenly_spaced, relative, whole, widened
from seg_uncertainty.data.formats import ImageSource
from seg_uncertainty.data.items import Item
from seg_uncertainty.data.masks import MaskDecoder
from seg_uncertainty.findings.pieces import blocks_of
from seg_uncertainty.metrics.counts import folder_figures
from seg_uncertainty.results.reader import Results
from seg_uncertainty.training.dataset import Labelled
from seg_uncertainty.training.examples import LabelReader

# The first weights keep only this share once the mIoU between labels and suggestions is so far below 1.
LEAST_KEPT, _FULL_CHANGE = 0.2, 0.1
_COMPARED = 200
# Where a teacher that had no masks or answers moves an outline, this many pixels of the move are undone.
_OUTLINE_REACH = 2


@dataclass(frozen=True)
class ReferenceSet:
    """Labelled images that the network should go on getting right."""

    items: list[Item]
    decoder: MaskDecoder


def training_set(
    teacher: Results,
    names: Collection[str],
    ignore: int | None,
    references: ReferenceSet | None = None,
    class_map: ClassMap | None = None,
) -> Labelled:
    """The teacher's inputs of these names, and at most as many references."""
    items = []
    for record in sorted(teacher.records(), key=lambda record: record.name):
        if record.name in names:
            if (item := teacher.find_input(record)) is None:
                raise InputError(f"{record.file} changed while it was in use; add --overwrite to start again")
            items.append(item)
    if not items:
        raise InputError(
            f"no image is left to learn from; {teacher.path / 'run.json'} lists those that failed"
        )
    if references:
        items += evenly_spaced(references.items, len(items))
    return Labelled(items, _Suggestions(teacher, ignore, references, class_map), class_map)


def share_to_keep(teacher: Results) -> float:
    """Of the first weights. Training always costs some of what a network knew, so it must be worth that.

    The less the teacher's suggestions differ from the network's labels, the more is kept.
    """
    code, classes = LabelCode(teacher.classes, None), len(teacher.classes)
    counts = torch.zeros(3, classes, dtype=torch.float64)
    for record in evenly_spaced(sorted(teacher.records(), key=lambda record: record.name), _COMPARED):
        with teacher.open_labels(record) as own, teacher.open_labels(record, suggested=True) as suggested:
            for block in blocks_of(own.shape):
                before, after = (_Saved(each, code).read(block) for each in (own, suggested))
                counts += true_counts(torch.tensor(before).long(), torch.tensor(after).long(), classes)
    change = 1 - float(np.nan_to_num(folder_figures(counts.numpy())[1], nan=1))
    return round(1 - (1 - LEAST_KEPT) * min(change / _FULL_CHANGE, 1), 2)


class _Suggestions:
    """A `Decoder` for which an item with no mask has the teacher's labels."""

    def __init__(
        self,
        teacher: Results,
        ignore: int | None,
        references: ReferenceSet | None,
        class_map: ClassMap | None,
    ) -> None:
        self._teacher, self._references = teacher, references
        self.classes = teacher.classes
        self.ignore = ignore
        self._code = LabelCode(self.classes, None)
        # A class that no output goes into cannot be learnt.
        groups = class_map.groups if class_map else []
        self._unlearnable = [label for label, outputs in enumerate(groups) if not outputs]

    @contextmanager
    def open_for(self, item: Item, image: ImageSource) -> Iterator[LabelReader]:
        if self._references and item.mask:
            with self._references.decoder.open_for(item, image) as mask:
                yield _Learnable(mask, self._unlearnable)
        else:
            teacher, record = self._teacher, self._teacher.record(item.name)
            with teacher.open_labels(record) as own, teacher.open_labels(record, suggested=True) as suggested:
                labels: LabelReader = _Saved(suggested, self._code)
                if "error_probability" not in record.maps:  # neither masks nor answers have taught
                    labels = _WithOwnOutlines(_Saved(own, self._code), labels)
                yield _Learnable(labels, self._unlearnable)


@dataclass(frozen=True)
class _Saved:
    source: ImageSource
    code: LabelCode

    def read(self, window: Window | None = None) -> np.ndarray:
        return self.code.decode(self.source.read(window)[0][..., 0])


@dataclass(frozen=True)
class _WithOwnOutlines:
    """The suggestions, but the network's own label wherever that is suggested for a pixel nearby.

    A teacher that learnt only from the network cannot know where an outline truly runs, and its smoothing
    wears small objects away. A network that was taught that would draw them too small.
    """

    own: _Saved
    suggested: LabelReader

    def read(self, window: Window | None = None) -> np.ndarray:
        shape = self.own.source.shape
        window = window or whole(shape)
        around = widened(window, _OUTLINE_REACH, shape)
        own, suggested = self.own.read(around), self.suggested.read(around)
        padded = np.pad(suggested, [(_OUTLINE_REACH,) * 2] * 2 + [(0, 0)] * (own.ndim - 2), mode="edge")
        is_near = np.zeros(own.shape, bool)
        for top, left in np.ndindex(2 * _OUTLINE_REACH + 1, 2 * _OUTLINE_REACH + 1):
            is_near |= padded[top : top + own.shape[0], left : left + own.shape[1]] == own
        return np.where(is_near, own, suggested)[relative(window, around)]


@dataclass(frozen=True)
class _Learnable:
    inner: LabelReader
    left_out: list[int]

    def read(self, window: Window | None = None) -> np.ndarray:
        labels = self.inner.read(window)
        return np.where(np.isin(labels, self.left_out), VOID, labels)
