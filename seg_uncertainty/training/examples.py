"""Image and mask pairs, read window by window through a cache of bounded size that spills to disk."""

import itertools
import math
import threading
from collections import OrderedDict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from seg_uncertainty.core.classes import VOID
from seg_uncertainty.core.console import note
from seg_uncertainty.core.windows import Window, whole
from seg_uncertainty.data.items import Item
from seg_uncertainty.data.masks import MaskDecoder
from seg_uncertainty.training.spill import Spill, Spilled

CACHE_BYTES = 2**29
# A raster up to this size is cached whole, like a picture. A larger one is read from disk for every crop.
_WHOLE_RASTER_BYTES = 2**25


@dataclass(frozen=True)
class Patch:
    """A window of a pair: raw `pixels (*spatial, C)`, and `labels` that are VOID outside any `valid`."""

    pixels: np.ndarray
    valid: np.ndarray | None
    labels: np.ndarray

    @property
    def nbytes(self) -> int:
        return self.pixels.nbytes + self.labels.nbytes + (0 if self.valid is None else self.valid.nbytes)

    def __getitem__(self, window: tuple[slice | int, ...]) -> "Patch":
        valid = None if self.valid is None else self.valid[window]
        return Patch(self.pixels[window], valid, self.labels[window])


class Examples:
    """The pairs of a data set. `read` may be called from several threads, and its arrays are shared.

    A pair is decoded once, unless both the cache and its share of the disk are full.
    """

    def __init__(self, items: Sequence[Item], decoder: MaskDecoder) -> None:
        self.items = items
        self._decoder = decoder
        self._cache: OrderedDict[int, Patch] = OrderedDict()
        self._room = CACHE_BYTES
        self._spill, self._spill_is_full = Spill(), False
        self._spilled: dict[int, tuple[Spilled, Spilled | None, Spilled]] = {}
        self._lock = threading.Lock()

    @property
    def in_memory(self) -> bool:
        """Whether every pair is in the cache. It says so only after each has been read."""
        return len(self._cache) == len(self.items)

    def read(self, index: int, window: Window) -> Patch:
        with self._lock:
            if index in self._cache:
                self._cache.move_to_end(index)
                return self._cache[index][window]
        if spilled := self._spilled.get(index):
            known = None if spilled[1] is None else spilled[1][window]
            return Patch(spilled[0][window], known, spilled[2][window])
        item = self.items[index]
        with item.open() as source, self._decoder.open_for(item, source) as mask:
            size = math.prod(source.shape) * source.channels * np.dtype(source.dtype).itemsize
            part = window if source.windowed and size > _WHOLE_RASTER_BYTES else None
            pixels, valid = source.read(part)
            labels = mask.read(part)
            if (glass := source.glass(part or whole(source.shape))) is not None:
                labels = np.where(glass, VOID, labels)
        patch = Patch(pixels, valid, labels if valid is None else np.where(valid, labels, VOID))
        if part is not None:
            return patch
        self._keep(index, patch)
        return patch[window]

    def _keep(self, index: int, patch: Patch) -> None:
        evicted = []
        with self._lock:
            if index not in self._cache:
                self._cache[index] = patch
                self._room -= patch.nbytes
            # The newest always stays, or a picture larger than the cache would be decoded for each window.
            while self._room < 0 and len(self._cache) > 1:
                evicted.append(self._cache.popitem(last=False))
                self._room += evicted[-1][1].nbytes
        for old in evicted:
            if old[0] not in self._spilled:
                self._put_on_disk(*old)

    def _put_on_disk(self, index: int, patch: Patch) -> None:
        add = partial(self._spill.add, volume=patch.labels.ndim == 3)
        pixels, valid = add(patch.pixels), None if patch.valid is None else add(patch.valid)
        # A spill that has refused one array refuses all later ones.
        if pixels and (labels := add(patch.labels)):
            self._spilled[index] = pixels, valid, labels
        elif not self._spill_is_full:
            self._spill_is_full = True
            note(
                "the temporary folder has no room for all decoded images, so some are decoded for each crop; "
                "set TMPDIR to a larger disk to train faster"
            )


def cover(shape: Sequence[int], sides: Sequence[int]) -> Iterator[Window]:
    """Disjoint windows of nearly equal size, at most `sides` long, that cover `shape`."""
    axes = []
    for size, side in zip(shape, sides, strict=True):
        count = math.ceil(size / side)
        edges = [size * part // count for part in range(count + 1)]
        axes.append([slice(start, stop) for start, stop in itertools.pairwise(edges)])
    return itertools.product(*axes)
