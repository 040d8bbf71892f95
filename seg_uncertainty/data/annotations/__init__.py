"""The table of annotation formats. Each is an `AnnotationFile` in a file of its own."""

import threading
from collections import OrderedDict
from pathlib import Path
from typing import NamedTuple

from seg_uncertainty.core.errors import InputError
from seg_uncertainty.core.limits import MAX_ANNOTATION_BYTES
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

# Opened files are kept up to this sum of their sizes, in which a small file counts as the least.
_CACHED_BYTES, _LEAST_BYTES = 4 * MAX_ANNOTATION_BYTES, 2**18


class Annotation(NamedTuple):
    """Where an image's shapes are: a file, and its entry for that image if it lists several."""

    path: Path
    entry: str = ""
    class_property: str | None = None

    @property
    def file(self) -> AnnotationFile:
        file = open_annotations(self.path, self.class_property)
        if file is None:
            raise unknown_format(self.path)
        return file


def unknown_format(path: Path) -> InputError:
    titles = ", ".join(format.title for format in ANNOTATIONS)
    unpack = "unpack it, or " if path.suffix.lower() == ".zip" else ""
    return InputError(f"{path} holds no annotations that we read; {unpack}export them as one of {titles}")


def annotation_extensions() -> tuple[str, ...]:
    return tuple(dict.fromkeys(extension for format in ANNOTATIONS for extension in format.extensions))


def is_claimed(path: Path) -> bool:
    return any(format.claims(path) for format in ANNOTATIONS)


def open_annotations(path: Path, class_property: str | None = None) -> AnnotationFile | None:
    """None for a file of something else. One that is in use is read once, until it changes."""
    with reading(path):
        return _cache.open(path, class_property)


class _Opened(NamedTuple):
    version: tuple[int, ...]
    size: int
    file: AnnotationFile | None


class _Cache:
    """The files that were used last. Images come by name, so they may ask many files in turn."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._opened: OrderedDict[tuple[Path, str | None], _Opened] = OrderedDict()
        self._size = 0

    def open(self, path: Path, class_property: str | None) -> AnnotationFile | None:
        status = path.stat()
        version = (status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns)
        key = (path, class_property)
        with self._lock:
            if key in self._opened and self._opened[key].version != version:
                self._size -= self._opened.pop(key).size
            if key not in self._opened:
                # A larger one is an archive, most of which is pictures.
                size = min(max(status.st_size, _LEAST_BYTES), MAX_ANNOTATION_BYTES)
                self._opened[key] = _Opened(version, size, _read(Candidate(path, class_property)))
                self._size += size
            self._opened.move_to_end(key)
            while self._size > _CACHED_BYTES:
                self._size -= self._opened.popitem(last=False)[1].size
            return self._opened[key].file


def _read(candidate: Candidate) -> AnnotationFile | None:
    for format in ANNOTATIONS:
        if format.claims(candidate.path) and (file := format.open(candidate)):
            return file
    return None


_cache = _Cache()
