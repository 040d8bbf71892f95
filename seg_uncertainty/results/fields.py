"""Gathering an input's blocks of results into one copy in memory, reduced where the input is large."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from seg_uncertainty.core.classes import VOID
from seg_uncertainty.core.windows import Window
from seg_uncertainty.data.formats.source import ImageSource, shown_bands
from seg_uncertainty.data.result_formats import ResultFormat
from seg_uncertainty.drawing.flat_view import FlatView, resize
from seg_uncertainty.drawing.overlay import backdrop

# The longest side of a raster's reduced copy.
RASTER_SIDE = 2048


@dataclass(frozen=True)
class Fields:
    """Results on a grid whose cells are `step` pixels a side.

    A cell's maps are the means of its valid pixels, or NaN; its labels are those of its first pixel.
    `shape` is that of the input.
    """

    shape: tuple[int, ...]
    step: int
    maps: dict[str, np.ndarray]
    labels: np.ndarray
    target: np.ndarray | None
    suggested: np.ndarray | None = None


def step_for(format: ResultFormat, shape: Sequence[int]) -> int:
    return math.ceil(max(shape) / RASTER_SIDE) if format.windowed else 1


class FieldCollector:
    """Builds `Fields` from disjoint blocks, in any order. It copies them, so their buffers may be reused."""

    def __init__(self, shape: Sequence[int], step: int) -> None:
        self._shape, self._step = tuple(shape), step
        self._grid = tuple(math.ceil(size / step) for size in shape)
        self._maps: dict[str, np.ndarray] = {}
        self._labels = np.full(self._grid, VOID, np.int16)
        self._others: dict[str, np.ndarray] = {}
        self._counts = np.zeros(self._grid if step > 1 else 0, np.float32)

    def add(
        self,
        window: Window,
        maps: Mapping[str, np.ndarray],
        labels: np.ndarray | None = None,
        target: np.ndarray | None = None,
        suggested: np.ndarray | None = None,
    ) -> None:
        step = self._step
        spans = [range(*part.indices(size)) for part, size in zip(window, self._shape, strict=True)]
        firsts = tuple(slice(-span.start % step, None, step) for span in spans)
        begun = tuple(slice(math.ceil(span.start / step), math.ceil(span.stop / step)) for span in spans)
        if labels is not None:
            self._labels[begun] = labels[firsts]
        for name, values in {"target": target, "suggested": suggested}.items():
            if values is not None:
                if name not in self._others:
                    self._others[name] = np.full(self._grid, VOID, np.int16)
                self._others[name][begun] = values[firsts]
        if not self._maps:
            self._maps = {name: np.zeros(self._grid, np.float32) for name in maps}
        if step == 1 or not maps:
            for name, values in maps.items():
                self._maps[name][window] = values
            return
        touched = tuple(slice(span.start // step, math.ceil(span.stop / step)) for span in spans)
        valid = ~np.isnan(next(iter(maps.values())))
        self._counts[touched] += self._cell_sums(valid.astype(np.float32), spans)
        for name, values in maps.items():
            self._maps[name][touched] += self._cell_sums(np.where(valid, values, 0), spans)

    def fields(self) -> Fields:
        """Call this once, after the last block."""
        if self._step > 1:
            with np.errstate(invalid="ignore"):
                for sums in self._maps.values():
                    sums /= self._counts
        return Fields(
            self._shape, self._step, self._maps, self._labels, *map(self._others.get, ("target", "suggested"))
        )

    def _cell_sums(self, values: np.ndarray, spans: Sequence[range]) -> np.ndarray:
        for axis, span in enumerate(spans):
            starts = np.arange(-(span.start % self._step), len(span), self._step).clip(0)
            values = np.add.reduceat(values, starts, axis=axis)
        return values


def flat_backdrop(source: ImageSource, view: FlatView) -> np.ndarray:
    """The input as 8-bit RGB, to lie under the flattened fields."""
    pixels, valid = source.reduced(RASTER_SIDE) if source.windowed else source.read()
    if not source.windowed and (source.bands or view.slices):
        pixels = pixels[..., shown_bands(source)]
    if not view.slices:
        return resize(backdrop(pixels, valid), view.flat_size)
    known = view.flatten(np.broadcast_to(True, source.shape) if valid is None else valid, False)
    return backdrop(view.flatten(pixels, 0), known, stretch=True, limits=view.limits)
