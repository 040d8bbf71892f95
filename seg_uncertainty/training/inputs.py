"""Windows of a data set as the network sees them."""

from collections.abc import Sequence

from seg_uncertainty.core.normalization import Normalization, match_channels
from seg_uncertainty.core.windows import Window
from seg_uncertainty.data.statistics import normalization_for
from seg_uncertainty.training.examples import Examples, Patch

# The stride of the usual encoders.
SIZE_MULTIPLE = 32


class Inputs:
    """Normalised float32 patches with `channels` channels and `dims` spatial axes."""

    def __init__(
        self,
        examples: Examples,
        shapes: Sequence[tuple[int, ...]],
        normalization: Normalization,
        *,
        channels: int,
        dims: int,
    ) -> None:
        self.shapes, self.dims = shapes, dims
        self._examples, self._normalization, self._channels = examples, normalization, channels
        self._statistics: dict[int, Normalization] = {}

    def read(self, index: int, window: Window) -> Patch:
        """For a 2D network on a volume, `window` is one slice thick along its last axis."""
        patch = self._examples.read(index, window)
        if len(window) > self.dims:
            patch = patch[:, :, 0]
        pixels = match_channels(patch.pixels, self._channels, str(self._examples.items[index].image))
        return Patch(self._normalization_of(index).apply(pixels, patch.valid), patch.valid, patch.labels)

    def _normalization_of(self, index: int) -> Normalization:
        """Per-image statistics come from the whole image, as they do in prediction, never from the crop."""
        if not self._normalization.per_image:
            return self._normalization
        if index not in self._statistics:
            with self._examples.items[index].open() as source:
                self._statistics[index] = normalization_for(source, self._normalization, self._channels)
        return self._statistics[index]
