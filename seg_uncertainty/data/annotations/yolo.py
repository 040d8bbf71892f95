"""YOLO's text files, one for each image. A row is the number of a class, and points as shares of the sides.

The classes' names stand in a file of their own, and there is no class for the background.
"""

import os
import re
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import suppress
from functools import lru_cache, partial
from pathlib import Path
from typing import Self

import cv2
import numpy as np
import yaml

from seg_uncertainty.core.atomic import write_text
from seg_uncertainty.core.errors import InputError, about
from seg_uncertainty.core.limits import MAX_CLASSES
from seg_uncertainty.data.annotations.areas import drawn_shape, polygon
from seg_uncertainty.data.annotations.drawings import DrawingFile, ExportedImage, Shape
from seg_uncertainty.data.annotations.source import AnnotationFile, Layers, UnidentifiedFile, read_limited
from seg_uncertainty.data.formats.source import ImageSource
from seg_uncertainty.data.tables import integer, read_text

# The first of these in the nearest folder names the classes. Failing them, any YAML file with `names` does.
_NAMES_FILES = ("data.yaml", "data.yml", "dataset.yaml", "classes.txt", "obj.names")
_NAMES_KEY = re.compile(r"^names\s*:", re.MULTILINE)
_FOLDERS_ABOVE = 3
_FIRST_ROW = re.compile(r"\s*\d[\d.e+]*([ \t]+[-+\d.e]++){4,}+[ \t]*([\r\n]|$)")
# Outlines may stray past the picture's edge by this share of its side.
_STRAY = 0.5


class Yolo(AnnotationFile):
    title, extensions = "YOLO", (".txt",)

    @classmethod
    def open(cls, file: UnidentifiedFile) -> Self | None:
        with file.path.open("rb") as opened:
            text = read_limited(opened, file.path).decode("utf-8-sig", "replace")
        if file.path.name.lower() in _NAMES_FILES or (text.strip() and not _FIRST_ROW.match(text)):
            return None
        names_file = _find_names(file.path.parent)
        if names_file is None and not text.strip():
            return None
        if names_file is None:
            raise InputError(
                f"{file.path} numbers its classes as YOLO does, and no file names them; put data.yaml, or "
                "classes.txt with one name a line and no background, in its folder or the one above"
            )
        return cls(file.path, names_file, text)

    def __init__(self, path: Path, names_file: Path, text: str = "") -> None:
        super().__init__(path)
        self.sidecars = (names_file,)
        self.names = _read_names(names_file)
        rows = [(number, line.split()) for number, line in enumerate(text.splitlines(), 1) if line.strip()]
        self._outlines = [self._outline(f"line {number} of {path}", cells) for number, cells in rows]

    def _outline(self, where: str, cells: list[str]) -> tuple[str, np.ndarray]:
        index = integer(cells[0])
        if index is None or not 0 <= index < len(self.names):
            last = len(self.names) - 1
            raise InputError(
                f"{where} has the class {cells[0]:.20}, and {self.sidecars[0]} names 0 to {last}"
            )
        # A prediction may end with its confidence.
        points = np.array(cells[1:], float)[: (len(cells) - 1) // 2 * 2].reshape(-1, 2)
        if len(points) < 2 or not (np.abs(points - 0.5) <= 0.5 + _STRAY).all():
            raise InputError(f"{where} is not a class and its points, as shares of the image from 0 to 1")
        if len(points) == 2:
            self.boxes.add(self.names[index])
            centre, sides = points
            points = centre + sides * np.array([(-1, -1), (1, -1), (1, 1), (-1, 1)]) / 2
        return self.names[index], points

    def names_in(self, entry: str) -> Collection[str]:
        return {name for name, _ in self._outlines}

    def layers(self, image: ImageSource, entry: str) -> Layers:
        height, width = drawn_shape(image)
        shapes = [Shape(name, partial(polygon, points * (width, height))) for name, points in self._outlines]
        in_pixels = DrawingFile(self.path)
        in_pixels.add(entry, height, width, shapes)
        return in_pixels.layers(image, entry)


class NoObjects(AnnotationFile):
    """Stands for the text file that YOLO leaves out where an image has no object."""

    title, names = Yolo.title, ()

    def layers(self, image: ImageSource, entry: str) -> Layers:
        return lambda window: ()


def labels_folder(given: Path) -> Path:
    """Where the text files lie, if what was `given` is the data set's YAML file. Otherwise itself."""
    if not _is_yaml(given) or not given.is_file():
        return given
    names = _read_names(given)
    labels = given.with_name("labels")
    folder = labels if labels.is_dir() else given.parent
    nearest = _find_names(folder)
    if nearest and _read_names(nearest) != names:
        raise InputError(f"{given} and {nearest} name the same files' classes differently; remove one")
    return folder


def _is_yaml(path: Path) -> bool:
    return path.suffix.lower() in (".yaml", ".yml")


def _find_names(folder: Path) -> Path | None:
    """The file that names the classes of the text files in a folder."""
    folder = folder.absolute()
    for each in (folder, *folder.parents[:_FOLDERS_ABOVE]):
        files = _possible_names_files(each, each.stat().st_mtime_ns)
        for name in _NAMES_FILES:
            if name in files:
                return files[name]
        others = list(filter(_has_names, files.values()))
        if len(set(map(_read_names, others))) > 1:
            raise InputError(
                f"several files in {each} name classes as YOLO does, such as {others[0].name} and "
                f"{others[1].name}; copy the right one to data.yaml"
            )
        if others:
            return others[0]
    return None


@lru_cache(64)
def _possible_names_files(folder: Path, modified: int) -> dict[str, Path]:
    """By their names in lower case. Each of a folder's many files asks, so it is listed once."""
    with suppress(OSError):  # a folder above may be another user's
        paths = (folder / name for name in sorted(os.listdir(folder)))
        likely = (path for path in paths if _is_yaml(path) or path.name.lower() in _NAMES_FILES)
        return {path.name.lower(): path for path in likely if path.is_file() and path.name[0] != "."}
    return {name: folder / name for name in _NAMES_FILES if os.path.isfile(folder / name)}


def _has_names(path: Path) -> bool:
    with suppress(InputError):
        return bool(_NAMES_KEY.search(read_text(path)))
    return False


def _read_names(path: Path) -> tuple[str, ...]:
    with about(path):
        return _parse_names(read_text(path), _is_yaml(path))


@lru_cache(8)
def _parse_names(text: str, is_yaml: bool) -> tuple[str, ...]:
    text = text.replace("\xa0", " ")  # as copied from a web page
    names = _names_in_yaml(text) if is_yaml else [line.strip() for line in text.strip().splitlines()]
    if not 0 < len(names) <= MAX_CLASSES or not all(isinstance(name, str) and name for name in names):
        raise InputError(f"it must list the names of 1 to {MAX_CLASSES} classes, with no blank among them")
    # Names that are numbers would be taken as ids, of which 0 is the background's.
    return tuple(f"object {name}" for name in names) if "0" in names else tuple(names)


def _names_in_yaml(text: str) -> list[str]:
    try:
        document = yaml.load(text, yaml.BaseLoader)  # every value as text, so that `no` is a name
    except (yaml.YAMLError, RecursionError) as error:
        mark = getattr(error, "problem_mark", None)
        where = f"line {mark.line + 1}" if mark else "it"
        raise InputError(f"{where} is not valid YAML; indent with spaces, and close each bracket") from error
    if not isinstance(document, dict) or "names" not in document:
        raise InputError("it has no key `names` that lists the classes, as YOLO's data.yaml has")
    if "kpt_shape" in document:
        raise InputError("it describes key points, which are no masks")
    names = document["names"]
    if isinstance(names, dict):
        return [names.get(str(index), "") for index in range(len(names))]
    return names if isinstance(names, list) else []


def write_yolo(folder: Path, images: Iterable[ExportedImage], names: Sequence[str], pictures: str) -> None:
    """`data.yaml` and `labels/`, for the subfolder of `pictures`. Shapes of other names are left out."""
    for image in images:
        path = (folder / "labels" / image.name).with_suffix(".txt")
        if path.exists():
            raise InputError(f"{image.name} and another picture would share {path}; rename one")
        rows = []
        for shape in image.shapes:
            for outline in _trace(shape.inside) if shape.name in names else ():
                shares = (outline / (image.width, image.height)).ravel()
                rows.append(f"{names.index(shape.name)} {' '.join(f'{share:.6g}' for share in shares)}\n")
        write_text(path, "".join(rows))
    document = {"train": pictures, "val": pictures, "names": dict(enumerate(names))}
    write_text(folder / "data.yaml", yaml.safe_dump(document, allow_unicode=True, sort_keys=False))


def _trace(inside: np.ndarray) -> Iterator[np.ndarray]:
    """An outline along the pixels' edges for each piece. YOLO has no holes, so a slit leads to each."""
    # OpenCV goes through centres. Those of quarter pixels are rounded to the corners of whole ones.
    doubled = inside.astype(np.uint8).repeat(2, axis=0).repeat(2, axis=1)
    contours, hierarchy = cv2.findContours(doubled, cv2.RETR_CCOMP, cv2.CHAIN_APPROX_SIMPLE)
    rings = [(contour[:, 0] + 1) // 2 for contour in contours]
    rings = [ring[(ring != np.roll(ring, 1, axis=0)).any(axis=1)] for ring in rings]
    parents = hierarchy[0, :, 3] if rings else np.empty(0)
    for outer in np.flatnonzero(parents < 0):
        ring = rings[outer]
        detours: list[list[np.ndarray]] = [[] for _ in ring]
        for hole in (rings[index] for index in np.flatnonzero(parents == outer)):
            nearest = int(np.abs(ring - hole[0]).sum(axis=1).argmin())
            bend = np.array([hole[0, 0], ring[nearest, 1]])
            detours[nearest] += [bend, *hole, hole[0], bend, ring[nearest]]
        yield np.array(
            [each for point, detour in zip(ring, detours, strict=True) for each in (point, *detour)]
        )
