"""Crops of files as a network takes them: a few stand for a folder, so that its size costs no time."""

import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing, suppress

import numpy as np
from torch import Tensor

from seg_uncertainty.core.errors import InputError
from seg_uncertainty.core.resize_rule import Resize, sides_at
from seg_uncertainty.core.resizing import check_resizable, resize_images
from seg_uncertainty.core.windows import Window, evenly_spaced, part_of, whole
from seg_uncertainty.data.inputs import OpenItem
from seg_uncertainty.data.items import Item
from seg_uncertainty.inference.predictor import fill_missing
from seg_uncertainty.inference.tiled import for_each_axis

# Of the crops on which a network is checked, by its number of axes.
CROP_SIDE = {2: 256, 3: 64}
_LOOKS = 256  # the windows of one file that are read, at most
_IMAGES, _CROPS_OF_EACH = 4, 2


class CropReader:
    """For a network of `dims` axes. The crops' `sides` count after any resizing."""

    def __init__(self, dims: int, sides: tuple[int, ...], resize: Resize | None, seed: int) -> None:
        self.sides = for_each_axis("tile", sides, dims)
        self._resize, self._random = resize, np.random.default_rng(seed % 2**64)

    def windows(self, image: OpenItem, most: int = _LOOKS) -> list[Window]:
        """Some of those that cover the input, in random order. A 2D network takes a volume's slices."""
        dims, shape = len(self.sides), image.shape
        if len(shape) < dims:
            raise InputError(f"{image.item.image} is a 2D image, and the network takes 3D volumes")
        if self._resize:
            check_resizable(shape[:dims])
        sizes = (*sides_at(self._resize or shape[:dims], shape), *shape[dims:])
        axes = []
        for size, side in itertools.zip_longest(sizes, self.sides, fillvalue=1):
            starts = np.linspace(0, max(size - side, 0), math.ceil(size / side)).round().astype(int).tolist()
            axes.append([slice(start, min(start + side, size)) for start in starts])
        counts = [len(axis) for axis in axes]
        chosen = self._random.choice(math.prod(counts), min(math.prod(counts), most), replace=False)
        cells = zip(*np.unravel_index(chosen, counts), strict=True)
        return [tuple(axis[index] for axis, index in zip(axes, cell, strict=True)) for cell in cells]

    def pixels(self, image: OpenItem, window: Window) -> tuple[Tensor, Tensor | None]:
        """`(1, C, *spatial)`; and where the part of the file that was read has no data, or None."""
        pixels, void = fill_missing(self._flat(image.read(self._source(image, window)), window))
        if self._resize:
            pixels = part_of(resize_images(pixels, self._resize), window[: len(self.sides)])
        return pixels.clone(), void  # a view would keep the whole image alive

    def with_data(self, image: OpenItem, windows: Iterable[Window]) -> Iterator[Tensor]:
        """The pixels of each window that has any data."""
        for window in windows:
            pixels, void = self.pixels(image, window)
            if void is None or not void.all():
                yield pixels

    def _source(self, image: OpenItem, window: Window) -> Window:
        """What must be read of the file for a window."""
        dims = len(self.sides)
        return (*whole(image.shape[:dims]), *window[dims:]) if self._resize else window

    def _flat(self, values: Tensor, window: Window) -> Tensor:
        return values[..., 0] if len(window) > len(self.sides) else values


def some_crops(
    items: Sequence[Item], open_item: Callable[[Item], OpenItem], reader: CropReader
) -> Iterator[Tensor]:
    """A few that have data, from a few of the items."""
    for item in evenly_spaced(items, _IMAGES):
        crops: list[Tensor] = []
        with suppress(InputError, MemoryError), closing(open_item(item)) as image:
            crops.extend(itertools.islice(reader.with_data(image, reader.windows(image)), _CROPS_OF_EACH))
        yield from crops
