"""Any image as a colour picture, as the second opinion sees it."""

from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from seg_uncertainty.core.display import display_range
from seg_uncertainty.core.windows import Window
from seg_uncertainty.data.formats.source import ImageSource, shown_bands

_REDUCED_SIDE = 1024


class Picture:
    """Reads an image's shown bands as `(1, 3, *window)` from 0 to 1, with mid grey for no data.

    8-bit pictures stay as they are. Others are stretched, by one range for all of the image.
    """

    def __init__(self, source: ImageSource) -> None:
        self._source = source
        self.is_plain = source.dtype == np.uint8 and len(source.shape) == 2

    def __call__(self, window: Window) -> Tensor:
        (pixels, valid), (low, high) = self._source.read(window), self._range
        shown = (pixels[..., shown_bands(self._source)].astype(np.float32) - low) / np.where(
            high > low, high - low, 1
        )
        if valid is not None:
            shown[~valid] = 0.5
        shown = torch.from_numpy(shown.clip(0, 1).astype(np.float32, copy=False))
        return shown.expand(*shown.shape[:-1], 3).movedim(-1, 0)[None].contiguous()

    @cached_property
    def _range(self) -> tuple[np.ndarray, np.ndarray]:
        source = self._source
        if self.is_plain:
            return np.zeros((), np.float32), np.full((), 255, np.float32)
        pixels, valid = source.reduced(_REDUCED_SIDE) if source.windowed else source.read()
        shown = (pixels if source.windowed else pixels[..., shown_bands(source)]).astype(
            np.float32, order="C"
        )
        return display_range(
            shown, np.ones(shown.shape[:-1], bool) if valid is None else valid, joint=source.channels == 3
        )
