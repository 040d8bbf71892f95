"""Windows: a slice for each spatial axis of an input."""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any, TypeVar

import numpy as np

Window = tuple[slice, ...]
T = TypeVar("T")


def whole(shape: Sequence[int]) -> Window:
    return tuple(slice(0, size) for size in shape)


def grid(shape: Sequence[int], sides: Sequence[int]) -> Iterator[Window]:
    """Disjoint windows with these sides, or less at the far edges, that cover `shape` in row-major order."""
    axes = [
        [slice(start, min(start + side, size)) for start in range(0, size, side)]
        for size, side in zip(shape, sides, strict=True)
    ]
    return itertools.product(*axes)


def widened(window: Window, margin: int, shape: Sequence[int]) -> Window:
    pairs = zip(window, shape, strict=True)
    return tuple(slice(max(0, part.start - margin), min(size, part.stop + margin)) for part, size in pairs)


def overlap(one: Window, other: Window) -> Window | None:
    pairs = zip(one, other, strict=True)
    shared = tuple(slice(max(a.start, b.start), min(a.stop, b.stop)) for a, b in pairs)
    return shared if all(part.start < part.stop for part in shared) else None


def part_of(values: Any, window: Window) -> Any:
    """A view of a window of an array's or tensor's last axes."""
    return values[(..., *window)]


def relative(wanted: Window, covered: Window) -> Window:
    """The window `wanted`, counted from the corner of `covered`."""
    pairs = zip(covered, wanted, strict=True)
    return tuple(slice(want.start - has.start, want.stop - has.start) for has, want in pairs)


def crop(values: Any, covered: Window, wanted: Window) -> Any:
    """The part of an array or tensor, whose last axes cover `covered`, that lies in `wanted`."""
    return part_of(values, relative(wanted, covered))


def nearest_pixels(old: int, new: int, part: slice = slice(None)) -> np.ndarray:
    """Along an axis resized from `old` pixels to `new`: the old pixel under the centre of each new one."""
    return (2 * np.arange(*part.indices(new)) + 1) * old // (2 * new)


def nearest_grid(old: Sequence[int], new: Sequence[int]) -> tuple[np.ndarray, ...]:
    """The index that resizes an array of the shape `old` to `new`, and mixes no values."""
    return np.ix_(*map(nearest_pixels, old, new))


def evenly_spaced(values: Sequence[T], most: int) -> list[T]:
    """Up to `most` of them, in order."""
    return [values[index] for index in nearest_pixels(len(values), min(most, len(values))).tolist()]
