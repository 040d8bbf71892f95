"""The table of annotation formats. Each is an `AnnotationFile` in a file of its own."""

import threading
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

from seg_uncertainty.core.errors import InputError
from seg_uncertainty.data.annotations.coco import Coco
from seg_uncertainty.data.annotations.cvat import Cvat
from seg_uncertainty.data.annotations.dicom import DicomSeg, Rtstruct
from seg_uncertainty.data.annotations.geojson import GeoJson
from seg_uncertainty.data.annotations.geopackage import GeoPackage
from seg_uncertainty.data.annotations.label_studio import LabelStudio
from seg_uncertainty.data.annotations.labelme import Labelme
from seg_uncertainty.data.annotations.seg_nrrd import SegNrrd
from seg_uncertainty.data.annotations.source import AnnotationFile, Candidate
from seg_uncertainty.data.formats.source import reading

# The first that recognises a file opens it.
ANNOTATIONS: list[type[AnnotationFile]] = [
    SegNrrd,
    DicomSeg,
    Rtstruct,
    Labelme,
    Coco,
    LabelStudio,
    Cvat,
    GeoJson,
    GeoPackage,
]

_opening = threading.Lock()


class Annotation(NamedTuple):
    """Where an image's shapes are: a file, and its entry for that image if it lists several."""

    path: Path
    entry: str = ""
    class_property: str | None = None

    @property
    def file(self) -> AnnotationFile:
        if (file := open_annotations(self.path, self.class_property)) is None:
            raise unknown_format(self.path)
        return file


def unknown_format(path: Path) -> InputError:
    titles = ", ".join(format.title for format in ANNOTATIONS)
    unpack = "unpack it, or " * (path.suffix.lower() == ".zip")
    return InputError(f"{path} holds no annotations that we read; {unpack}export them as one of {titles}")


def annotation_extensions() -> tuple[str, ...]:
    return tuple(dict.fromkeys(extension for format in ANNOTATIONS for extension in format.extensions))


def is_claimed(path: Path) -> bool:
    return any(format.claims(path) for format in ANNOTATIONS)


def open_annotations(path: Path, class_property: str | None = None) -> AnnotationFile | None:
    """None for a file of something else. One that is in use is read once, until it changes."""
    with _opening, reading(path):
        status = path.stat()
        return _open(path, class_property, (status.st_ino, status.st_size, status.st_mtime_ns))


@lru_cache(32)
def _open(path: Path, class_property: str | None, version: object) -> AnnotationFile | None:
    file = Candidate(path, class_property)
    return next(filter(None, (format.open(file) for format in ANNOTATIONS if format.claims(path))), None)
