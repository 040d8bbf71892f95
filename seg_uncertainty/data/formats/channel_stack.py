"""One image whose channels lie in a file each."""

from collections.abc import Sequence

import numpy as np

from seg_uncertainty.core.errors import InputError
from seg_uncertainty.core.windows import Window
from seg_uncertainty.data.formats.source import ImageSource, Pixels, Scaling, format_shape, shown_bands

_LIKE_THE_FIRST = "kind windowed shape geometry aspect spacing lossy full_shape mpp sides"


class ChannelStack(ImageSource):
    """Reads several open files of one channel as one. All but its pixels are the first file's."""

    def __init__(self, sources: Sequence[ImageSource]) -> None:
        super().__init__(sources[0].path)
        for source in sources:
            _check_fit(source, sources[0])
        for name in _LIKE_THE_FIRST.split():
            setattr(self, name, getattr(sources[0], name))
        self.sources, self.channels = sources, len(sources)
        self.dtype = np.result_type(*(source.dtype for source in sources))
        scales = [source.scaling.scale[0] if source.scaling else 1 for source in sources]
        offsets = [source.scaling.offset[0] if source.scaling else 0 for source in sources]
        self.scaling = Scaling.of(scales, offsets)
        if not self.windowed:
            self.check_size("crop or resample it")

    @property
    def axis_codes(self) -> str | None:
        return self.sources[0].axis_codes

    @property
    def unit(self) -> str:
        return self.sources[0].unit

    def pixel_size(self, window: Window) -> float | np.ndarray:
        return self.sources[0].pixel_size(window)

    def read(self, window: Window | None = None) -> Pixels:
        return self._measurements(*_joined([source.read(window) for source in self.sources]))

    def reduced(self, max_side: int) -> Pixels:
        if not self.windowed:
            return super().reduced(max_side)
        bands = shown_bands(self)
        return self._measurements(*_joined([self.sources[band].reduced(max_side) for band in bands]), bands)

    def close(self) -> None:
        for source in self.sources:
            source.close()

    def _block_shape(self, pixels: int) -> tuple[int, ...]:
        return self.sources[0]._block_shape(pixels)  # noqa: SLF001


def _joined(sources: Sequence[Pixels]) -> Pixels:
    known = [valid for _, valid in sources if valid is not None]
    pixels = np.concatenate([pixels for pixels, _ in sources], axis=-1)
    return pixels, np.logical_and.reduce(known) if known else None


def _check_fit(source: ImageSource, first: ImageSource) -> None:
    if source.channels != 1:
        raise InputError(f"{source.path} is named as one channel, and has {source.channels}; save it as one")
    if source.shape != first.shape:
        sizes = f"{source.path} is {format_shape(source.shape)} and {first.path} {format_shape(first.shape)}"
        raise InputError(f"{sizes}; resample the channels of an image to one grid")
    if type(source.geometry) is not type(first.geometry) or (
        source.geometry and not first.geometry.matches(source.geometry, source.shape)
    ):
        raise InputError(
            f"the header of {source.path} places it elsewhere than {first.path}; resample the channels of an "
            "image to one grid"
        )
