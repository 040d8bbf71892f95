"""Opening any image, and fitting its pixels to a network."""

from pathlib import Path

import numpy as np

from seg_uncertainty.core.errors import InputError
from seg_uncertainty.core.normalization import Normalization
from seg_uncertainty.io.sources.picture import PictureSource
from seg_uncertainty.io.sources.raster import RasterGeometry
from seg_uncertainty.io.sources.source import ImageSource, Window, reading
from seg_uncertainty.io.sources.volume import VolumeGeometry, VolumeSource
from seg_uncertainty.io.statistics import ChannelStatistics

__all__ = [
    "ImageSource",
    "RasterGeometry",
    "VolumeGeometry",
    "Window",
    "match_channels",
    "normalization_for",
    "open_image",
]

_TIFF_MAGIC = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
_LUMA = np.array([0.299, 0.587, 0.114], np.float32)


def open_image(path: Path, *, mask: bool = False) -> ImageSource:
    """Open a picture, GeoTIFF or NIfTI volume. A picture's bytes decide its format, not its name."""
    path = Path(path)
    with reading(path):
        with path.open("rb") as file:
            magic = file.read(4)
        if path.name.lower().endswith((".nii", ".nii.gz")):
            return VolumeSource(path, mask=mask)
        if magic in _TIFF_MAGIC:
            from seg_uncertainty.io.sources.tiff import open_tiff

            return open_tiff(path, mask=mask)
        return PictureSource(path, mask=mask)


def match_channels(pixels: np.ndarray, channels: int, name: object) -> np.ndarray:
    """`(*spatial, C)` to `(*spatial, channels)` of the same dtype. Only grey and colour convert."""
    found = pixels.shape[-1]
    if found == channels:
        return pixels
    if (found, channels) == (1, 3):
        return np.repeat(pixels, 3, axis=-1)
    if (found, channels) == (3, 1):
        grey = (pixels @ _LUMA)[..., None]
        return (grey if pixels.dtype.kind == "f" else grey.round()).astype(pixels.dtype)
    raise InputError(
        f"{name} has {found} channel{'s' * (found != 1)} and the network takes {channels}; "
        "give it the bands that it was trained on"
    )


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
    return statistics.standardization(1.0)
