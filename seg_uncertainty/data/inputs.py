"""Opening an image and its mask as a network takes them, one image ahead of the sampling."""

import warnings
from collections.abc import Callable, Generator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack

import numpy as np
import torch
from torch import Tensor

from seg_uncertainty.checkpoints.checkpoint import Checkpoint
from seg_uncertainty.core.classes import VOID
from seg_uncertainty.core.errors import SegUncertaintyWarning
from seg_uncertainty.core.normalization import Normalization, match_channels
from seg_uncertainty.data.images import normalization_for, open_image
from seg_uncertainty.data.masks import MaskDecoder
from seg_uncertainty.data.pairing import Item
from seg_uncertainty.inference.pipeline import Block
from seg_uncertainty.inference.tiling import Window

# Reflectances and resampled pixels overshoot 1 a little.
_UNSCALED = 10


class OpenItem:
    """An image, and its mask if there is a `decoder`, until `close`. Use it from one thread at a time."""

    def __init__(self, item: Item, checkpoint: Checkpoint, decoder: MaskDecoder | None) -> None:
        self.item, self._channels = item, checkpoint.in_channels
        self._ready: tuple[Window, tuple[Tensor, Tensor | None]] | None = None
        self._ready_labels: tuple[Window, Tensor] | None = None
        with ExitStack() as files:
            self.source = files.enter_context(open_image(item.image))
            self._normalization = normalization_for(self.source, checkpoint.normalization, self._channels)
            self._mask = None
            if decoder is not None and item.mask is not None:
                self._mask = files.enter_context(decoder.open(item.mask, self.source.shape))
            self._files = files.pop_all()

    @property
    def has_mask(self) -> bool:
        return self._mask is not None

    def preload(self, window: Window) -> None:
        """Do the work of the first `read` and `target` now."""
        self._ready = window, self.read(window)
        if self.has_mask:
            self._ready_labels = window, self._labels(window)

    def read(self, window: Window) -> tuple[Tensor, Tensor | None]:
        """Normalised pixels `(1, C, *window)`, and which of them hold data."""
        ready, self._ready = self._ready, None
        if ready is not None and ready[0] == window:
            return ready[1]
        pixels, valid = self.source.read(window)
        _check_range(pixels, valid, self._normalization)
        if self._channels is not None:
            pixels = match_channels(pixels, self._channels, str(self.item.image))
        scaled = np.ascontiguousarray(np.moveaxis(self._normalization.apply(pixels, valid), -1, 0))
        return torch.from_numpy(scaled)[None], None if valid is None else torch.from_numpy(valid.copy())[None]

    def target(self, block: Block) -> Tensor | None:
        """The true labels `(1, *window)` beside a block, void where the image has no data."""
        if not self.has_mask:
            return None
        labels = self._labels(block.window).to(block.prediction.labels.device)
        return labels if block.valid is None else labels.masked_fill_(~block.valid, VOID)

    def close(self) -> None:
        self._files.close()

    def _labels(self, window: Window) -> Tensor:
        ready, self._ready_labels = self._ready_labels, None
        if ready is not None and ready[0] == window:
            return ready[1]
        assert self._mask is not None
        return torch.from_numpy(self._mask.read(window).astype(np.int64, order="C"))[None]


def _check_range(pixels: np.ndarray, valid: np.ndarray | None, normalization: Normalization) -> None:
    """Only 8-bit and 16-bit pixels have a full range to divide by. Others are taken to lie from 0 to 1."""
    if normalization.max_value is not None or pixels.dtype.name in ("uint8", "uint16"):
        return
    if (pixels > _UNSCALED).any(where=True if valid is None else valid[..., None]):
        warnings.warn(
            f"{pixels.dtype} images hold values above {_UNSCALED}, and the normalisation expects 0 to 1; "
            "give their full range, such as --max-value 255, or --max-value 1 if training left them so",
            SegUncertaintyWarning,
            stacklevel=2,
        )


def read_ahead(
    items: Sequence[Item], open_item: Callable[[Item], OpenItem]
) -> Generator[tuple[Item, Future[OpenItem]], None, None]:
    """Each item, while a thread opens the one after it. The caller closes what it is given."""
    with ThreadPoolExecutor(1, "reader") as reader:
        ahead = [reader.submit(open_item, item) for item in items[:1]]
        try:
            for index, item in enumerate(items, 1):
                ahead += [reader.submit(open_item, following) for following in items[index : index + 1]]
                yield item, ahead.pop(0)
        finally:
            for unused in ahead:
                if unused.exception() is None:
                    unused.result().close()
