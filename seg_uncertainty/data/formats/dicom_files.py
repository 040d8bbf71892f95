"""Sorting the DICOM files of a folder into series and masks, and slices into a volume. See docs/scans.md.

No tag's value leaves this file for a name or a message, other than a series' number.
"""

import os
import re
import warnings
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from seg_uncertainty.core.errors import InputError, import_extra
from seg_uncertainty.data.formats.source import reading

CONVERT = "convert a radiograph to PNG, and a mosaic or frames without positions to NIfTI"
_SUFFIXES = (".dcm", ".dicom", ".ima")
# Files with these are not asked. A slide's TIFF may be valid DICOM too.
_OTHER_FORMATS = (
    ".png",
    ".jpg",
    ".jpeg",
    ".tif",
    ".tiff",
    ".svs",
    ".ndpi",
    ".gz",
    ".npy",
    ".npz",
    ".json",
    ".txt",
)
# One of several series in a folder goes by a path like this, which is not on disk.
_ONE_OF_SEVERAL = re.compile(r"series-\d+(-\d+)?")
# Positions are rounded, so a slice may lie this share of a voxel from its place in an even stack.
_ROUNDING = 0.2
# Where an enhanced file keeps the tags that any other has at its top.
_FUNCTIONAL_GROUPS = {
    "ImagePositionPatient": "PlanePositionSequence",
    "ImageOrientationPatient": "PlaneOrientationSequence",
    "PixelSpacing": "PixelMeasuresSequence",
    "SliceThickness": "PixelMeasuresSequence",
    "RescaleSlope": "PixelValueTransformationSequence",
    "RescaleIntercept": "PixelValueTransformationSequence",
}


class Slice(NamedTuple):
    """What a header says of one frame's pixels and their place, in LPS millimetres."""

    path: Path
    frame: int  # from 0; only an enhanced file has several
    series: str
    series_number: int
    frame_of_reference: str
    number: int
    position: tuple[float, ...]
    directions: tuple[float, ...]  # along a row, then down a column
    sides: tuple[float, ...]  # in the same order
    thickness: float
    size: tuple[int, int, int]  # columns, rows and channels
    stored_dtype: str
    slope: float
    intercept: float

    @property
    def dtype(self) -> str:
        return self.stored_dtype if (self.slope, self.intercept) == (1, 0) else "float32"

    @property
    def name(self) -> str:
        return f"frame {self.frame + 1} of {self.path.name}" if self.frame else self.path.name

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
    """By its content, since scanners and archives give their files any extension, or none."""
    suffix = path.suffix.lower()
    if suffix in _OTHER_FORMATS or not os.path.isfile(path):
        return False
    if suffix in _SUFFIXES:
        return True
    with suppress(OSError), path.open("rb") as file:
        return file.read(132)[128:] == b"DICM"
    return False


def is_series(path: Path) -> bool:
    """Whether a path can only stand for a series."""
    return os.path.isdir(path) or (bool(_ONE_OF_SEVERAL.fullmatch(path.name)) and not os.path.lexists(path))


def dicom_files(folder: Path) -> list[Path]:
    with suppress(OSError):
        return [path for path in sorted(folder.iterdir()) if not path.name.startswith(".") and is_dicom(path)]
    return []


def sort_folder(folder: Path) -> Folder:
    import_extra("pydicom", "medical")
    statuses = {path: path.stat() for path in dicom_files(folder)}
    return _sorted(folder, tuple((path, each.st_size, each.st_mtime_ns) for path, each in statuses.items()))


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
    """Up to the description of the pixels, and an enhanced image's frames. What follows can be far longer."""
    pydicom = import_extra("pydicom", "medical")
    with path.open("rb") as file:
        header = pydicom.filereader.read_partial(file, lambda tag, *_: tag.group > 0x0028, force=True)
    if "NumberOfFrames" in header and not is_mask(header):
        return pydicom.dcmread(path, stop_before_pixels=True, force=True)
    return header


def is_mask(header: Any) -> bool:
    return header.get("Modality") in ("SEG", "RTSTRUCT")


def slices_of(path: Path, header: Any) -> list[Slice]:
    """One for each frame. Empty for an image with no place in the patient, such as a radiograph."""
    frames = header.get("PerFrameFunctionalGroupsSequence") or [{}]
    # A mosaic has many slices side by side in one frame, and only private tags tell of them.
    if len(frames) != int(header.get("NumberOfFrames") or 1) or "MOSAIC" in (header.get("ImageType") or ()):
        return []
    slices = [_slice(path, header, index, groups) for index, groups in enumerate(frames)]
    return list(filter(None, slices)) if all(slices) else []


def stacked(path: Path, slices: Sequence[Slice]) -> tuple[list[Slice], np.ndarray]:
    """The slices in order, and the affine from voxels to LPS. Thickness counts only for a lone slice."""
    first = slices[0]
    for other in slices:
        if other.size != first.size or not other.is_parallel(first) or not _like(other.sides, first.sides):
            raise InputError(
                f"{path} is no volume: {first.name} and {other.name} differ in size or plane; "
                "give each stack of slices a folder of its own, and remove localisers"
            )
    directions = np.reshape(first.directions, (2, 3))
    normal = np.cross(*directions)
    slices = sorted(slices, key=lambda slice: float(normal @ slice.position))
    positions = np.array([slice.position for slice in slices])
    step = normal * (first.thickness or 1.0)
    if len(slices) > 1:
        step = (positions[-1] - positions[0]) / (len(slices) - 1)
        _check_gaps(path, slices, np.diff(positions @ normal))
    affine = np.eye(4)
    affine[:3] = np.column_stack([*(directions * np.array(first.sides)[:, None]), step, positions[0]])
    offsets = np.linalg.solve(affine[:3, :3], (positions - positions[0]).T).T
    offsets[:, 2] -= np.arange(len(slices))
    strays = np.abs(offsets).max(axis=1)
    if strays.max() > _ROUNDING:
        raise InputError(
            f"the slices of {path} are not evenly spaced, most of all {slices[strays.argmax()].name}; "
            "resample the series to NIfTI"
        )
    return slices, affine


def _slice(path: Path, header: Any, frame: int, groups: Any) -> Slice | None:
    shared = (header.get("SharedFunctionalGroupsSequence") or [{}])[0]

    def stated(tag: str) -> Any:
        group = groups.get(_FUNCTIONAL_GROUPS[tag]) or shared.get(_FUNCTIONAL_GROUPS[tag]) or [header]
        return group[0].get(tag)

    place = [stated(tag) for tag in ("ImagePositionPatient", "ImageOrientationPatient", "PixelSpacing")]
    if not all(place) or list(map(len, place)) != [3, 6, 2]:
        return None
    position, directions, sides = (tuple(map(float, values)) for values in place)
    normal = np.linalg.norm(np.cross(directions[:3], directions[3:]))
    if not np.isfinite([*position, *sides]).all() or min(sides) <= 0 or not 0.99 < normal < 1.01:
        return None
    return Slice(
        path=path,
        frame=frame,
        series=str(header.get("SeriesInstanceUID") or ""),
        series_number=abs(int(header.get("SeriesNumber") or 0)),
        frame_of_reference=str(header.get("FrameOfReferenceUID") or ""),
        number=int(header.get("InstanceNumber") or 0) + frame,
        position=position,
        directions=directions,
        sides=sides[::-1],
        thickness=abs(float(stated("SliceThickness") or 0)),
        size=(int(header.Columns), int(header.Rows), int(header.get("SamplesPerPixel") or 1)),
        stored_dtype=f"{'int' if header.PixelRepresentation else 'uint'}{max(8, header.BitsAllocated)}",
        slope=float(stated("RescaleSlope") or 1),
        intercept=float(stated("RescaleIntercept") or 0),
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
                elif slices := slices_of(path, header):
                    by_series[slices[0].series] += slices
                else:
                    held.unread.append(path)
        except InputError:
            held.unread.append(path)
    groups = [_without_localiser(by_series[series], held.localisers) for series in sorted(by_series)]
    held.series = _named(folder, _with_lone_slices_joined(folder, groups))
    return held


def _named(folder: Path, groups: list[list[Slice]]) -> dict[Path, list[Slice]]:
    """The path that each series goes by."""
    if len(groups) == 1:
        return {folder: groups[0]}
    numbers = Counter(slices[0].series_number for slices in groups)
    taken, series = Counter[int](), {}
    for slices in groups:
        number = slices[0].series_number
        taken[number] += 1
        if len({each.path for each in slices}) == 1:
            series[slices[0].path] = slices
        elif numbers[number] == 1:
            series[folder / f"series-{number}"] = slices
        else:
            series[folder / f"series-{number}-{taken[number]}"] = slices
    return series


def _with_lone_slices_joined(folder: Path, groups: list[list[Slice]]) -> list[list[Slice]]:
    """Some anonymisers give each slice a series of its own. Unrelated slices never make an even stack."""
    lone = defaultdict(list)
    for slices in groups:
        if len(slices) == 1:
            lone[slices[0].series_number].append(slices[0])
    for slices in lone.values():
        if len(slices) > 2:
            with suppress(InputError):
                stacked(folder, slices)
                joined = set(slices)
                groups = [*(group for group in groups if group[0] not in joined), slices]
    return groups


def _without_localiser(slices: list[Slice], localisers: list[Path]) -> list[Slice]:
    """Some scanners put into a series one picture in another plane, which shows where the slices lie."""
    for usual in slices[:2] if len(slices) > 2 else ():
        odd = [each for each in slices if not each.is_parallel(usual)]
        if len(odd) == 1:
            localisers.append(odd[0].path)
            return [each for each in slices if each is not odd[0]]
    return slices


def _like(sides: Sequence[float], others: Sequence[float]) -> bool:
    return all(abs(side / other - 1) < 1e-3 for side, other in zip(sides, others, strict=True))


def _check_gaps(path: Path, slices: Sequence[Slice], gaps: np.ndarray) -> None:
    def between(index: int) -> str:
        return f"{slices[index].name} and {slices[index + 1].name}"

    if gaps.min() < 1e-3:
        raise InputError(
            f"{path} has several slices at one position, such as {between(int(gaps.argmin()))}; remove "
            "copies, or give each echo or time a folder of its own"
        )
    usual = np.sort(gaps)[(len(gaps) - 1) // 2]
    # Two slices are evenly spaced whatever lay between them.
    if len(slices) == 2 and abs(slices[0].number - slices[1].number) > 1 and slices[0].thickness:
        usual = max(slices[0].thickness, usual / abs(slices[0].number - slices[1].number))
    if gaps.max() > 1.5 * usual:
        raise InputError(
            f"{path} has a gap of {gaps.max():.4g} mm between {between(int(gaps.argmax()))}, where "
            f"{usual:.4g} mm is expected; add the missing slices, or resample the series to NIfTI"
        )
