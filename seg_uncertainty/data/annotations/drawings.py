"""What the annotation tools' formats share: for each image, a list of shapes in its pixels."""

import math
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from functools import cache, cached_property
from pathlib import Path
from typing import NamedTuple

import numpy as np

from seg_uncertainty.core.errors import InputError
from seg_uncertainty.core.windows import Window
from seg_uncertainty.data.annotations.areas import Area, centres, drawn_shape
from seg_uncertainty.data.annotations.source import AnnotationFile, Layer, Layers, is_mark
from seg_uncertainty.data.annotations.stacking import INSIDE, RepaintedShapes, stacking_order
from seg_uncertainty.data.formats.source import ImageSource, format_shape

# A shape is compared with others at so many of its rows and columns at most.
_SAMPLES = 1024


class Shape(NamedTuple):
    """One shape of a file.

    Attributes:
        area: Makes it, once the image's size is checked.
        edited: False if it is still as a model made it.
        brushed: Whether it is a mask of pixels. An outline cannot leave out what lies inside it.
        repainted: Whether it is a model's mask that a person painted on, and so one of the `RepaintedShapes`.
    """

    name: str
    area: Callable[[], Area]
    edited: bool = True
    brushed: bool = False
    repainted: bool = False


class ExportedShape(NamedTuple):
    """A shape to write: the pixels of its image that are `inside` it. A mark has a `score`."""

    name: str
    inside: np.ndarray
    score: float | None = None


class ExportedImage(NamedTuple):
    """An image to write, by its path below the folder of pictures, and why it was chosen."""

    name: str
    height: int
    width: int
    shapes: Iterable[ExportedShape]
    reason: str


class _Drawing(NamedTuple):
    """An image's height and width, if the file gives them, and its shapes in the file's order."""

    size: tuple[int, int] | None
    shapes: list[Shape]


class DrawingFile(AnnotationFile):
    """A file of shapes in pixels. A format's constructor calls `add` for each image."""

    def __init__(self, path: Path, declared: Iterable[str] = ()) -> None:
        super().__init__(path)
        self._declared = dict.fromkeys(declared)
        self._drawings: dict[str, _Drawing] = {}
        self._drawn: set[str] = set()
        self._orders: dict[tuple[str, tuple[int, ...]], list[int]] = {}
        self.entries = self._drawings.keys()

    def add(self, entry: str, height: int | None, width: int | None, shapes: list[Shape]) -> None:
        if entry in self._drawings:
            raise InputError(f"{self.path} lists {entry!r:.200} twice; keep one, or rename the images")
        size = (int(height), int(width)) if height and width else None
        self._drawings[entry] = _Drawing(size, shapes)
        self._drawn.update(self.names_in(entry))

    def pass_over(self, kind: object) -> None:
        """For lines and points, which hold no pixel."""
        self.remarks.add(f"shapes of the kind {kind!r:.40} are passed over")

    def unread(self, kind: object) -> InputError:
        """For a kind that may hold pixels, which would otherwise be taken as background."""
        return InputError(
            f"{self.path} has shapes of the kind {kind!r:.40}, which we do not read; convert them to "
            "polygons or masks"
        )

    @cached_property
    def names(self) -> tuple[str, ...]:  # type: ignore[override]
        return (*self._declared, *sorted(self._drawn - self._declared.keys()))

    def names_in(self, entry: str) -> Collection[str]:
        return {shape.name for shape in self._drawings[entry].shapes}

    def layers(self, image: ImageSource, entry: str) -> Layers:
        stated, shapes = self._drawings[entry]
        size = drawn_shape(image)
        if stated and stated != size:
            hint = "; one is turned, maybe by an EXIF tag" if stated == size[::-1] else ""
            raise InputError(
                f"the shapes in {self.path} are drawn on {format_shape(stated)} pixels, and {image.path} is "
                f"{format_shape(size)}{hint}; give the images that were annotated"
            )
        areas = [shape.area() for shape in shapes]
        if 0 < max((max(area.box) for area in areas), default=0) <= 1 and not shapes[0].brushed:
            raise InputError(
                f"the shapes in {self.path} all lie in the first pixel of {image.path}; give their "
                "coordinates in pixels, not as shares of the image"
            )
        overlaps = _Overlaps(shapes, areas, size)
        if (entry, size) not in self._orders:
            self._orders[entry, size] = overlaps.order()

        def draw(window: Window) -> Iterator[Layer]:
            ys, xs = centres(image, window)
            repaints = RepaintedShapes((len(ys), len(xs)), overlaps.lies_inside)
            for index in self._orders[entry, size]:
                if found := areas[index].within(ys, xs):
                    layer = Layer(shapes[index].name, *found)
                    yield layer
                    if shapes[index].repainted:
                        yield from repaints.add(index, layer)

        return draw


class _Overlaps:
    """How one image's shapes lie in each other. It is found on the whole image, so all windows agree."""

    def __init__(self, shapes: Sequence[Shape], areas: Sequence[Area], size: tuple[int, ...]) -> None:
        self._shapes, self._areas, self._size = shapes, areas, size
        self._pixels = cache(self._count_pixels)

    def order(self) -> list[int]:
        pairs = [pair for pair in self._close_pairs() if self._may_stay_on_top(*pair)]
        pairs.sort(key=lambda pair: -self._pixels(pair[1]))
        names = [shape.name for shape in self._shapes]
        edited = [shape.edited for shape in self._shapes]
        return stacking_order(names, edited, pairs, self.lies_inside)

    def lies_inside(self, inner: int, outer: int) -> bool:
        return self._pixels(inner) < self._pixels(outer) and self._share_in(inner, outer) >= INSIDE

    def _close_pairs(self) -> Iterator[tuple[int, int]]:
        """Each shape whose box has its centre in the box of a shape of another class, and that shape."""
        names, classes = np.unique([shape.name for shape in self._shapes], return_inverse=True)
        if len(names) < 2:
            return
        boxes = np.array([area.box for area in self._areas], float)
        xs, ys = (boxes[:, :2] + boxes[:, 2:]).T / 2
        by_x = np.argsort(xs)
        rising = xs[by_x]
        for outer, (left, top, right, bottom) in enumerate(boxes):
            near = by_x[slice(*rising.searchsorted((left, right)))]
            near = near[(top <= ys[near]) & (ys[near] < bottom) & (classes[near] != classes[outer])]
            yield from ((inner, outer) for inner in near.tolist())

    def _may_stay_on_top(self, inner: int, outer: int) -> bool:
        if is_mark(self._shapes[inner].name) or is_mark(self._shapes[outer].name):
            return False
        if self._shapes[inner].edited or not self._shapes[outer].edited:
            return True
        # The editor of an outline saw the later shape on top of it, and could not leave that out.
        return inner > outer and not self._shapes[outer].brushed

    def _share_in(self, inner: int, outer: int) -> float:
        ys, xs, _ = self._samples(inner)
        own = self._areas[inner].on(ys, xs)
        shared = own & self._areas[outer].on(ys, xs)
        return int(shared.sum()) / max(1, int(own.sum()))

    def _count_pixels(self, index: int) -> int:
        ys, xs, weight = self._samples(index)
        return weight * int(self._areas[index].on(ys, xs).sum())

    def _samples(self, index: int) -> tuple[np.ndarray, np.ndarray, int]:
        """A grid over a shape's box, and the number of pixels that each of its points stands for."""
        left, top, right, bottom = self._areas[index].box
        ys, down = _spread_over(top, bottom, self._size[0])
        xs, across = _spread_over(left, right, self._size[1])
        return ys, xs, down * across


def _spread_over(start: float, stop: float, size: int) -> tuple[np.ndarray, int]:
    """Evenly spaced centres of the image's pixels from `start` to `stop`, and their distance."""
    first, last = max(0, math.floor(start)), min(size, math.ceil(stop))
    step = max(1, math.ceil((last - first) / _SAMPLES))
    return np.arange(first, last, step) + 0.5, step
