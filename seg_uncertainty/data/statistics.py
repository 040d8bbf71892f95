"""The mean and spread of each channel, gathered block by block."""

import numpy as np

from seg_uncertainty.core.normalization import Normalization, match_channels
from seg_uncertainty.data.formats.source import ImageSource


class ChannelStatistics:
    def __init__(self, channels: int) -> None:
        self._count = 0
        self._mean = np.zeros(channels)
        self._squares = np.zeros(channels)

    def add(self, values: np.ndarray) -> None:
        """Chan's update, from `(N, C)` valid pixels."""
        if not len(values):
            return
        rows = np.ascontiguousarray(values.T, dtype=np.float64)
        shift, total = rows.mean(axis=1) - self._mean, self._count + len(values)
        self._squares += len(values) * (rows.var(axis=1) + shift**2 * self._count / total)
        self._mean += shift * len(values) / total
        self._count = total

    def standardization(self, max_value: float) -> Normalization:
        """The normalisation that gives each channel mean 0 and standard deviation 1."""
        std = np.sqrt(self._squares / max(self._count, 1)) / max_value
        std[std == 0] = 1
        return Normalization(tuple((self._mean / max_value).tolist()), tuple(std.tolist()), max_value)


def normalization_for(
    source: ImageSource, normalization: Normalization, channels: int | None = None
) -> Normalization:
    """Fix a per-image normalisation to the statistics of the whole image, so that every window shares them.

    `channels` is what `match_channels` will make of the pixels.
    """
    if not normalization.per_image:
        return normalization
    channels = channels or source.channels
    statistics = ChannelStatistics(channels)
    for window in source.blocks():
        pixels, valid = source.read(window)
        known = pixels.reshape(-1, source.channels) if valid is None else pixels[valid]
        statistics.add(match_channels(known, channels, source.path))
    measured = statistics.standardization(1.0)
    return measured.blue_first() if normalization.bgr else measured
