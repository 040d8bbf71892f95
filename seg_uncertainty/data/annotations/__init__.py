"""The table of annotation formats. Each is an `AnnotationFile` in a file of its own."""

import threading
from collections import OrderedDict
from contextlib import suppress
from pathlib import Path
from typing import Literal, NamedTuple

from seg_uncertainty.core.errors import InputError
from seg_uncertainty.core.limits import MAX_ANNOTATION_BYTES
from seg_uncertainty.data.annotations.class_files import ClassFile, JoinedFiles
from seg_uncertainty.data.annotations.coco import Coco
from seg_uncertainty.data.annotations.cvat import Cvat
from seg_uncertainty.data.annotations.dicom import DicomSeg, Rtstruct
from seg_uncertainty.data.annotations.geojson import GeoJson
from seg_uncertainty.data.annotations.geopackage import GeoPackage
from seg_uncertainty.data.annotations.label_studio import LabelStudio
from seg_uncertainty.data.annotations.labelme import Labelme
from seg_uncertainty.data.annotations.seg_nrrd import SegNrrd
from seg_uncertainty.data.annotations.source import AnnotationFile, UnidentifiedFile
from seg_uncertainty.data.annotations.yolo import NoObjects, Yolo
from seg_uncertainty.data.formats.placing import MaskPosition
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
    Yolo,
]

# Opened files are kept up to this sum of their sizes, in which a small file counts as the least.
_CACHED_BYTES, _LEAST_BYTES = 4 * MAX_ANNOTATION_BYTES, 2**18


class Annotation(NamedTuple):
    """Where an image's shapes are: a file, and its entry for that image if it lists several.

    Attributes:
        others: Further files, which are joined with it.
        form: With "class files", each is a mask of one class, placed as `position` says. With "no objects",
            the image has no file, and `path` is YOLO's file of names.
    """

    path: Path
    entry: str = ""
    class_property: str | None = None
    others: tuple[Path, ...] = ()
    form: Literal["shapes", "class files", "no objects"] = "shapes"
    position: MaskPosition = "auto"

    @property
    def file(self) -> AnnotationFile:
        files = [self._open(path) for path in (self.path, *self.others)]
        return JoinedFiles(files) if self.others else files[0]

    @property
    def paths(self) -> tuple[Path, ...]:
        """All the files that it is read from."""
        with suppress(InputError):  # reported when it is read
            if Yolo.claims(self.path):
                return (self.path, *self.file.sidecars)
        return (self.path, *self.others)

    def _open(self, path: Path) -> AnnotationFile:
        if self.form == "class files":
            return ClassFile(path, self.position)
        if self.form == "no objects":
            return NoObjects(path)
        file = open_annotations(path, self.class_property)
        if file is None:
            raise unknown_format(path)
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
    versions: list[tuple[int, ...] | None]  # of the file and its sidecars
    size: int
    file: AnnotationFile | None


class _Cache:
    """The files that were used last. Images come by name, so they may ask many files in turn."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._opened: OrderedDict[tuple[Path, str | None], _Opened] = OrderedDict()
        self._size = 0

    def open(self, path: Path, class_property: str | None) -> AnnotationFile | None:
        stored, key = path.stat().st_size, (path, class_property)
        with self._lock:
            known = self._opened.get(key)
            if known and known.versions != _versions(path, known.file):
                self._size -= self._opened.pop(key).size
            if key not in self._opened:
                # A larger one is an archive, most of which is pictures.
                size = min(max(stored, _LEAST_BYTES), MAX_ANNOTATION_BYTES)
                before = _version(path)
                file = _read(UnidentifiedFile(path, class_property))
                self._opened[key] = _Opened([before, *_versions(path, file)[1:]], size, file)
                self._size += size
            self._opened.move_to_end(key)
            while self._size > _CACHED_BYTES:
                self._size -= self._opened.popitem(last=False)[1].size
            return self._opened[key].file


def _versions(path: Path, file: AnnotationFile | None) -> list[tuple[int, ...] | None]:
    return [_version(each) for each in (path, *(file.sidecars if file else ()))]


def _version(path: Path) -> tuple[int, ...] | None:
    with suppress(OSError):
        status = path.stat()
        return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns
    return None


def _read(unidentified: UnidentifiedFile) -> AnnotationFile | None:
    for format in ANNOTATIONS:
        if format.claims(unidentified.path) and (file := format.open(unidentified)):
            return file
    return None


_cache = _Cache()
