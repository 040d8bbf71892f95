"""Going through the images: crops for the head to learn from, and others to test it on."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, closing
from dataclasses import dataclass, replace
from functools import partial

from torch import Tensor

from seg_uncertainty.core.errors import InputError
from seg_uncertainty.core.windows import Window
from seg_uncertainty.data.inputs import OpenItem
from seg_uncertainty.data.items import Item
from seg_uncertainty.inference.crops import CropReader, spread

_HELD_OUT = 10  # one in so many
_WINDOWS = 4096  # of one file that are looked at, at most


@dataclass(frozen=True)
class Crops:
    """The crops of some images. Of a single image, `part` takes the windows that belong here."""

    items: Sequence[Item]
    reader: CropReader
    open: Callable[[Item], OpenItem]
    guard: Callable[[Item], AbstractContextManager[None]]
    part: Callable[[list[Window]], list[Window]] = list

    def draw(self, count: int) -> Iterator[Tensor]:
        """Up to `count` different ones, shared evenly among the images. Those without data are left out."""
        items = spread(self.items, count)
        for done, item in enumerate(items):
            crops: list[Tensor] = []
            with self.guard(item), closing(self.open(item)) as image:
                for window in self.part(self.reader.windows(image, _WINDOWS)):
                    pixels, void = self.reader.pixels(image, window)
                    crops += [pixels] * (void is None or not void.all())
                    if len(crops) >= count // (len(items) - done):
                        break
            count -= len(crops)
            yield from crops


def split(crops: Crops) -> tuple[Crops, Crops]:
    """Those to learn from, and the last tenth: neighbouring frames or tiles would flatter the head."""
    if len(crops.items) == 1:
        return replace(crops, part=partial(_side, last=False)), replace(crops, part=partial(_side, last=True))
    held = math.ceil(len(crops.items) / _HELD_OUT)
    return replace(crops, items=crops.items[:-held]), replace(crops, items=crops.items[-held:])


def _side(windows: list[Window], *, last: bool) -> list[Window]:
    """The windows before a line across the image, or after it. Those that cross it go to neither."""
    axis = max(range(len(windows[0])), key=lambda axis: len({window[axis].start for window in windows}))
    starts = sorted({window[axis].start for window in windows})
    line = starts[-math.ceil(len(starts) / _HELD_OUT)]
    before = [window for window in windows if window[axis].stop <= line]
    if not before:
        raise InputError("one small image leaves none to test the head on; give more, or a smaller --tile")
    return [window for window in windows if window[axis].start >= line] if last else before
