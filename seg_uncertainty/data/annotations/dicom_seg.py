"""DICOM SEG, through highdicom. Each frame says where it lies, and empty ones are usually left out."""

from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from seg_uncertainty.core.errors import InputError
from seg_uncertainty.core.limits import MAX_PIXELS
from seg_uncertainty.data.annotations.dicom_masks import DicomMask
from seg_uncertainty.data.formats.placing import EXPORT
from seg_uncertainty.data.formats.scan import LPS_TO_RAS, library
from seg_uncertainty.data.formats.source import ImageSource


class DicomSeg(DicomMask):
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
        shared, scan = (seg.get("SharedFunctionalGroupsSequence") or [{}])[0], image.geometry.placement
        half = seg.get("MaximumFractionalValue", 1) / 2
        taken, apart = set(), 0.0
        for index, own in enumerate(seg.PerFrameFunctionalGroupsSequence):
            position, plane, measures, segment = (
                (own.get(key) or shared.get(key) or [None])[0]
                for key in (
                    "PlanePositionSequence",
                    "PlaneOrientationSequence",
                    "PixelMeasuresSequence",
                    "SegmentIdentificationSequence",
                )
            )
            origin = np.array(position.ImagePositionPatient, float)
            steps = np.array(plane.ImageOrientationPatient, float).reshape(2, 3)
            steps *= np.array(measures.PixelSpacing, float)[::-1, None]
            corners = origin + np.array([[0, 0], [seg.Columns, 0], [0, seg.Rows]]) @ steps
            axis, voxels = self.on_slice(image, corners)
            taken.add(round(voxels[0, axis]))
            apart = abs(float(measures.get("SpacingBetweenSlices") or 0)) / image.spacing[axis]
            affine = LPS_TO_RAS @ np.vstack([np.c_[steps.T, np.zeros(3), origin], [0, 0, 0, 1]])
            affine[:, 2] = scan[:, axis]
            frame = seg.get_stored_frame(index + 1).T[..., None]
            if seg.SegmentationType == "LABELMAP":
                yield from ((int(number), frame == number, affine) for number in np.unique(frame) if number)
            else:
                yield int(segment.ReferencedSegmentNumber), frame > half, affine
        # Some programs give the thickness as the spacing, so the frames must bear it out.
        if apart > 1.5 and len(taken) > 1 and np.diff(sorted(taken)).min() > 1:
            raise InputError(f"{self.path} has thicker slices than {image.path}; {EXPORT}")
