"""DICOM SEG and RTSTRUCT. Both refer to a series, and are drawn slice by slice."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from seg_uncertainty.core.errors import InputError
from seg_uncertainty.core.limits import MAX_PIXELS
from seg_uncertainty.data.annotations.areas import polygon
from seg_uncertainty.data.annotations.segments import Piece, Segments
from seg_uncertainty.data.formats.dicom_files import is_dicom, read_header, reading_dicom
from seg_uncertainty.data.formats.placing import EXPORT, SLACK
from seg_uncertainty.data.formats.scan import LPS_TO_RAS, library
from seg_uncertainty.data.formats.series import SeriesSource
from seg_uncertainty.data.formats.source import ImageSource

_CLOSED, _CLOSED_XOR = "CLOSED_PLANAR", "CLOSEDPLANAR_XOR"
# Coordinates are rounded, so a point this near to a voxel's centre, in voxels, is on it.
_ON_CENTRE = 0.05


class DicomMask(Segments):
    """A format sets `modality`, and writes `describe` and `slices`."""

    modality: str
    placed = refers = True

    def __init__(self, path: Path) -> None:
        super().__init__(path)
        with reading_dicom(path):
            file = library("pydicom", path, "DICOM").dcmread(path, stop_before_pixels=True, force=True)
            names, series, frames = self.describe(file)
            self._names = {number: str(name or f"Segment_{number}") for number, name in names.items()}
            self._series = {str(each.SeriesInstanceUID) for each in series if each.get("SeriesInstanceUID")}
            self._frames = {str(each.get("FrameOfReferenceUID") or "") for each in frames} - {""}
        self.names = tuple(dict.fromkeys(self._names.values()))

    @classmethod
    def claims(cls, path: Path) -> bool:
        if is_dicom(path):
            library("pydicom", path, "DICOM")
            with suppress(InputError), reading_dicom(path):
                return read_header(path).get("Modality") == cls.modality
        return False

    def describe(self, file: Any) -> tuple[dict[int, Any], Iterable[Any], Iterable[Any]]:
        """Each segment's name by its number, and the items that name its series and frames of reference."""
        raise NotImplementedError

    def slices(self, image: ImageSource) -> Iterable[tuple[int, np.ndarray, np.ndarray]]:
        """Pieces that are one slice thick, by their segment's number."""
        raise NotImplementedError

    def covers(self, image: ImageSource) -> bool:
        if not isinstance(image, SeriesSource):
            return False
        first = image.slices[0]
        return first.series in self._series if self._series else first.frame_of_reference in self._frames

    def pieces(self, image: ImageSource) -> Iterable[Piece]:
        # Series in one frame of reference, such as PET and CT, may share a mask.
        if (
            isinstance(image, SeriesSource)
            and (self._series or self._frames)
            and not (self.covers(image) or image.slices[0].frame_of_reference in self._frames)
        ):
            raise InputError(
                f"{self.path} was drawn on another scan than {image.path}; give each series its own mask"
            )
        if not image.geometry.placed:
            raise InputError(f"{image.path} has no place in the patient, so {self.path} cannot be put on it")
        with reading_dicom(self.path):
            for number, inside, affine in self.slices(image):
                if not self.is_dropped(number):
                    yield Piece(self._names[number], inside, affine)

    def is_dropped(self, number: int) -> bool:
        return self._names[number] in self.dropped

    def on_slice(self, image: ImageSource, points: np.ndarray) -> tuple[int, np.ndarray]:
        """For `(N, 3)` LPS points in one slice: the scan's axis across it, and their voxel indices."""
        to_voxels = np.linalg.inv(LPS_TO_RAS @ image.geometry.placement)
        voxels = points @ to_voxels[:3, :3].T + to_voxels[:3, 3]
        off = np.abs(voxels - voxels[0].round()).max(axis=0)
        if not off.min() <= SLACK:
            raise InputError(f"{self.path} is not drawn on the slices of {image.path}; {EXPORT}")
        # Where a shape is too thin to tell, it is on the stored slices.
        return 2 if off[2] <= SLACK else int(off.argmin()), voxels


class DicomSeg(DicomMask):
    """Read through highdicom. Each frame says where it lies, and empty ones are usually left out."""

    title, modality = "DICOM SEG", "SEG"

    def describe(self, file: Any) -> tuple[dict[int, Any], Iterable[Any], Iterable[Any]]:
        # Only a label map has a segment 0, which is its background.
        segments = [each for each in file.SegmentSequence if each.SegmentNumber]
        names = {int(each.SegmentNumber): each.get("SegmentLabel") for each in segments}
        return names, file.get("ReferencedSeriesSequence", ()), [file]

    def slices(self, image: ImageSource) -> Iterator[tuple[int, np.ndarray, np.ndarray]]:
        seg = library("highdicom", self.path, "a DICOM SEG").seg.segread(self.path)
        if seg.Rows * seg.Columns > MAX_PIXELS:
            raise InputError(f"{self.path} has frames above the limit of {MAX_PIXELS:,} pixels; {EXPORT}")
        half = seg.get("MaximumFractionalValue", 1) / 2
        taken, stated_step = set(), 0.0
        for index in range(len(seg.PerFrameFunctionalGroupsSequence)):
            measures = _frame_group(seg, index, "PixelMeasuresSequence")
            origin = np.array(_frame_group(seg, index, "PlanePositionSequence").ImagePositionPatient, float)
            directions = _frame_group(seg, index, "PlaneOrientationSequence").ImageOrientationPatient
            steps = np.array(directions, float).reshape(2, 3)
            steps *= np.array(measures.PixelSpacing, float)[::-1, None]
            corners = origin + np.array([[0, 0], [seg.Columns, 0], [0, seg.Rows]]) @ steps
            axis, voxels = self.on_slice(image, corners)
            taken.add(round(voxels[0, axis]))
            stated_step = abs(float(measures.get("SpacingBetweenSlices") or 0)) / image.spacing[axis]

            affine = LPS_TO_RAS @ np.vstack([np.c_[steps.T, np.zeros(3), origin], [0, 0, 0, 1]])
            affine[:, 2] = image.geometry.placement[:, axis]
            frame = seg.get_stored_frame(index + 1).T[..., None]
            if seg.SegmentationType == "LABELMAP":
                yield from ((int(number), frame == number, affine) for number in np.unique(frame) if number)
            else:
                segment = _frame_group(seg, index, "SegmentIdentificationSequence")
                yield int(segment.ReferencedSegmentNumber), frame > half, affine
        # Some programs give the thickness as the spacing, so the frames must bear it out.
        if stated_step > 1.5 and len(taken) > 1 and np.diff(sorted(taken)).min() > 1:
            raise InputError(f"{self.path} has thicker slices than {image.path}; {EXPORT}")


def _frame_group(seg: Any, frame: int, key: str) -> Any:
    """A frame's own functional group, or else the one that all frames share."""
    own = seg.PerFrameFunctionalGroupsSequence[frame].get(key)
    return (own or seg.SharedFunctionalGroupsSequence[0].get(key))[0]


class _Contour(NamedTuple):
    """`(N, 2)` points in the voxel indices of a slice. With `xor`, it inverts all that it encloses."""

    points: np.ndarray
    xor: bool


class Rtstruct(DicomMask):
    """Read through pydicom: closed contours in millimetres."""

    title, modality = "RTSTRUCT", "RTSTRUCT"

    def describe(self, file: Any) -> tuple[dict[int, Any], Iterable[Any], Iterable[Any]]:
        closed = {number for number, _ in _closed_contours(file)}
        regions = [each for each in file.StructureSetROISequence if each.ROINumber in closed]
        frames = file.get("ReferencedFrameOfReferenceSequence", ())
        studies = [study for frame in frames for study in frame.get("RTReferencedStudySequence", ())]
        series = [each for study in studies for each in study.get("RTReferencedSeriesSequence", ())]
        return {int(each.ROINumber): each.get("ROIName") for each in regions}, series, frames

    def slices(self, image: ImageSource) -> Iterator[tuple[int, np.ndarray, np.ndarray]]:
        file = library("pydicom", self.path, "DICOM").dcmread(self.path, force=True)
        by_slice: dict[tuple[int, int, int], dict[bytes, _Contour]] = defaultdict(dict)
        for number, item in _closed_contours(file):
            if self.is_dropped(number):
                continue
            axis, voxels = self.on_slice(image, _contour_points(item))
            contour = _Contour(np.delete(voxels, axis, axis=1), item.ContourGeometricType == _CLOSED_XOR)
            # Keyed by its points, so that a contour which is listed twice is no hole in itself.
            by_slice[number, axis, round(voxels[0, axis])][contour.points.tobytes()] = contour
        for (number, axis, index), contours in by_slice.items():
            # What lies outside the scan is filled too, within reason, so that it can be reported.
            sides = np.delete(image.shape, axis)
            points = np.concatenate([contour.points for contour in contours.values()])
            start, stop = _bounds(points, -sides, 2 * sides)
            shifted = [contour._replace(points=contour.points - start) for contour in contours.values()]
            shift = np.eye(4)
            shift[:3, 3] = np.insert(start, axis, index)
            inside = _fill(shifted, tuple(stop - start))
            yield number, np.expand_dims(inside, axis), image.geometry.placement @ shift


def _closed_contours(file: Any) -> Iterator[tuple[int, Any]]:
    """With the number of their region. Points, such as the isocentre, and lines enclose nothing."""
    for region in file.get("ROIContourSequence", ()):
        for item in region.get("ContourSequence", ()):
            if item.ContourGeometricType in (_CLOSED, _CLOSED_XOR):
                yield int(region.ReferencedROINumber), item


def _contour_points(item: Any) -> np.ndarray:
    values = item.ContourData
    if isinstance(
        values, bytes
    ):  # past 64 KiB they are stored with the type UN, which pydicom leaves as it is
        values = values.strip(b"\0 ").split(b"\\")
    return np.array(values, float).reshape(-1, 3)


def _fill(contours: Sequence[_Contour], shape: tuple[int, ...]) -> np.ndarray:
    """The voxels of one region on one slice. A contour is a hole if larger ones cover all of it."""
    cover = np.zeros(shape, np.int32)  # by how many contours
    for contour in sorted(contours, key=_area, reverse=True):
        start, stop = _bounds(contour.points, 0, shape)
        under = cover[start[0] : stop[0], start[1] : stop[1]]
        interior, edge = _voxels_of(contour.points - start, under.shape)
        if contour.xor:
            under[interior] = under[interior] == 0
            under[edge] = 1
        elif under[interior | edge].all():
            under[interior] -= 1
        else:
            under[interior | edge] += 1
    return cover > 0


def _bounds(points: np.ndarray, least: Any, most: Any) -> tuple[np.ndarray, np.ndarray]:
    """The start and stop of the voxels around the points, within these limits."""
    start, stop = np.floor(points.min(axis=0)), np.ceil(points.max(axis=0)) + 1
    return start.clip(least, most).astype(int), stop.clip(least, most).astype(int)


def _area(contour: _Contour) -> float:
    x, y = contour.points.T
    return abs(x @ np.roll(y, 1) - y @ np.roll(x, 1)) / 2


def _voxels_of(points: np.ndarray, shape: tuple[int, ...]) -> tuple[np.ndarray, np.ndarray]:
    """Those whose centres are inside a contour, and those that it was traced through.

    Programs that trace a mask, such as rt-utils, join the centres of its outermost voxels.
    """
    edge = np.zeros(shape, bool)
    if np.abs(points - points.round()).max() <= _ON_CENTRE:
        points = points.round()
        centres = _centres_along(points.astype(int), max(shape))
        edge[tuple(centres[((centres >= 0) & (centres < shape)).all(axis=1)].T)] = True
    inside = polygon(points).holds(np.arange(shape[1]), np.arange(shape[0])).T
    return inside & ~edge, edge


def _centres_along(corners: np.ndarray, most: int) -> np.ndarray:
    """The whole-numbered points on a closed path, up to the `most` on each of its sides."""
    sides = np.roll(corners, -1, axis=0) - corners
    lengths = np.gcd(*sides.T).clip(min=1)
    steps, counts = sides // lengths[:, None], lengths.clip(max=most)
    side = np.repeat(np.arange(len(corners)), counts)
    along = np.arange(len(side)) - (counts.cumsum() - counts)[side]
    return corners[side] + along[:, None] * steps[side]
