"""Which shape a pixel belongs to where several hold it. docs/annotations.md states the rules.

A shape that a person drew or edited lies above one that is still as a model made it. A shape that lies inside
another stays on top of it. Otherwise the later shape covers the earlier one.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence

import numpy as np

from seg_uncertainty.data.annotations.source import IGNORE, LABELLED, Layer, is_mark

# The share of a shape that must lie in another, since outlines that are drawn by hand stray a little.
INSIDE = 0.95


def stacking_order(
    names: Sequence[str],
    edited: Sequence[bool],
    pairs: Iterable[tuple[int, int]],
    lies_inside: Callable[[int, int], bool],
) -> list[int]:
    """The shapes' indices, from the bottom up.

    Each of the `pairs` is a shape and a larger one that may hold it. The largest holders come first.
    """
    lifted: dict[int, tuple[int, ...]] = {}

    def height(shape: int) -> tuple[int, ...]:
        return lifted.get(shape, (int(edited[shape]), shape))

    for inner, outer in pairs:
        if height(inner) > height(outer) or not _is_label(names[outer]):
            continue
        # Void was drawn over the shape to hide it.
        if outer > inner and names[outer].casefold() in (IGNORE, "void"):
            continue
        if lies_inside(inner, outer):
            lifted[inner] = (*height(outer), inner)
    if not lifted:
        return np.argsort(edited, kind="stable").tolist()
    return sorted(range(len(names)), key=height)


class RepaintedShapes:
    """The shapes in one window that a model made and a person then changed.

    No file shows which part of such a shape is new, and their order is only that of the classes. So where two
    of different classes overlap, the pixels are contested, unless the upper one `lies_inside` the lower.
    """

    def __init__(self, shape: tuple[int, int], lies_inside: Callable[[int, int], bool]) -> None:
        self._shape, self._lies_inside = shape, lies_inside
        self._names: dict[int, str] = {}
        self._topmost: np.ndarray | None = None

    def add(self, index: int, layer: Layer) -> Iterator[Layer]:
        """Take the next of them from the bottom up, and give what is to be void above it."""
        if not _is_label(layer.name):
            return
        if self._topmost is None:
            self._topmost = np.full(self._shape, -1, np.int32)
        under = self._topmost[layer.at]
        for lower in np.unique(under[layer.inside & (under >= 0)]).tolist():
            if self._names[lower] != layer.name and not self._lies_inside(index, lower):
                shared = layer.inside & (under == lower)
                yield Layer(IGNORE, shared, layer.at, contested=(self._names[lower], layer.name))
        under[layer.inside] = index
        self._names[index] = layer.name


def _is_label(name: str) -> bool:
    return name != LABELLED and not is_mark(name)
