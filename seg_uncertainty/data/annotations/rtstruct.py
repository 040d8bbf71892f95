"""DICOM RTSTRUCT, through pydicom: closed contours in millimetres. One inside another is a hole."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from seg_uncertainty.data.annotations.areas import polygon
from seg_uncertainty.data.annotations.dicom_masks import DicomMask
from seg_uncertainty.data.formats.scan import library
from seg_uncertainty.data.formats.source import ImageSource


class Rtstruct(DicomMask):
    title, modality = "RTSTRUCT", "RTSTRUCT"

    def describe(self, file: Any) -> tuple[dict[int, Any], Iterable[Any], Iterable[Any]]:
        # Points, such as the isocentre, and lines enclose nothing.
        closed = {number for number, _ in _contours(file)}
        regions = [each for each in file.StructureSetROISequence if each.ROINumber in closed]
        frames = file.get("ReferencedFrameOfReferenceSequence", ())
        studies = [study for frame in frames for study in frame.get("RTReferencedStudySequence", ())]
        series = [each for study in studies for each in study.get("RTReferencedSeriesSequence", ())]
        return {int(each.ROINumber): each.get("ROIName") for each in regions}, series, frames

    def slices(self, image: ImageSource) -> Iterator[tuple[int, np.ndarray, np.ndarray]]:
        rings = defaultdict(list)
        for number, contour in _contours(
            library("pydicom", self.path, "DICOM").dcmread(self.path, force=True)
        ):
            if self.is_dropped(number):
                continue
            axis, voxels = self.on_slice(image, np.array(contour.ContourData, float).reshape(-1, 3))
            rings[number, axis, round(voxels[0, axis])].append(np.delete(voxels, axis, axis=1))
        for (number, axis, index), outlines in rings.items():
            # What lies outside the scan is filled too, within reason, so that it can be reported.
            sides, points = np.delete(image.shape, axis), np.concatenate(outlines)
            start, stop = (np.ceil(ends).clip(-sides, 2 * sides) for ends in (points.min(0), points.max(0)))
            shift = np.eye(4)
            shift[:3, 3] = np.insert(start, axis, index)
            inside = polygon(*outlines).holds(*map(np.arange, start[::-1], stop[::-1])).T
            yield number, np.expand_dims(inside, axis), image.geometry.placement @ shift


def _contours(file: Any) -> Iterator[tuple[int, Any]]:
    for region in file.get("ROIContourSequence", ()):
        for contour in region.get("ContourSequence", ()):
            if contour.ContourGeometricType in ("CLOSED_PLANAR", "CLOSEDPLANAR_XOR"):
                yield int(region.ReferencedROINumber), contour
