"""The labelled crops that dropout is tried on."""

import math
from typing import NamedTuple

import torch.nn.functional as F
from torch import Tensor

from seg_uncertainty.core.classes import VOID
from seg_uncertainty.core.resize_rule import Resize, fixed_sides, sides_at
from seg_uncertainty.core.windows import Window, part_of
from seg_uncertainty.data.inputs import OpenItem
from seg_uncertainty.inference.crops import CropReader

_SIDE = {2: 224, 3: 64}
_FEWEST, _MOST = 8, 24
_PIXELS = _MOST * _SIDE[2] ** 2


class LabelledCrop(NamedTuple):
    image: Tensor  # `(1, C, *spatial)`, as the network takes it
    target: Tensor  # `(1, *spatial)`, channel indices or VOID


class LabelledCropReader(CropReader):
    """Cuts the labelled crops. An image that is resized stays whole, but for `tile`."""

    def __init__(self, dims: int, tile: tuple[int, ...], resize: Resize | None, seed: int) -> None:
        super().__init__(dims, tile or fixed_sides(resize) or (_SIDE[dims],), resize, seed)
        self.count = min(max(_PIXELS // math.prod(self.sides), _FEWEST), _MOST)

    def cut(self, image: OpenItem, count: int) -> list[LabelledCrop]:
        """Up to `count` crops with labels. Those of several classes come first, since structures are rare."""
        windows, plain = list[Window](), list[Window]()
        for window in self.windows(image):
            target = self._target(image, window)
            present = target[target != VOID].unique()
            if len(present) > 1:
                windows.append(window)
            elif len(present) == 1:
                plain.append(window)
            if len(windows) == count:
                break
        crops = (self._read(image, window) for window in sorted((windows + plain)[:count], key=_position))
        return [crop for crop in crops if (crop.target != VOID).any()]

    def _target(self, image: OpenItem, window: Window) -> Tensor:
        target = image.target(self._source(image, window))
        assert target is not None
        return self._flat(target, window)

    def _read(self, image: OpenItem, window: Window) -> LabelledCrop:
        pixels, void = self.pixels(image, window)
        target = self._target(image, window)
        target = target if void is None else target.masked_fill(void, VOID)
        if self._resize:
            sides = sides_at(self._resize, image.shape)
            target = F.interpolate(target[None].float(), sides, mode="nearest-exact")[0].long()
            target = part_of(target, window[: len(self.sides)])
        return LabelledCrop(pixels, target.clone())  # a view would keep the whole image alive


def _position(window: Window) -> list[int]:
    return [part.start for part in reversed(window)]
