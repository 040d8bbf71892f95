"""What DICOM SEG and RTSTRUCT share: they refer to a series, and are drawn slice by slice."""

from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from seg_uncertainty.core.errors import InputError
from seg_uncertainty.data.annotations.segments import Piece, Segments
from seg_uncertainty.data.formats.dicom_files import is_dicom, read_header, reading_dicom
from seg_uncertainty.data.formats.placing import EXPORT, SLACK
from seg_uncertainty.data.formats.scan import LPS_TO_RAS, library
from seg_uncertainty.data.formats.series import SeriesSource
from seg_uncertainty.data.formats.source import ImageSource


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
