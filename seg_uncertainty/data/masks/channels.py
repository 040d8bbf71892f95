"""A mask with a channel for each class."""

from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from seg_uncertainty.core.classes import VOID
from seg_uncertainty.core.errors import InputError, warn
from seg_uncertainty.core.windows import Window
from seg_uncertainty.data.formats.picture import PictureSource
from seg_uncertainty.data.formats.source import ImageSource, Pixels, format_shape
from seg_uncertainty.data.resampling import is_reduction, resampled
from seg_uncertainty.data.saved.arrays import ORDERS, SavedArray, channels_in, distinct_orders, open_saved

_REMEDY = (
    "--multilabel needs a TIFF or NIfTI with a channel for each class, or --classes with the mask values "
    'of each, in a JSON file such as {"labels": {"background": 0, "organ": [1, 2], "tumour": [2]}}'
)
_PICTURES = "; if its red, green and blue are the classes, add --mask-encoding binary"


@dataclass(frozen=True)
class ChannelMask:
    """An open file of `count` channels, for an image of this `shape`. A slide's has a `plane` of its own."""

    array: SavedArray
    shape: tuple[int, ...]
    plane: tuple[int, ...]
    order: str
    count: int

    def values(self, window: Window) -> np.ndarray:
        """float32 `(K, *window)`, with NaN for no data."""

        def read(part: Window) -> Pixels:
            return np.moveaxis(self.array.read(part, self.plane, self.order), 0, -1), None

        values = np.moveaxis(resampled(read, self.plane, self.shape, window, average=False)[0], -1, 0)
        return np.broadcast_to(values, (self.count, *values.shape[1:]))  # a grey picture comes as one

    def layers(self, window: Window, inside: int, ignore: int | None) -> np.ndarray:
        """`(K, *window)`: 1 at the value `inside`, 0 at 0, and VOID."""
        values, path, source = self.values(window), self.array.path, self.array.source
        if source and source.nodata in (0, inside):
            values = np.nan_to_num(values, nan=source.nodata)
        layers = np.select([values == inside, values == 0], [np.int8(1), np.int8(0)], np.int8(VOID))
        others = {*np.unique(values[(layers == VOID) & ~np.isnan(values)]).tolist()} - {ignore, -1}
        if stray := others - {255}:
            raise InputError(
                f"the mask {path} holds {min(stray):g}, and a class's channel holds 0 and {inside}; "
                "give it as --ignore if it is void"
            )
        if others and not (layers == 1).any():
            warn("a mask holds 255 and no 1, and 255 is read as void; confirm that with --ignore 255")
        return layers


@contextmanager
def open_channels(path: Path, image: ImageSource, count: int, pictures: bool) -> Iterator[ChannelMask]:
    """With `pictures`, red, green and blue may be classes. Otherwise they could be a colour code."""
    with closing(open_saved(path, image, mask=True)) as array:
        shape, source = image.shape, array.source
        stored = (*source.shape, source.channels) if source else array.shape
        if image.full_shape and not any(channels_in(stored, shape, order) == count for order in ORDERS[2]):
            full, planes = image.full_shape, (stored[:2], stored[-2:])
            shape = next((plane for plane in planes if is_reduction(plane, full)), full)
        allowed = array.orders[:1] or ORDERS[len(shape)]
        orders = distinct_orders(
            [o for o in allowed if channels_in(stored, shape, o) == count], stored, shape
        )
        if isinstance(source, PictureSource) and not (pictures and orders):
            raise InputError(f"the mask {path} is a picture; {_REMEDY}" + _PICTURES * (count == 3))
        if len(orders) != 1:
            fault = "fits in several ways" if orders else "is not"
            raise InputError(
                f"the mask {path} has the shape {stored}, which {fault} {count} channels of its image's "
                f"{format_shape(shape)}; {_REMEDY}"
            )
        yield ChannelMask(array, image.shape, shape, orders[0], count)
