"""The table of file formats. Each is an `ImageSource` in a file of its own."""

import os
from pathlib import Path

from seg_uncertainty.core.errors import InputError
from seg_uncertainty.data.formats.itk import MetaImageSource, NrrdSource
from seg_uncertainty.data.formats.picture import PictureSource
from seg_uncertainty.data.formats.raster import RasterSource
from seg_uncertainty.data.formats.series import SeriesFormat
from seg_uncertainty.data.formats.slide import SlideSource
from seg_uncertainty.data.formats.source import ImageSource, held_whole, reading
from seg_uncertainty.data.formats.tiff import TiffSource
from seg_uncertainty.data.formats.volume import VolumeSource

# The first that recognises a file opens it. Pictures go by their bytes, whatever their name, so come last.
FORMATS: list[type[ImageSource]] = [
    SeriesFormat,
    NrrdSource,
    MetaImageSource,
    VolumeSource,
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


def files_of(path: Path) -> list[Path]:
    """The files on disk that an input is read from. A DICOM series has many, and a missing file none."""
    several = next(filter(None, (format.files(path) for format in FORMATS)), None)
    return several or ([path] if os.path.isfile(path) else [])


def extensions() -> tuple[str, ...]:
    return tuple(extension for format in FORMATS for extension in format.extensions)


def result_formats() -> dict[str, type[ImageSource]]:
    """The format that writes and reads each kind of result."""
    return {format.kind: format for format in FORMATS}


def format_of(kind: str) -> type[ImageSource]:
    if kind not in (known := result_formats()):
        raise InputError(f"this release cannot read results of the kind {kind!r}; upgrade seg-uncertainty")
    return known[kind]
