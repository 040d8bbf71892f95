"""3D Slicer's .seg.nrrd: label maps in layers, and in the header the layer and label of each segment."""

import re
from collections.abc import Iterator
from pathlib import Path

from seg_uncertainty.data.annotations.segments import Piece, Segments
from seg_uncertainty.data.formats.itk import NrrdSource, header_text
from seg_uncertainty.data.formats.source import ImageSource


class SegNrrd(Segments):
    title = ".seg.nrrd"

    def __init__(self, path: Path) -> None:
        super().__init__(path)
        notes = NrrdSource(path).notes()
        numbers = sorted({int(found[1]) for key in notes if (found := re.match(r"Segment(\d+)_", key))})
        self._segments = [_segment(notes, number) for number in numbers]
        self.names = tuple(dict.fromkeys(name for name, _, _ in self._segments))

    @classmethod
    def claims(cls, path: Path) -> bool:
        """By its header, since Slicer also saves it as plain .nrrd. One without segments holds ids."""
        is_nrrd = path.name.lower().endswith(NrrdSource.extensions)
        return is_nrrd and bool(re.search(rb"\nSegment\d+_", header_text(path)))

    def pieces(self, image: ImageSource) -> Iterator[Piece]:
        with NrrdSource(self.path) as source:
            voxels = source.read()[0]
            for name, layer, label in self._segments:
                if name not in self.dropped:
                    values = voxels[..., layer]
                    yield Piece(name, values == label if label else values != 0, source.geometry.affine)


def _segment(notes: dict[str, str], number: int) -> tuple[str, int, int]:
    """Its name, layer and label. Before Slicer 4.11 each had a layer of its own, and no label."""
    label = notes.get(f"Segment{number}_LabelValue")
    layer = notes.get(f"Segment{number}_Layer", number if label is None else 0)
    name = notes.get(f"Segment{number}_Name") or f"Segment_{number + 1}"
    return name, int(layer), 0 if label is None else int(label)
