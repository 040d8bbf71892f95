"""Sorting the DICOM files of a folder into series and masks. docs/scans.md states the rules.

No tag's value leaves this file for a name or a message, other than a series' number.
"""

import os
import re
import warnings
from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from seg_uncertainty.core.errors import InputError, import_extra
from seg_uncertainty.data.formats.source import reading

CONVERT = "convert a multi-frame file to NIfTI, and a radiograph to PNG"
_SUFFIXES = (".dcm", ".dicom", ".ima")
# Some scanners use these, and so do other formats.
_MAYBE = (".img", ".dic", ".ct", ".mr")
# One of several series in a folder goes by a path like this, which is not on disk.
_ONE_OF_SEVERAL = re.compile(r"series-\d+(-\d+)?")


class Slice(NamedTuple):
    """What one file's header says of its pixels and their place, in LPS millimetres."""

    path: Path
    series: str
    series_number: int
    frame_of_reference: str
    number: int
    position: tuple[float, ...]
    directions: tuple[float, ...]  # along a row, then down a column
    sides: tuple[float, ...]  # in the same order
    thickness: float
    size: tuple[int, int, int]  # columns, rows and channels
    dtype: str

    def is_parallel(self, other: "Slice") -> bool:
        return max(abs(a - b) for a, b in zip(self.directions, other.directions, strict=True)) < 1e-3


@dataclass
class Folder:
    """The DICOM files directly in a folder. Reports, plans and the like are in none of these."""

    series: dict[Path, list[Slice]] = field(default_factory=dict)
    masks: list[Path] = field(default_factory=list)
    localisers: list[Path] = field(default_factory=list)
    unread: list[Path] = field(default_factory=list)


def is_dicom(path: Path) -> bool:
    # Scanners name their files by a number or a dotted identifier.
    if (not path.suffix[1:].isalpha() or path.suffix.lower() in _MAYBE) and os.path.isfile(path):
        with suppress(OSError), path.open("rb") as file:
            return file.read(132)[128:] == b"DICM"
    return path.suffix.lower() in _SUFFIXES and os.path.isfile(path)


def is_series(path: Path) -> bool:
    """Whether a path can only stand for a series."""
    return os.path.isdir(path) or (bool(_ONE_OF_SEVERAL.fullmatch(path.name)) and not os.path.lexists(path))


def dicom_files(folder: Path) -> list[Path]:
    with suppress(OSError):
        return [path for path in sorted(folder.iterdir()) if not path.name.startswith(".") and is_dicom(path)]
    return []


def sort_folder(folder: Path) -> Folder:
    import_extra("pydicom", "medical")
    files = tuple((path, (status := path.stat()).st_size, status.st_mtime_ns) for path in dicom_files(folder))
    return _sorted(folder, files)


@contextmanager
def reading_dicom(path: Path) -> Iterator[None]:
    """As `reading`, but without the libraries' warnings and messages, which quote the values of tags."""
    warnings.filterwarnings("ignore", module=r"(pydicom|highdicom)\b")
    with reading(path):
        try:
            yield
        except (InputError, MemoryError):
            raise
        except Exception as error:
            if isinstance(error, OSError) and error.strerror:
                raise
            raise ValueError("not valid DICOM") from None


def read_header(path: Path) -> Any:
    """Up to the description of the pixels. What follows can be far longer."""
    with path.open("rb") as file:
        reader = import_extra("pydicom", "medical").filereader
        return reader.read_partial(file, lambda tag, *_: tag.group > 0x0028, force=True)


def is_mask(header: Any) -> bool:
    return header.get("Modality") in ("SEG", "RTSTRUCT")


def slice_of(path: Path, header: Any) -> Slice | None:
    """None for an image with no place in the patient, such as a radiograph, or with several frames."""
    place = [header.get(tag) for tag in ("ImagePositionPatient", "ImageOrientationPatient", "PixelSpacing")]
    if not all(place) or list(map(len, place)) != [3, 6, 2] or int(header.get("NumberOfFrames") or 1) != 1:
        return None
    position, directions, sides = (tuple(map(float, values)) for values in place)
    normal = np.linalg.norm(np.cross(directions[:3], directions[3:]))
    if not np.isfinite([*position, *sides]).all() or min(sides) <= 0 or not 0.99 < normal < 1.01:
        return None
    scaled = (header.get("RescaleSlope") or 1, header.get("RescaleIntercept") or 0) != (1, 0)
    stored = f"{'' if header.PixelRepresentation else 'u'}int{max(8, header.BitsAllocated)}"
    return Slice(
        path,
        str(header.get("SeriesInstanceUID") or ""),
        abs(int(header.get("SeriesNumber") or 0)),
        str(header.get("FrameOfReferenceUID") or ""),
        int(header.get("InstanceNumber") or 0),
        position,
        directions,
        sides[::-1],
        abs(float(header.get("SliceThickness") or 0)),
        (int(header.Columns), int(header.Rows), int(header.get("SamplesPerPixel") or 1)),
        "float32" if scaled else stored,
    )


@lru_cache(16)
def _sorted(folder: Path, files: tuple[tuple[Path, int, int], ...]) -> Folder:
    held, by_series = Folder(), defaultdict[str, list[Slice]](list)
    for path, _, _ in files:
        try:
            with reading_dicom(path):
                header = read_header(path)
                kind = header.get("SOPClassUID") or header.file_meta.MediaStorageSOPClassUID
                if is_mask(header):
                    held.masks.append(path)
                elif "LOCALIZER" in (header.get("ImageType") or ()):
                    held.localisers.append(path)
                elif "Image" not in kind.name and not kind.is_private:
                    continue
                elif slice := slice_of(path, header):
                    by_series[slice.series].append(slice)
                else:
                    held.unread.append(path)
        except InputError:
            held.unread.append(path)
    groups = [_without_localiser(by_series[series], held.localisers) for series in sorted(by_series)]
    numbers, taken = Counter(slices[0].series_number for slices in groups), Counter[int]()
    for slices in groups:
        taken[number := slices[0].series_number] += 1
        name = f"series-{number}" + f"-{taken[number]}" * (numbers[number] > 1)
        path = folder if len(groups) == 1 else slices[0].path if len(slices) == 1 else folder / name
        held.series[path] = slices
    return held


def _without_localiser(slices: list[Slice], localisers: list[Path]) -> list[Slice]:
    """Some scanners put into a series one picture in another plane, which shows where the slices lie."""
    for usual in slices[:2] if len(slices) > 2 else ():
        if len(odd := [each for each in slices if not each.is_parallel(usual)]) == 1:
            localisers.append(odd[0].path)
            return [each for each in slices if each is not odd[0]]
    return slices
