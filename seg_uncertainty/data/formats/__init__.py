"""The table of file formats. Each is an `ImageSource` in a file of its own."""

import os
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path

from seg_uncertainty.core.errors import InputError
from seg_uncertainty.data.formats.channel_stack import ChannelStack
from seg_uncertainty.data.formats.itk import MetaImageSource, NrrdSource
from seg_uncertainty.data.formats.nifti import NiftiSource
from seg_uncertainty.data.formats.picture import PictureSource
from seg_uncertainty.data.formats.raster import RasterSource
from seg_uncertainty.data.formats.series import SeriesSource
from seg_uncertainty.data.formats.slide import SlideSource
from seg_uncertainty.data.formats.source import ImageSource, check_link, held_whole, reading
from seg_uncertainty.data.formats.tiff import TiffSource
from seg_uncertainty.data.formats.video import VideoFrame

# The first that recognises a file opens it. Pictures go by their bytes, whatever their name, so come last.
FORMATS: list[type[ImageSource]] = [
    VideoFrame,
    SeriesSource,
    NrrdSource,
    MetaImageSource,
    NiftiSource,
    RasterSource,
    SlideSource,
    TiffSource,
    PictureSource,
]


def open_image(path: Path, *, mask: bool = False, mpp: float | None = None) -> ImageSource:
    """With `mpp`, the file is read as a slide at that many µm per pixel."""
    path = Path(path)
    with held_whole(path), reading(path):
        if mpp:
            return SlideSource(path, mpp=mpp)
        return next(filter(None, (format.open(path, mask) for format in FORMATS)))


def open_channels(paths: Sequence[Path], mpp: float | None = None) -> ImageSource:
    """One image from a file for each channel."""
    for path in paths:
        check_link(path)
        if not os.path.exists(path):
            raise InputError(f"{path} is missing, and is a channel of {paths[0].name}; add it")
    with ExitStack() as files:
        stack = ChannelStack([files.enter_context(open_image(path, mpp=mpp)) for path in paths])
        files.pop_all()
    return stack


def files_of(path: Path) -> list[Path]:
    """The files on disk that an input is read from. A DICOM series has many, and a missing file none."""
    for format in FORMATS:
        if several := format.files(path):
            return several
    return [path] if os.path.isfile(path) else []


def extensions() -> tuple[str, ...]:
    return tuple(extension for format in FORMATS for extension in format.extensions)
