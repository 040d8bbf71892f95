"""What the annotation tools' formats share: for each image, a list of shapes in its pixels."""

from collections.abc import Callable, Collection, Iterable
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from seg_uncertainty.core.errors import InputError
from seg_uncertainty.data.annotations.areas import Area, centres, drawn_shape, layers_of
from seg_uncertainty.data.annotations.source import AnnotationFile, Layers
from seg_uncertainty.data.formats.source import ImageSource, format_shape

# A name, and what makes its area once the image's size is checked.
Shape = tuple[str, Callable[[], Area]]


class Drawing(NamedTuple):
    """An image's height and width, if the file gives them, and its shapes from the bottom up."""

    size: tuple[int, int] | None
    shapes: list[Shape]


class DrawingFile(AnnotationFile):
    """A file of shapes in pixels. A format's constructor calls `add` for each image."""

    def __init__(self, path: Path, declared: Iterable[str] = ()) -> None:
        super().__init__(path)
        self._declared = dict.fromkeys(declared)
        self._drawings: dict[str, Drawing] = {}
        self._drawn: set[str] = set()
        self.entries = self._drawings.keys()

    def add(self, entry: str, height: int | None, width: int | None, shapes: list[Shape]) -> None:
        if entry in self._drawings:
            raise InputError(f"{self.path} lists {entry!r:.200} twice; keep one, or rename the images")
        self._drawings[entry] = Drawing((int(height), int(width)) if height and width else None, shapes)
        self._drawn.update(self.names_in(entry))

    def pass_over(self, kind: object) -> None:
        self.remarks.add(f"shapes of the kind {kind!r:.40} are passed over")

    @cached_property
    def names(self) -> tuple[str, ...]:  # type: ignore[override]
        return (*self._declared, *sorted(self._drawn - self._declared.keys()))

    def names_in(self, entry: str) -> Collection[str]:
        return {name for name, _ in self._drawings[entry].shapes}

    def layers(self, image: ImageSource, entry: str) -> Layers:
        (size, shapes), shape = self._drawings[entry], drawn_shape(image)
        if size and size != shape:
            turned = "; one is turned, maybe by an EXIF tag" * (size == shape[::-1])
            raise InputError(
                f"the shapes in {self.path} are drawn on {format_shape(size)} pixels, and {image.path} is "
                f"{format_shape(shape)}{turned}; give the images that were annotated"
            )
        areas = [(name, make()) for name, make in shapes]
        if 0 < max((max(area.box) for _, area in areas), default=0) <= 1:
            raise InputError(
                f"the shapes in {self.path} all lie in the first pixel of {image.path}; give their "
                "coordinates in pixels, not as shares of the image"
            )
        return lambda window: layers_of(areas, *centres(image, window))
