"""Which shape a pixel belongs to where several hold it. docs/annotations.md states the rules.

A shape that a person drew or edited lies above one that is still as a model made it. A shape that lies inside
another stays on top of it. Otherwise the later shape covers the earlier one.
"""

from collections.abc import Callable, Iterable, Sequence

import numpy as np

from seg_uncertainty.data.annotations.source import IGNORE, LABELLED, is_mark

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


def _is_label(name: str) -> bool:
    return name != LABELLED and not is_mark(name)
