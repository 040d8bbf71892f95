"""One image whose channels lie in a file each."""

from collections.abc import Sequence

import numpy as np

from seg_uncertainty.core.errors import InputError
from seg_uncertainty.core.windows import Window
from seg_uncertainty.data.formats.source import ImageSource, Pixels, Scaling, format_shape, shown_bands

_LIKE_THE_FIRST = "kind windowed shape geometry aspect spacing lossy full_shape mpp sides"


class ChannelStack(ImageSource):
    """Reads several open files of one channel as one. All but its pixels are the first file's."""

    def __init__(self, parts: Sequence[ImageSource]) -> None:
        super().__init__(parts[0].path)
        for part in parts:
            _check_fit(part, parts[0])
        for name in _LIKE_THE_FIRST.split():
            setattr(self, name, getattr(parts[0], name))
        self.parts, self.channels = parts, len(parts)
        self.dtype = np.result_type(*(part.dtype for part in parts))
        scales = [part.scaling.scale[0] if part.scaling else 1 for part in parts]
        offsets = [part.scaling.offset[0] if part.scaling else 0 for part in parts]
        self.scaling = Scaling.of(scales, offsets)
        if not self.windowed:
            self.check_size("crop or resample it")

    @property
    def axis_codes(self) -> str | None:
        return self.parts[0].axis_codes

    @property
    def unit(self) -> str:
        return self.parts[0].unit

    def pixel_size(self, window: Window) -> float | np.ndarray:
        return self.parts[0].pixel_size(window)

    def read(self, window: Window | None = None) -> Pixels:
        return self._measurements(*_joined([part.read(window) for part in self.parts]))

    def reduced(self, max_side: int) -> Pixels:
        if not self.windowed:
            return super().reduced(max_side)
        bands = shown_bands(self)
        return self._measurements(*_joined([self.parts[band].reduced(max_side) for band in bands]), bands)

    def close(self) -> None:
        for part in self.parts:
            part.close()

    def _block_shape(self, pixels: int) -> tuple[int, ...]:
        return self.parts[0]._block_shape(pixels)


def _joined(parts: Sequence[Pixels]) -> Pixels:
    known = [valid for _, valid in parts if valid is not None]
    pixels = np.concatenate([pixels for pixels, _ in parts], axis=-1)
    return pixels, np.logical_and.reduce(known) if known else None


def _check_fit(part: ImageSource, first: ImageSource) -> None:
    if part.channels != 1:
        raise InputError(f"{part.path} is named as one channel, and has {part.channels}; save it as one")
    if part.shape != first.shape:
        sizes = f"{part.path} is {format_shape(part.shape)} and {first.path} {format_shape(first.shape)}"
        raise InputError(f"{sizes}; resample the channels of an image to one grid")
    if type(part.geometry) is not type(first.geometry) or (
        part.geometry and not first.geometry.matches(part.geometry, part.shape)
    ):
        raise InputError(
            f"the header of {part.path} places it elsewhere than {first.path}; resample the channels of an "
            "image to one grid"
        )
