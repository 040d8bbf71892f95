"""3D Slicer's .seg.nrrd: label maps in layers, and in the header the layer and label of each segment."""

import json
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from seg_uncertainty.core.atomic import write_text
from seg_uncertainty.core.classes import Color
from seg_uncertainty.data.annotations.segments import Piece, Segments
from seg_uncertainty.data.formats.itk import NrrdSource, header_text, write_nrrd
from seg_uncertainty.data.formats.scan import LPS_TO_RAS
from seg_uncertainty.data.formats.source import ImageSource

# Slicer knows a markups file by this name, and fetches nothing from it.
_MARKUPS_SCHEMA = (
    "https://raw.githubusercontent.com/Slicer/Slicer/main/Modules/Loadable/Markups/Resources/Schema/"
    "markups-schema-v1.0.0.json#"
)


class Segment(NamedTuple):
    """The voxels of one `layer` that hold its `label`, or any label if that is 0."""

    name: str
    layer: int
    label: int
    color: Color = (128, 128, 128)


class MarkupPoint(NamedTuple):
    voxel: np.ndarray
    label: str
    description: str


class SegNrrd(Segments):
    title = ".seg.nrrd"

    def __init__(self, path: Path) -> None:
        super().__init__(path)
        notes = NrrdSource(path).notes()
        numbers = sorted({int(found[1]) for key in notes if (found := re.match(r"Segment(\d+)_", key))})
        self._segments = [_segment(notes, number) for number in numbers]
        self.names = tuple(dict.fromkeys(segment.name for segment in self._segments))

    @classmethod
    def claims(cls, path: Path) -> bool:
        """By its header, since Slicer also saves it as plain .nrrd. One without segments holds ids."""
        is_nrrd = path.name.lower().endswith(NrrdSource.extensions)
        return is_nrrd and bool(re.search(rb"\nSegment\d+_", header_text(path)))

    def pieces(self, image: ImageSource) -> Iterator[Piece]:
        with NrrdSource(self.path) as source:
            voxels = source.read()[0]
            for name, layer, label, _ in self._segments:
                if name not in self.dropped:
                    values = voxels[..., layer]
                    yield Piece(name, values == label if label else values != 0, source.geometry.affine)


def _segment(notes: dict[str, str], number: int) -> Segment:
    """Before Slicer 4.11 each had a layer of its own, and no label."""
    label = notes.get(f"Segment{number}_LabelValue")
    layer = notes.get(f"Segment{number}_Layer", number if label is None else 0)
    name = notes.get(f"Segment{number}_Name") or f"Segment_{number + 1}"
    return Segment(name, int(layer), 0 if label is None else int(label))


def write_seg_nrrd(
    path: Path, layers: Sequence[np.ndarray], segments: Sequence[Segment], affine: np.ndarray
) -> None:
    """The `affine` leads from the voxels to RAS."""
    notes = {
        "Segmentation_MasterRepresentation": "Binary labelmap",
        "Segmentation_ContainedRepresentationNames": "Binary labelmap|",
        "Segmentation_ReferenceImageExtentOffset": "0 0 0",
    }
    for number, segment in enumerate(segments):
        fields = {
            "ID": f"Segment_{number + 1}",
            "Name": segment.name,
            "Color": " ".join(f"{part / 255:.6g}" for part in segment.color),
            "LabelValue": str(segment.label),
            "Layer": str(segment.layer),
            "Extent": " ".join(f"0 {size - 1}" for size in layers[0].shape),
        }
        notes |= {f"Segment{number}_{key}": text for key, text in fields.items()}
    voxels = np.stack(layers, axis=-1) if len(layers) > 1 else layers[0]
    write_nrrd(path, voxels, affine, notes, kind="list")


def write_markups(path: Path, points: Sequence[MarkupPoint], affine: np.ndarray) -> None:
    """Slicer's list of points, which it can jump its views to."""
    listed = []
    for point in points:
        position = (LPS_TO_RAS @ affine @ [*point.voxel, 1])[:3].tolist()
        listed.append(
            {"label": point.label, "description": point.description, "position": position, "locked": True}
        )
    markup = {"type": "Fiducial", "coordinateSystem": "LPS", "controlPoints": listed}
    write_text(path, json.dumps({"@schema": _MARKUPS_SCHEMA, "markups": [markup]}, indent=2) + "\n")
