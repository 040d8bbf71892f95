"""Opening any image, and fitting its pixels to a network."""

from pathlib import Path

from seg_uncertainty.core.normalization import Normalization, match_channels
from seg_uncertainty.data.formats.picture import PictureSource
from seg_uncertainty.data.formats.raster import RasterGeometry
from seg_uncertainty.data.formats.source import ImageSource, Window, reading
from seg_uncertainty.data.formats.volume import VolumeGeometry, VolumeSource
from seg_uncertainty.data.statistics import ChannelStatistics

__all__ = [
    "ImageSource",
    "RasterGeometry",
    "VolumeGeometry",
    "Window",
    "normalization_for",
    "open_image",
]

_TIFF_MAGIC = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")


def open_image(path: Path, *, mask: bool = False) -> ImageSource:
    """Open a picture, GeoTIFF or NIfTI volume. A picture's bytes decide its format, not its name."""
    path = Path(path)
    with reading(path):
        with path.open("rb") as file:
            magic = file.read(4)
        if path.name.lower().endswith((".nii", ".nii.gz")):
            return VolumeSource(path, mask=mask)
        if magic in _TIFF_MAGIC:
            from seg_uncertainty.data.formats.tiff import open_tiff

            return open_tiff(path, mask=mask)
        return PictureSource(path, mask=mask)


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
