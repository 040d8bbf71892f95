"""A teacher's suggestions as the labels of training, beside the true masks of any references."""

from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np
import torch

from seg_uncertainty.adaptation.outlines import REACH, EdgeStrengths, with_own_outlines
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
from seg_uncertainty.results.records import ImageRecord
from seg_uncertainty.training.dataset import Labelled
from seg_uncertainty.training.examples import LabelReader

# The first weights keep only this share once the mIoU between labels and suggestions is so far below 1.
LEAST_KEPT, _FULL_CHANGE = 0.2, 0.1
# The inputs that show how the teacher differs from the network, and the blocks of each.
_COMPARED, _BLOCKS = 200, 8


@dataclass(frozen=True)
class ReferenceSet:
    """Labelled images that the network should go on getting right."""

    items: list[Item]
    decoder: MaskDecoder


class Teacher:
    """The labels that a network is to learn, from a result folder with suggestions."""

    def __init__(self, results: Results) -> None:
        self.results = results
        self._code = LabelCode(results.classes, None)
        self._compared = evenly_spaced(sorted(results.records(), key=lambda record: record.name), _COMPARED)
        # Only a teacher that had masks or answers gives that map.
        is_self_taught = "error_probability" not in results.run_record.maps
        self._drawn_too_large = self._edge_strengths().drawn_too_large() if is_self_taught else None

    @contextmanager
    def labels(self, record: ImageRecord) -> Iterator[LabelReader]:
        with self._saved(record) as own, self._saved(record, suggested=True) as suggested:
            if self._drawn_too_large is None:
                yield suggested
            else:
                yield _WithOwnOutlines(own, suggested, self._drawn_too_large)

    def share_to_keep(self) -> float:
        """Of the first weights. Training always costs some of what a network knew, so it must be worth that.

        The less the teacher's labels differ from the network's, the more is kept.
        """
        change = 1 - self.miou_of(self.results)
        return round(1 - (1 - LEAST_KEPT) * min(change / _FULL_CHANGE, 1), 2)

    def miou_of(self, network: Results) -> float:
        """Of a network's labels for the same inputs, with the teacher's taken as true."""
        classes = len(self.results.classes)
        counts = torch.zeros(3, classes, dtype=torch.float64)
        records = {record.name: record for record in network.records()}
        for record in (each for each in self._compared if each.name in records):
            with network.open_labels(records[record.name]) as source, self.labels(record) as taught:
                own = _Saved(source, self._code)
                for block in _compared_blocks(record):
                    before, after = (torch.tensor(each.read(block)).long() for each in (own, taught))
                    counts += true_counts(before, after, classes)
        return float(np.nan_to_num(folder_figures(counts.numpy())[1], nan=1))

    def input_of(self, record: ImageRecord) -> Item:
        if (item := self.results.find_input(record)) is None:
            raise InputError(f"{record.file} changed while it was in use; add --overwrite to start again")
        return item

    def _edge_strengths(self) -> EdgeStrengths:
        strengths = EdgeStrengths(len(self.results.classes))
        for record in self._compared:
            with self._saved(record) as own, self.input_of(record).open() as image:
                for block in _compared_blocks(record):
                    strengths.add(own.read(block), image.read(block)[0])
        return strengths

    @contextmanager
    def _saved(self, record: ImageRecord, *, suggested: bool = False) -> Iterator["_Saved"]:
        with self.results.open_labels(record, suggested=suggested) as source:
            yield _Saved(source, self._code)


def _compared_blocks(record: ImageRecord) -> list[Window]:
    return evenly_spaced(list(blocks_of(record.shape)), _BLOCKS)


def training_set(
    teacher: Teacher,
    names: Collection[str],
    ignore: int | None,
    references: ReferenceSet | None = None,
    class_map: ClassMap | None = None,
) -> Labelled:
    """The teacher's inputs of these names, and at most as many references."""
    records = sorted(teacher.results.records(), key=lambda record: record.name)
    items = [teacher.input_of(record) for record in records if record.name in names]
    if not items:
        listing = teacher.results.path / "run.json"
        raise InputError(f"no image is left to learn from; {listing} lists those that failed")
    if references:
        items += evenly_spaced(references.items, len(items))
    return Labelled(items, _Suggestions(teacher, ignore, references, class_map), class_map)


class _Suggestions:
    """A `Decoder` for which an item with no mask has the teacher's labels."""

    def __init__(
        self,
        teacher: Teacher,
        ignore: int | None,
        references: ReferenceSet | None,
        class_map: ClassMap | None,
    ) -> None:
        self._teacher, self._references = teacher, references
        self.classes = teacher.results.classes
        self.ignore = ignore
        # A class that no output goes into cannot be learnt.
        groups = class_map.groups if class_map else []
        self._unlearnable = [label for label, outputs in enumerate(groups) if not outputs]

    @contextmanager
    def open_for(self, item: Item, image: ImageSource) -> Iterator[LabelReader]:
        if self._references and item.mask:
            with self._references.decoder.open_for(item, image) as mask:
                yield _Learnable(mask, self._unlearnable)
        else:
            with self._teacher.labels(self._teacher.results.record(item.name)) as labels:
                yield _Learnable(labels, self._unlearnable)


@dataclass(frozen=True)
class _Saved:
    source: ImageSource
    code: LabelCode

    def read(self, window: Window | None = None) -> np.ndarray:
        return self.code.decode(self.source.read(window)[0][..., 0])


@dataclass(frozen=True)
class _WithOwnOutlines:
    own: _Saved
    suggested: _Saved
    drawn_too_large: np.ndarray

    def read(self, window: Window | None = None) -> np.ndarray:
        shape = self.own.source.shape
        window = window or whole(shape)
        around = widened(window, REACH, shape)
        labels = with_own_outlines(self.own.read(around), self.suggested.read(around), self.drawn_too_large)
        return labels[relative(window, around)]


@dataclass(frozen=True)
class _Learnable:
    inner: LabelReader
    left_out: list[int]

    def read(self, window: Window | None = None) -> np.ndarray:
        labels = self.inner.read(window)
        return np.where(np.isin(labels, self.left_out), VOID, labels)
