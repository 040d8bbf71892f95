"""Images and masks as a network takes them, opened ahead of its work."""

import math
from collections.abc import Callable, Generator, Iterator, Sequence
from concurrent.futures import Future
from contextlib import ExitStack, suppress
from functools import cached_property
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from seg_uncertainty.core.classes import VOID
from seg_uncertainty.core.display import display_range
from seg_uncertainty.core.errors import InputError, recording_warnings
from seg_uncertainty.core.input_spec import InputSpec
from seg_uncertainty.core.normalization import match_channels
from seg_uncertainty.core.pixel_scale import (
    check_brightness,
    check_declared_scale,
    check_one_depth,
    check_pixels,
    has_fixed_scale,
)
from seg_uncertainty.core.prediction import Block, map_tensors, mark_void
from seg_uncertainty.core.prefetch import prefetched
from seg_uncertainty.core.windows import Window, part_of, whole
from seg_uncertainty.data.formats.source import ImageSource, Pixels, shown_bands
from seg_uncertainty.data.items import Item
from seg_uncertainty.data.masks import MaskDecoder
from seg_uncertainty.data.orientation import Turn, resampled_shape
from seg_uncertainty.data.statistics import normalization_for

# About so many images show the scale of a set, so many its peak, and so many blocks an image's.
_CHECKED, _MEASURED, _BLOCKS = 32, 8, 4
# An image of up to this many values is normalised as it is opened.
_HELD_VALUES = 2**23
# A raster's range is taken from a copy with this longest side.
_REDUCED_SIDE = 1024


class Picture:
    """Any image as the second opinion sees it: its shown bands `(1, 3, *window)`, from 0 to 1.

    8-bit pictures stay as they are. Others are stretched, by one range for all of the image. No data is grey.
    """

    def __init__(self, source: ImageSource, turn: Turn | None = None) -> None:
        self._source, self._turn = source, turn or Turn(source.shape)
        self.is_plain = source.dtype == np.uint8 and len(source.shape) == 2

    def __call__(self, window: Window) -> Tensor:
        pixels, valid = _read_turned(self._source, self._turn, window)
        low, high = self._range
        bands = pixels[..., shown_bands(self._source)].astype(np.float32)
        stretched = (bands - low) / np.where(high > low, high - low, 1)
        if valid is not None:
            stretched[~valid] = 0.5
        shown = torch.from_numpy(stretched.clip(0, 1).astype(np.float32, copy=False))
        return shown.expand(*shown.shape[:-1], 3).movedim(-1, 0)[None].contiguous()

    @cached_property
    def _range(self) -> tuple[np.ndarray, np.ndarray]:
        source = self._source
        if self.is_plain:
            return np.zeros((), np.float32), np.full((), 255, np.float32)
        if source.windowed:
            bands, valid = source.reduced(_REDUCED_SIDE)
        else:
            pixels, valid = source.read()
            bands = pixels[..., shown_bands(source)]
        if valid is None:
            valid = np.ones(bands.shape[:-1], bool)
        return display_range(bands.astype(np.float32, order="C"), valid, joint=source.channels == 3)


class OpenItem:
    """An image, and its mask if there is a `decoder`, until `close`. Opening does what work it can ahead.

    Its `shape` and all windows are as the network sees it: a scan is turned, and `as_stored` turns it back.
    """

    def __init__(self, item: Item, spec: InputSpec, decoder: MaskDecoder | None = None) -> None:
        self._problems = decoder.classes.problems if decoder else []
        item = item.read_for(spec)
        self.item, self._spec, self._channels = item, spec, spec.in_channels
        self._pixels = self._labels = self._mask = None
        with recording_warnings({}) as self.warnings, ExitStack() as files:
            self.source = source = files.enter_context(item.open())
            if item.stored_values is None:
                check_declared_scale(source.scaled_limit, spec, item.image)
            self.turn = Turn.of(
                source.shape, source.axis_codes if spec.orientation else None, spec.orientation
            )
            self.shape, self.picture = self.turn.shape, Picture(source, self.turn)
            self.resampled = None if spec.resize else resampled_shape(source, self.turn, spec.spacing)
            self._normalization = normalization_for(source, spec.scaling, self._channels)
            if decoder is not None and item.mask is not None:
                self._mask = files.enter_context(decoder.open_for(item, source))
            self._open_more(files)
            small = math.prod(self.shape) * (self._channels or source.channels) <= _HELD_VALUES
            if small and not source.full_shape:
                self._pixels, self._labels = self.read(whole(self.shape)), self.target(whole(self.shape))
            else:
                self.read((slice(0, 1),) * len(self.shape))  # decodes a file that is held whole
            self._files = files.pop_all()

    def read(self, window: Window) -> Tensor:
        """Normalised pixels `(1, C, *window)`, NaN where there is no data, or if all of it is glass."""
        if self._pixels is not None:
            return part_of(self._pixels, window)
        if (glass := self.source.glass(window)) is not None and glass.all():
            return torch.full((1, self._channels or self.source.channels, *glass.shape), torch.nan)
        return self._read(window)

    def without_glass(self, block: Block) -> Block:
        """Beside tissue the network sees the glass as it is, and only its results there are void."""
        glass = self.source.glass(block.window)
        void = None if glass is None else torch.from_numpy(glass)[None]
        return block._replace(prediction=mark_void(block.prediction, void))

    def fed(self, window: Window) -> Tensor:
        """The pixels as the model was given them, or as near to that as is known."""
        return self.read(window)

    def as_stored(self, block: Block) -> Block:
        """A block of results, with the axes of the file."""
        turn = self.turn
        if not turn.order:
            return block
        target = None if block.target is None else turn.undo(block.target)
        return Block(turn.stored_window(block.window), map_tensors(block.prediction, turn.undo), target)

    def seen(self, stored: Window) -> Tensor:
        """`fed`, for the window of a block that is `as_stored`."""
        return self.fed(self.turn.turned_window(stored))

    def _open_more(self, files: ExitStack) -> None:
        """For a subclass, whose `_read` needs other files."""

    def _read(self, window: Window) -> Tensor:
        pixels, valid = _read_turned(self.source, self.turn, window)
        check_pixels(pixels, valid, self._spec, self.item.image)
        if self._channels is not None:
            pixels = match_channels(pixels, self._channels, str(self.item.image))
        scaled = self._normalization.apply(pixels, valid)
        if valid is not None:
            scaled[~valid] = np.nan
        return torch.from_numpy(np.ascontiguousarray(np.moveaxis(scaled, -1, 0)))[None]

    def target(self, window: Window, classes: int = 0) -> Tensor | None:
        """The mask's labels `(problems, *window)`. The decoder knows the classes."""
        if self._labels is not None:
            return part_of(self._labels, window)
        if self._mask is None:
            return None
        stored = self._mask.read(self.turn.stored_window(window))
        labels = self.turn.apply(stored).astype(np.int64, order="C")
        if (glass := self.source.glass(window)) is not None:
            np.copyto(labels, VOID, where=glass)
        mask = torch.from_numpy(labels)[None]
        rows = [problem.labels(mask) for problem in self._problems]
        return torch.cat(rows) if len(rows) > 1 else mask

    def no_data(self, block: Block) -> Tensor:
        """A network predicts every pixel that has data."""
        return block.prediction.labels == VOID

    def close(self) -> None:
        self._files.close()


def _read_turned(source: ImageSource, turn: Turn, window: Window) -> Pixels:
    pixels, valid = source.read(turn.stored_window(window))
    return turn.apply(pixels), None if valid is None else turn.apply(valid)


def check_scale(items: Sequence[Item], spec: InputSpec) -> None:
    """Refuse a set of images whose pixels are on another scale than the network's.

    One dark image proves nothing, so a type of pixel passes as soon as any image of that type fits. The
    exception is a set in which some images fill 12 bits and the others 16.
    """
    items = [item.read_for(spec) for item in items]
    for source in _some_sources(items[:1]):
        check_declared_scale(source.scaled_limit, spec, source.path)
    if not has_fixed_scale(spec):
        return
    faults: dict[str, InputError] = {}
    fitting = {"uint8"} if spec.scaling.max_value is None else set()
    peaks: dict[Path, int] = {}
    for source in _some_sources(items):
        kind = np.dtype(source.dtype).name
        values = None if kind in fitting - {"uint16"} else _some_values(source)
        if values is None:
            continue
        if kind == "uint16":
            peaks[source.path] = int(values.max())
        try:
            check_pixels(values, None, spec, source.path)
            check_brightness(values, spec, source.path)
            fitting.add(kind)
        except InputError as fault:
            faults.setdefault(kind, fault)
    for kind in faults.keys() - fitting:
        raise faults[kind]
    if "uint16" in faults:
        check_one_depth(peaks, spec)


def typical_peak(items: Sequence[Item]) -> float | None:
    """The median of the largest raw magnitudes of some images. One of 8 bits counts as using them all."""
    peaks = []
    for source in _some_sources(items, _MEASURED):
        if source.dtype == np.uint8:
            peaks.append(255.0)
        elif (values := _some_values(source)) is not None:
            peaks.append(float(np.abs(values.astype(np.float32)).max()))
    return float(np.median(peaks)) if peaks else None


def _some_sources(items: Sequence[Item], count: int = _CHECKED) -> Iterator[ImageSource]:
    """Those that fail are named when their turn comes."""
    for item in items[:: max(1, len(items) // count)]:
        with recording_warnings({}), suppress(InputError, MemoryError), item.open() as source:
            yield source


def _some_values(source: ImageSource) -> np.ndarray | None:
    """`(N, C)` raw values of pixels with data, from a few blocks. None if they are all 0, or unreadable."""
    windows = list(source.blocks())
    parts = []
    with suppress(InputError, MemoryError):
        for window in windows[:: max(1, len(windows) // _BLOCKS)]:
            pixels, valid = source.read(window)
            parts.append(pixels.reshape(-1, pixels.shape[-1]) if valid is None else pixels[valid])
    return np.concatenate(parts) if any(part.any() for part in parts) else None


def read_ahead(
    items: Sequence[Item], open_item: Callable[[Item], OpenItem], count: int = 1
) -> Generator[tuple[Item, Future[OpenItem]], None, None]:
    """Each item, while threads open the `count` after it. The caller closes what it is given."""
    return prefetched(open_item, items, count, threads=min(count, 4), discard=lambda image: image.close())
