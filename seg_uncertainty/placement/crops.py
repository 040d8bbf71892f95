"""A few labelled crops that stand for a folder, so that the time does not grow with it."""

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple, TypeVar

import numpy as np
import torch.nn.functional as F
from torch import Tensor

from seg_uncertainty.core.classes import VOID
from seg_uncertainty.core.errors import InputError
from seg_uncertainty.core.resizing import check_resizable, resize_images
from seg_uncertainty.core.windows import Window, part_of, whole
from seg_uncertainty.data.inputs import OpenItem
from seg_uncertainty.inference.layout import for_each_axis
from seg_uncertainty.inference.predictor import fill_missing

T = TypeVar("T")

_SIDE = {2: 224, 3: 64}
_FEWEST, _MOST = 8, 24
_PIXELS = _MOST * _SIDE[2] ** 2
_LOOKS = 256  # the windows of one mask that are read, at most


class Crop(NamedTuple):
    image: Tensor  # `(1, C, *spatial)`, as the network takes it
    target: Tensor  # `(1, *spatial)`, channel indices or VOID


def spread(values: Sequence[T], count: int) -> list[T]:
    """Up to `count` of them, evenly spaced and in order."""
    count = min(count, len(values))
    return [values[(2 * index + 1) * len(values) // (2 * count)] for index in range(count)]


class Cropper:
    """Cuts the crops for a network of `dims` axes. An image that is resized stays whole, but for `tile`."""

    def __init__(self, dims: int, tile: tuple[int, ...], resize: tuple[int, ...] | None, seed: int) -> None:
        self._sides = for_each_axis("tile", tile or resize or (_SIDE[dims],), dims)
        self._resize, self._random = resize, np.random.default_rng(seed % 2**64)
        self.count = min(max(_PIXELS // math.prod(self._sides), _FEWEST), _MOST)

    def cut(self, image: OpenItem, count: int) -> list[Crop]:
        """Up to `count` crops with labels. Those of several classes come first, since structures are rare."""
        dims = len(self._sides)
        if len(image.shape) < dims:
            raise InputError(f"{image.item.image} is a 2D image, and the network takes 3D volumes")
        if self._resize:
            check_resizable(image.shape[:dims])
        windows, plain = list[Window](), list[Window]()
        for window in self._windows(image.shape):
            target = self._target(image, window)
            if len(labels := target[target != VOID]):
                (plain if labels.min() == labels.max() else windows).append(window)
            if len(windows) == count:
                break
        crops = (self._read(image, window) for window in sorted((windows + plain)[:count], key=_position))
        return [crop for crop in crops if (crop.target != VOID).any()]

    def _windows(self, shape: tuple[int, ...]) -> list[Window]:
        """Some of those that cover the input, in random order. A 2D network takes a volume's slices."""
        sizes = (*(self._resize or shape[: len(self._sides)]), *shape[len(self._sides) :])
        axes = []
        for size, side in itertools.zip_longest(sizes, self._sides, fillvalue=1):
            starts = np.linspace(0, max(size - side, 0), math.ceil(size / side)).round().astype(int).tolist()
            axes.append([slice(start, min(start + side, size)) for start in starts])
        counts = [len(axis) for axis in axes]
        chosen = self._random.choice(math.prod(counts), min(math.prod(counts), _LOOKS), replace=False)
        cells = zip(*np.unravel_index(chosen, counts), strict=True)
        return [tuple(axis[index] for axis, index in zip(axes, cell, strict=True)) for cell in cells]

    def _source(self, image: OpenItem, window: Window) -> Window:
        """What must be read of the file for a window."""
        dims = len(self._sides)
        return (*whole(image.shape[:dims]), *window[dims:]) if self._resize else window

    def _flat(self, values: Tensor, window: Window) -> Tensor:
        return values[..., 0] if len(window) > len(self._sides) else values

    def _target(self, image: OpenItem, window: Window) -> Tensor:
        target = image.target(self._source(image, window))
        assert target is not None
        return self._flat(target, window)

    def _read(self, image: OpenItem, window: Window) -> Crop:
        pixels, void = fill_missing(self._flat(image.read(self._source(image, window)), window))
        target = self._target(image, window)
        target = target if void is None else target.masked_fill(void, VOID)
        if self._resize:
            inside = window[: len(self._sides)]
            pixels = part_of(resize_images(pixels, self._resize), inside)
            target = F.interpolate(target[None].float(), self._resize, mode="nearest-exact")[0].long()
            target = part_of(target, inside)
        return Crop(pixels.clone(), target.clone())  # a view would keep the whole image alive


def _position(window: Window) -> list[int]:
    return [part.start for part in reversed(window)]
