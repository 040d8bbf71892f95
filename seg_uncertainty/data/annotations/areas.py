"""Which pixels a shape holds. Pixel i reaches from i to i + 1, and lies inside if its centre does."""

from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import numpy as np

from seg_uncertainty.core.errors import InputError
from seg_uncertainty.core.windows import Window
from seg_uncertainty.data.formats.source import ImageSource

Box = tuple[float, float, float, float]  # left, top, right and bottom

_PIXELS_AT_ONCE = 2**20


class Area(NamedTuple):
    """`holds(ys, xs)` tests a grid of rising coordinates, all within the `box`."""

    box: Box
    holds: Callable[[np.ndarray, np.ndarray], np.ndarray]

    def within(self, ys: np.ndarray, xs: np.ndarray) -> tuple[np.ndarray, Window] | None:
        """Its pixels in the part of a grid that its box reaches, and that part. None if it reaches none."""
        left, top, right, bottom = self.box
        rows = slice(*ys.searchsorted((top, bottom)))
        columns = slice(*xs.searchsorted((left, right)))
        if rows.start >= rows.stop or columns.start >= columns.stop:
            return None
        return self.holds(ys[rows], xs[columns]), (rows, columns)

    def on(self, ys: np.ndarray, xs: np.ndarray) -> np.ndarray:
        """Its pixels on all of a grid."""
        pixels = np.zeros((len(ys), len(xs)), bool)
        if found := self.within(ys, xs):
            inside, at = found
            pixels[at] = inside
        return pixels


NOTHING = Area((0, 0, 0, 0), lambda ys, xs: np.zeros((len(ys), len(xs)), bool))


def drawn_shape(image: ImageSource) -> tuple[int, ...]:
    """The size at which shapes were drawn on an image."""
    if len(image.shape) != 2:
        raise InputError(f"{image.path} is a volume, and flat shapes cannot be its mask")
    return image.full_shape or image.shape


def centres(image: ImageSource, window: Window) -> list[np.ndarray]:
    """Of a window's rows and columns, in the coordinates of the shapes."""
    axes = zip(window, drawn_shape(image), image.shape, strict=True)
    return [(np.arange(part.start, part.stop) + 0.5) * (drawn / size) for part, drawn, size in axes]


def as_points(values: object) -> np.ndarray:
    """`(N, 2)`, from pairs or a flat list."""
    points = np.asarray(values, float).reshape(-1, 2)
    if not (np.abs(points) < 2**31).all():
        raise ValueError("a coordinate is out of range")
    return points


def polygon(*rings: np.ndarray) -> Area:
    """An outline and its holes: what lies behind an odd number of edges."""
    starts = np.concatenate(rings)
    ends = np.concatenate([np.roll(ring, -1, axis=0) for ring in rings])
    if not len(starts):
        return NOTHING

    def holds(ys: np.ndarray, xs: np.ndarray) -> np.ndarray:
        # Each edge is repeated for each row that it crosses.
        first, last = np.sort(ys.searchsorted([starts[:, 1], ends[:, 1]]), axis=0)
        counts = last - first
        edges = np.repeat(np.arange(len(counts)), counts)
        rows = np.arange(len(edges)) - (counts.cumsum() - last)[edges]
        x, y = starts[edges].T
        dx, dy = (ends[edges] - starts[edges]).T
        columns = xs.searchsorted(x + (ys[rows] - y) * dx / dy)
        crossings = np.zeros((len(ys), len(xs) + 1), np.uint8)
        np.add.at(crossings, (rows, columns), np.uint8(1))
        return (crossings.cumsum(axis=1, dtype=np.uint8)[:, :-1] & 1).view(bool)

    return Area((*starts.min(axis=0), *starts.max(axis=0)), holds)


def rectangle(box: Sequence[float], degrees: float = 0, pivot: Sequence[float] | None = None) -> Area:
    """Turned clockwise about the `pivot`, or else about its centre."""
    left, top, right, bottom = box
    corners = as_points([left, top, right, top, right, bottom, left, bottom])
    if not degrees:
        return polygon(corners)
    centre = corners.mean(axis=0) if pivot is None else np.array(pivot)
    cos, sin = np.cos(np.radians(degrees)), np.sin(np.radians(degrees))
    return polygon((corners - centre) @ [[cos, sin], [-sin, cos]] + centre)


def ellipse(centre: Iterable[float], radii: Iterable[float], degrees: float = 0) -> Area:
    """Turned clockwise."""
    x, y = centre
    across, down = radii
    cos, sin = np.cos(np.radians(degrees)), np.sin(np.radians(degrees))

    def holds(ys: np.ndarray, xs: np.ndarray) -> np.ndarray:
        dx, dy = xs - x, ys[:, None] - y
        return np.hypot((dx * cos + dy * sin) * down, (dy * cos - dx * sin) * across) < across * down

    reach = max(across, down)
    return Area((x - reach, y - reach, x + reach, y + reach), holds)


def bitmap(inside: np.ndarray, left: int = 0, top: int = 0) -> Area:
    """Only the part that holds something is kept."""
    if not inside.any():
        return NOTHING
    x, y, width, height = bounding_box(inside)
    kept = inside[y : y + height, x : x + width].astype(bool)
    left, top = left + x, top + y

    def holds(ys: np.ndarray, xs: np.ndarray) -> np.ndarray:
        return kept[np.ix_((ys - top).astype(int), (xs - left).astype(int))]

    return Area((left, top, left + width, top + height), holds)


def runs(lengths: np.ndarray, shape: Sequence[int], left: int = 0, top: int = 0) -> Area:
    """Row by row, runs that are outside and inside in turn. They are looked up, and never unpacked."""
    height, width = shape
    if min(shape) < 0 or lengths.min(initial=0) < 0 or lengths.sum(dtype=float) != height * width:
        raise ValueError("a mask's runs do not add up to its size")
    ends = lengths.cumsum()
    filled = lengths[1::2] > 0
    if not filled.any():
        return NOTHING
    first_rows, first_columns = np.divmod((ends - lengths)[1::2][filled], width)
    last_rows, last_columns = np.divmod(ends[1::2][filled] - 1, width)
    wraps = (first_rows != last_rows).any()
    start, stop = (0, width) if wraps else (first_columns.min(), last_columns.max() + 1)

    def holds(ys: np.ndarray, xs: np.ndarray) -> np.ndarray:
        rows = (ys - top).astype(np.int64)
        columns = (xs - left).astype(np.int64)
        inside = np.empty((len(rows), len(columns)), bool)
        step = max(1, _PIXELS_AT_ONCE // len(columns))
        for row in range(0, len(rows), step):
            places = rows[row : row + step, None] * width + columns
            inside[row : row + step] = ends.searchsorted(places, "right") & 1
        return inside

    return Area((left + start, top + first_rows[0], left + stop, top + last_rows[-1] + 1), holds)


def transposed(area: Area) -> Area:
    left, top, right, bottom = area.box
    return Area((top, left, bottom, right), lambda ys, xs: area.holds(xs, ys).T)


def difference(area: Area, other: Area) -> Area:
    return Area(area.box, lambda ys, xs: area.holds(ys, xs) & ~other.on(ys, xs))


def run_lengths(inside: np.ndarray) -> np.ndarray:
    """What `runs` reads. The first run is outside, and may be empty."""
    changes = np.flatnonzero(np.diff(inside.ravel(), prepend=False))
    return np.diff(changes, prepend=0, append=inside.size)


def bounding_box(inside: np.ndarray) -> tuple[int, int, int, int]:
    """The left, top, width and height."""
    rows = np.flatnonzero(inside.any(axis=1)).tolist()
    columns = np.flatnonzero(inside.any(axis=0)).tolist()
    return columns[0], rows[0], columns[-1] + 1 - columns[0], rows[-1] + 1 - rows[0]
