"""One pass over the training data, before the first step. It also finds bad files while that is cheap."""

import zlib
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np

from seg_uncertainty.core.classes import VOID, Problem
from seg_uncertainty.core.console import progress_bar
from seg_uncertainty.core.errors import InputError
from seg_uncertainty.core.input_spec import Spacing
from seg_uncertainty.core.normalization import Normalization, match_channels
from seg_uncertainty.core.windows import Window
from seg_uncertainty.data.items import Item, check_tissue
from seg_uncertainty.data.orientation import Turn, spacing_of
from seg_uncertainty.data.statistics import ChannelStatistics
from seg_uncertainty.training.examples import Examples, cover

# The least and the most for one class.
_ANCHORS = (2**9, 2**14)
_BLOCK_VALUES = 2**22


@dataclass(frozen=True)
class Layout:
    """What the headers say about a data set, once its scans are turned to the `orientation`."""

    turns: list[Turn]
    channels: int
    dtypes: frozenset[str]
    orientation: tuple[str, ...]
    spacing: Spacing  # empty unless every scan states its own
    slides: Mapping[float | None, Path]  # one for each µm per pixel

    @cached_property
    def shapes(self) -> list[tuple[int, ...]]:
        return [turn.shape for turn in self.turns]

    @property
    def volumes(self) -> bool:
        return len(self.shapes[0]) == 3


def read_layout(items: Sequence[Item], orientation: tuple[str, ...] | None) -> Layout:
    """Without an `orientation`, scans are turned to the one that most of them have."""
    shapes: list[tuple[int, ...]] = []
    channels: Counter[int] = Counter()
    dtypes, slides, codes, spacings = set(), {}, [], []
    for item in progress_bar(items, desc="listing", unit="image", delay=2):
        with item.open() as source:
            check_tissue(source)
            shapes.append(tuple(source.shape))
            channels[source.channels] += 1
            dtypes.add(np.dtype(source.dtype).name)
            codes.append(source.axis_codes)
            spacings.append(spacing_of(source))
            if source.full_shape:
                slides[source.mpp] = item.image
        if len(shapes[-1]) != len(shapes[0]):
            raise InputError(
                f"{item.image} and {items[0].image} are not both volumes; train on one kind at a time"
            )
    if orientation is None:
        orientation = tuple(code for code, _ in Counter(filter(None, codes)).most_common(1))
    turns = [Turn.of(shape, own, orientation) for shape, own in zip(shapes, codes, strict=True)]
    stated = [turn.reordered(own) for turn, own in zip(turns, spacings, strict=True) if own]
    spacing = tuple((min(axis), max(axis)) for axis in zip(*stated, strict=True)) if all(spacings) else ()
    # Grey pictures among colour ones become colour. Any other odd file is named when it is read.
    common = 3 if channels.keys() == {1, 3} else channels.most_common(1)[0][0]
    return Layout(turns, common, frozenset(dtypes), orientation, spacing, slides)


class SplitStatistics:
    """Statistics of a data set, of a size that does not depend on it.

    Attributes:
        pixels: `(K,)`, the labelled pixels of each class.
        pixels_where_present: `(K,)`, the labelled pixels of the images that hold the class.
        anchors: For each class present, rows `(image, *position)`: a uniform sample of its pixels.
            There are about `crops` in all, so that a long run does not keep returning to the same ones.
        checksum: Of all pixels and labels, so that a run is never resumed on other data.

    Overlapping classes are a problem each. Their K counts each one's background and class in turn.
    """

    def __init__(
        self,
        examples: Examples,
        layout: Layout,
        problems: Sequence[Problem],
        channels: int,
        crops: int = 0,
    ) -> None:
        self.problems = len(problems)
        num_classes = sum(len(problem.classes) for problem in problems)
        self._capacity = int(np.clip(crops // num_classes, *_ANCHORS))
        self.pixels = np.zeros(num_classes, np.int64)
        self.pixels_where_present = np.zeros(num_classes, np.int64)
        self.anchors: dict[int, np.ndarray] = {}
        self.checksum = 0
        self._keys: dict[int, np.ndarray] = {}
        self._random = np.random.default_rng(0)
        self._statistics = ChannelStatistics(channels)
        for index, shape in enumerate(progress_bar(layout.shapes, desc="reading", unit="image", delay=2)):
            side = int((_BLOCK_VALUES / channels) ** (1 / len(shape)))
            counts = np.zeros(num_classes, np.int64)
            for window in cover(shape, [side] * len(shape)):
                patch = examples.read(index, window)
                pixels = match_channels(patch.pixels, channels, str(examples.items[index].image))
                self._add_pixels(pixels.reshape(-1, channels) if patch.valid is None else pixels[patch.valid])
                for number, problem in enumerate(problems):
                    labels = problem.labels(patch.labels)
                    counts += self._add_labels(labels + 2 * number * (labels != VOID), index, window)
            self.pixels += counts
            self.pixels_where_present += counts.sum() * (counts > 0)

    def standardization(self, max_value: float) -> Normalization:
        return self._statistics.standardization(max_value)

    def _add_pixels(self, values: np.ndarray) -> None:
        self.checksum = zlib.crc32(values.tobytes(), self.checksum)
        self._statistics.add(values)

    def _add_labels(self, labels: np.ndarray, index: int, window: Window) -> np.ndarray:
        flat = labels.astype(np.int16).ravel()
        self.checksum = zlib.crc32(flat.tobytes(), self.checksum)
        counts = np.bincount(flat - VOID, minlength=len(self.pixels) + 1)
        order = np.argsort(flat, kind="stable")
        ends = np.cumsum(counts)
        for label in np.flatnonzero(counts[1:]).tolist():
            # Every pixel gets a random key and the smallest keys are kept: a reservoir sample.
            keys = self._random.random(counts[label + 1])
            held = self._keys.get(label, np.empty(0))
            hopeful = keys < (held[-1] if len(held) == self._capacity else 1)
            if not hopeful.any():
                continue
            offsets = np.unravel_index(order[ends[label] : ends[label + 1]][hopeful], labels.shape)
            positions = [offset + axis.start for offset, axis in zip(offsets, window, strict=True)]
            rows = np.column_stack([np.full(hopeful.sum(), index), *positions])
            keys = np.concatenate([held, keys[hopeful]])
            kept = np.argsort(keys)[: self._capacity]
            self._keys[label] = keys[kept]
            self.anchors[label] = np.concatenate([self.anchors.get(label, rows[:0]), rows])[kept]
        return counts[1:]
