"""Images and masks as a network takes them, opened ahead of its work."""

import math
from collections.abc import Callable, Generator, Sequence
from concurrent.futures import Future
from contextlib import ExitStack
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from seg_uncertainty.core.classes import VOID
from seg_uncertainty.core.display import display_range
from seg_uncertainty.core.errors import recording_warnings, warn
from seg_uncertainty.core.normalization import Normalization, match_channels
from seg_uncertainty.core.prediction import Block, mark_void
from seg_uncertainty.core.prefetch import prefetched
from seg_uncertainty.core.windows import Window, part_of, whole
from seg_uncertainty.data.formats.source import ImageSource, shown_bands
from seg_uncertainty.data.items import Item
from seg_uncertainty.data.masks import MaskDecoder
from seg_uncertainty.data.statistics import normalization_for

# Reflectances and resampled pixels overshoot 1 a little.
_UNSCALED = 10
# An image of up to this many values is normalised as it is opened.
_HELD_VALUES = 2**23
# A raster's range is taken from a copy with this longest side.
_REDUCED_SIDE = 1024


class Picture:
    """Any image as the second opinion sees it: its shown bands `(1, 3, *window)`, from 0 to 1.

    8-bit pictures stay as they are. Others are stretched, by one range for all of the image. No data is grey.
    """

    def __init__(self, source: ImageSource) -> None:
        self._source = source
        self.is_plain = source.dtype == np.uint8 and len(source.shape) == 2

    def __call__(self, window: Window) -> Tensor:
        pixels, valid = self._source.read(window)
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
    """An image, and its mask if there is a `decoder`, until `close`. Opening does what work it can ahead."""

    resampled: tuple[int, ...] | None = None

    def __init__(
        self, item: Item, normalization: Normalization, channels: int | None, decoder: MaskDecoder | None
    ) -> None:
        self.item, self._channels = item, channels
        self._pixels = self._labels = self._mask = None
        with recording_warnings({}) as self.warnings, ExitStack() as files:
            self.source = source = files.enter_context(item.open())
            self.shape, self.picture = source.shape, Picture(source)
            self._normalization = normalization_for(source, normalization, channels)
            if decoder is not None and item.mask is not None:
                self._mask = files.enter_context(decoder.open_for(item, source))
            self._open_more(files)
            small = math.prod(self.shape) * (channels or source.channels) <= _HELD_VALUES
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

    def seen(self, window: Window) -> Tensor:
        """The pixels as the model was given them, or as near to that as is known."""
        return self.read(window)

    def _open_more(self, files: ExitStack) -> None:
        """For a subclass, whose `_read` needs other files."""

    def _read(self, window: Window) -> Tensor:
        pixels, valid = self.source.read(window)
        _check_range(pixels, valid, self._normalization)
        if self._channels is not None:
            pixels = match_channels(pixels, self._channels, str(self.item.image))
        scaled = self._normalization.apply(pixels, valid)
        if valid is not None:
            scaled[~valid] = np.nan
        return torch.from_numpy(np.ascontiguousarray(np.moveaxis(scaled, -1, 0)))[None]

    def target(self, window: Window, classes: int = 0) -> Tensor | None:
        """The mask's labels `(1, *window)`. The decoder knows the classes."""
        if self._labels is not None:
            return part_of(self._labels, window)
        if self._mask is None:
            return None
        labels = self._mask.read(window).astype(np.int64, order="C")
        if (glass := self.source.glass(window)) is not None:
            np.copyto(labels, VOID, where=glass)
        return torch.from_numpy(labels)[None]

    def no_data(self, block: Block) -> Tensor:
        """A network predicts every pixel that has data."""
        return block.prediction.labels == VOID

    def close(self) -> None:
        self._files.close()


def _check_range(pixels: np.ndarray, valid: np.ndarray | None, normalization: Normalization) -> None:
    """Only 8-bit and 16-bit pixels have a full range to divide by. Others are taken to lie from 0 to 1."""
    if normalization.max_value is not None or pixels.dtype.name in ("uint8", "uint16"):
        return
    if (pixels > _UNSCALED).any(where=True if valid is None else valid[..., None]):
        warn(
            f"{pixels.dtype} images hold values above {_UNSCALED}, and the normalisation expects 0 to 1; "
            "give their full range, such as --max-value 255, or --max-value 1 if training left them so"
        )


def read_ahead(
    items: Sequence[Item], open_item: Callable[[Item], OpenItem], count: int = 1
) -> Generator[tuple[Item, Future[OpenItem]], None, None]:
    """Each item, while threads open the `count` after it. The caller closes what it is given."""
    return prefetched(open_item, items, count, threads=min(count, 4), discard=lambda image: image.close())
