"""A slide's mask, of any level's size, on the grid that the slide is read at."""

from seg_uncertainty.core.errors import InputError
from seg_uncertainty.core.windows import Window, whole
from seg_uncertainty.data.formats.source import ImageSource, Pixels, format_shape
from seg_uncertainty.data.resampling import is_reduction, resampled


class FittedMask(ImageSource):
    """Gives each pixel of `shape` the label at its centre."""

    def __init__(self, mask: ImageSource, shape: tuple[int, ...], full_shape: tuple[int, ...]) -> None:
        if mask.shape not in (shape, full_shape) and not is_reduction(mask.shape, full_shape):
            raise InputError(
                f"the mask {mask.path} is {format_shape(mask.shape)} and its slide "
                f"{format_shape(full_shape)}; give it that size, or that divided by a whole number"
            )
        super().__init__(mask.path, mask=True)
        self._stored, self.shape, self.channels, self.dtype = mask, shape, mask.channels, mask.dtype
        self.palette, self.nodata = mask.palette, mask.nodata

    def read(self, window: Window | None = None) -> Pixels:
        stored = self._stored
        return resampled(stored.read, stored.shape, self.shape, window or whole(self.shape), average=False)
