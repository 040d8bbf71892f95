"""An image in memory, read as its file would be."""

from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

from seg_uncertainty.core.errors import InputError
from seg_uncertainty.data.formats.no_data import is_transparency
from seg_uncertainty.data.formats.picture import split_alpha
from seg_uncertainty.data.formats.source import ImageSource, Pixels
from seg_uncertainty.data.items import Item

# Stands for a file's path in messages.
_NAME = "the image"


class ArraySource(ImageSource):
    """`(*spatial, C)` pixels, and after their `channels` maybe an alpha."""

    def __init__(self, array: np.ndarray, channels: int) -> None:
        super().__init__(Path(_NAME))
        self._array = array
        self.shape, self.channels, self.dtype = array.shape[:-1], channels, array.dtype
        self.check_size("cut it up, or save it as a GeoTIFF and use su.predict")

    def _decode(self) -> Pixels:
        return split_alpha(self._array, self.channels, mask=False)


@dataclass(frozen=True, slots=True, kw_only=True)
class ArrayItem(Item):
    array: np.ndarray = field(repr=False, compare=False)
    channels: int

    @classmethod
    def of(cls, image: object, dims: int, in_channels: int | None) -> "ArrayItem":
        """From an array or a PIL image, for a network of `dims` axes."""
        array = _from_pillow(image) if isinstance(image, Image.Image) else image
        if not isinstance(array, np.ndarray):
            raise InputError(
                f"an image is a NumPy array or a PIL image, not a {type(image).__name__}; give files to "
                "su.predict, and normalised tensors to su.EpistemicEvaluator"
            )
        if array.ndim == dims:
            array = array[..., None]
        if array.ndim != dims + 1 or _has_channels_first(array.shape, in_channels):
            raise InputError(f"give one {dims}D image, with any channels last; got the shape {array.shape}")
        if array.dtype == bool:
            array = array * np.uint8(255)
        if isinstance(array, np.ma.MaskedArray):
            raise InputError("a masked array would lose its mask; fill it, and give that value as no_data=")
        array = array.astype(array.dtype.newbyteorder("="), copy=False)
        item = cls(_NAME, Path(_NAME), array=array, channels=array.shape[-1])
        has_spare_channel = dims == 2 and item.channels in (2, 4) and item.channels != in_channels
        if has_spare_channel and (isinstance(image, Image.Image) or is_transparency(array[..., -1])):
            return replace(item, channels=item.channels - 1)
        return item

    def _source(self) -> ImageSource:
        return ArraySource(self.array, self.channels)


def _has_channels_first(shape: tuple[int, ...], in_channels: int | None) -> bool:
    """Up to four channels may still be converted."""
    return shape[0] == in_channels and shape[-1] not in (in_channels, 1, 2, 3, 4)


def _from_pillow(image: Image.Image) -> np.ndarray:
    """Upright, as grey or RGB, and with any transparency as an alpha."""
    image = ImageOps.exif_transpose(image)
    if image.mode.startswith(("I", "F")):
        return np.asarray(image)
    mode = "L" if image.mode in ("1", "L", "LA") else "RGB"
    if image.has_transparency_data:
        mode += "A"
    return np.asarray(image.convert(mode))
