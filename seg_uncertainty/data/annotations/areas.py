"""Which pixels a shape holds. Pixel i reaches from i to i + 1, and lies inside if its centre does."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from seg_uncertainty.core.errors import InputError
from seg_uncertainty.core.windows import Window
from seg_uncertainty.data.annotations.source import Layer
from seg_uncertainty.data.formats.source import ImageSource

Box = tuple[float, float, float, float]  # left, top, right and bottom


class Area(NamedTuple):
    """`holds(ys, xs)` tests a grid of rising coordinates, all within the `box`."""

    box: Box
    holds: Callable[[np.ndarray, np.ndarray], np.ndarray]


def drawn_shape(image: ImageSource) -> tuple[int, ...]:
    """The size at which shapes were drawn on an image."""
    if len(image.shape) != 2:
        raise InputError(f"{image.path} is a volume, and flat shapes cannot be its mask")
    return image.full_shape or image.shape


def centres(image: ImageSource, window: Window) -> list[np.ndarray]:
    """Of a window's rows and columns, in the coordinates of the shapes."""
    axes = zip(window, drawn_shape(image), image.shape, strict=True)
    return [(np.arange(part.start, part.stop) + 0.5) * (drawn / size) for part, drawn, size in axes]


def layers_of(areas: Iterable[tuple[str, Area]], ys: np.ndarray, xs: np.ndarray) -> Iterator[Layer]:
    for name, ((left, top, right, bottom), holds) in areas:
        rows, columns = slice(*ys.searchsorted((top, bottom))), slice(*xs.searchsorted((left, right)))
        if rows.start < rows.stop and columns.start < columns.stop:
            yield Layer(name, holds(ys[rows], xs[columns]), (rows, columns))


def as_points(values: object) -> np.ndarray:
    """`(N, 2)`, from pairs or a flat list."""
    points = np.asarray(values, float).reshape(-1, 2)
    if not (np.abs(points) < 2**31).all():
        raise ValueError("a coordinate is out of range")
    return points


def polygon(*rings: np.ndarray) -> Area:
    """An outline and its holes: what lies behind an odd number of edges."""
    starts, ends = np.concatenate(rings), np.concatenate([np.roll(ring, -1, axis=0) for ring in rings])

    def holds(ys: np.ndarray, xs: np.ndarray) -> np.ndarray:
        first, last = np.sort(ys.searchsorted([starts[:, 1], ends[:, 1]]), axis=0)
        counts = last - first
        edges = np.repeat(np.arange(len(counts)), counts)
        rows = np.arange(len(edges)) - (counts.cumsum() - last)[edges]
        (x, y), (dx, dy) = starts[edges].T, (ends[edges] - starts[edges]).T
        crossed = np.zeros((len(ys), len(xs) + 1), np.uint8)
        np.add.at(crossed, (rows, xs.searchsorted(x + (ys[rows] - y) * dx / dy)), np.uint8(1))
        return (crossed.cumsum(axis=1, dtype=np.uint8)[:, :-1] & 1).view(bool)

    return Area((*starts.min(axis=0), *starts.max(axis=0)) if len(starts) else (0, 0, 0, 0), holds)


def rectangle(box: Sequence[float], degrees: float = 0, pivot: Sequence[float] | None = None) -> Area:
    """Turned clockwise about the `pivot`, or else about its centre."""
    left, top, right, bottom = box
    corners = as_points([left, top, right, top, right, bottom, left, bottom])
    centre = corners.mean(axis=0) if pivot is None else np.array(pivot)
    cos, sin = np.cos(np.radians(degrees)), np.sin(np.radians(degrees))
    return polygon((corners - centre) @ [[cos, sin], [-sin, cos]] + centre if degrees else corners)


def ellipse(centre: Iterable[float], radii: Iterable[float], degrees: float = 0) -> Area:
    """Turned clockwise."""
    (x, y), (across, down) = centre, radii
    cos, sin, reach = np.cos(np.radians(degrees)), np.sin(np.radians(degrees)), max(across, down)

    def holds(ys: np.ndarray, xs: np.ndarray) -> np.ndarray:
        dx, dy = xs - x, ys[:, None] - y
        return np.hypot((dx * cos + dy * sin) * down, (dy * cos - dx * sin) * across) < across * down

    return Area((x - reach, y - reach, x + reach, y + reach), holds)


def bitmap(inside: np.ndarray, left: int = 0, top: int = 0) -> Area:
    """Only the part that holds something is kept."""
    rows, columns = np.flatnonzero(inside.any(axis=1)), np.flatnonzero(inside.any(axis=0))
    if not rows.size:
        return polygon(np.empty((0, 2)))
    kept = inside[rows[0] : rows[-1] + 1, columns[0] : columns[-1] + 1].astype(bool)
    left, top = left + columns[0], top + rows[0]
    box = (left, top, left + kept.shape[1], top + kept.shape[0])
    return Area(box, lambda ys, xs: kept[np.ix_((ys - top).astype(int), (xs - left).astype(int))])


def from_runs(lengths: np.ndarray, shape: Sequence[int]) -> np.ndarray:
    """Row by row, from runs that are outside and inside in turn."""
    if lengths.min(initial=0) < 0 or lengths.sum(dtype=float) != shape[0] * shape[1]:
        raise ValueError("a mask's runs do not add up to its size")
    return np.repeat(np.arange(len(lengths)) % 2 == 1, lengths).reshape(shape)
