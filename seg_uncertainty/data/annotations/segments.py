"""What the masks of scans share: named segments that lie somewhere in the patient, and may overlap."""

from collections.abc import Collection, Iterable, Iterator, Sequence
from copy import copy
from typing import NamedTuple, Self

import numpy as np

from seg_uncertainty.core.errors import InputError
from seg_uncertainty.core.windows import Window
from seg_uncertainty.data.annotations.source import AnnotationFile, Layer, Layers
from seg_uncertainty.data.formats.placing import Placer
from seg_uncertainty.data.formats.source import ImageSource


class Piece(NamedTuple):
    """The voxels that are `inside` a segment or a part of one, and their affine to RAS."""

    name: str
    inside: np.ndarray
    affine: np.ndarray


class Segments(AnnotationFile):
    """A format adds `pieces`, and leaves out of them the names that are `dropped`."""

    ordered = False
    of_segments = True
    dropped: Collection[str] = ()

    def without(self, names: Collection[str]) -> Self:
        """A couch or a body's outline need not fit the scan, nor take its memory."""
        rest = copy(self)
        rest.dropped = names
        return rest

    def pieces(self, image: ImageSource) -> Iterable[Piece]:
        raise NotImplementedError

    def layers(self, image: ImageSource, entry: str) -> Layers:
        if len(image.shape) != 3:
            raise InputError(f"{self.path} is the mask of a scan, and {image.path} is a picture")
        placer = Placer(self.path, image)
        boxes = []
        for piece in self.pieces(image):
            if placed := placer.place(piece.inside, piece.affine):
                box, inside = placed
                boxes.append(Layer(piece.name, inside, box))
        placer.finish()
        return layers_in_boxes(boxes)


def layers_in_boxes(boxes: Sequence[Layer]) -> Layers:
    """From layers that each lie `at` a box of the whole image."""

    def within(window: Window) -> Iterator[Layer]:
        for layer in boxes:
            pairs = zip(window, layer.at, strict=True)
            spans = [(max(a.start, b.start), min(a.stop, b.stop)) for a, b in pairs]
            if all(start < stop for start, stop in spans):
                yield Layer(layer.name, layer.inside[_seen_from(layer.at, spans)], _seen_from(window, spans))

    return within


def _seen_from(window: Window, spans: list[tuple[int, int]]) -> Window:
    pairs = zip(window, spans, strict=True)
    return tuple(slice(start - part.start, stop - part.start) for part, (start, stop) in pairs)
