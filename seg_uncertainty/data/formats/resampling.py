"""Reading an image on a coarser grid, a window at a time. No pixel depends on the window that it is in."""

import math
from collections.abc import Callable, Sequence

import numpy as np

from seg_uncertainty.core.windows import Window, grid, nearest_pixels
from seg_uncertainty.data.formats.source import Pixels

# For each new pixel along an axis, the old ones that it covers and their shares: `(taps, pixels)` each.
Taps = tuple[np.ndarray, np.ndarray]

# About so many old pixels a side are held at once.
_SIDE = 1024


def resampled(
    read: Callable[[Window], Pixels], old: Sequence[int], new: Sequence[int], window: Window, *, average: bool
) -> Pixels:
    """A window of the grid `new`, which has the extent of `old`: means by area, or the central pixels."""
    if tuple(old) == tuple(new):
        return read(window)
    spans = [range(*part.indices(size)) for part, size in zip(window, new, strict=True)]
    shape = [len(span) for span in spans]
    sides = [max(1, _SIDE * after // before) for before, after in zip(old, new, strict=True)]
    taps_of = _covered if average else _central
    result, known = None, np.ones(shape, bool)
    for block in grid(shape, sides):
        pieces = [span[part] for span, part in zip(spans, block, strict=True)]
        taps = list(map(taps_of, pieces, old, new))
        pixels, valid = read(tuple(slice(int(index.min()), int(index.max()) + 1) for index, _ in taps))
        if result is None:
            result = np.empty((*shape, pixels.shape[-1]), pixels.dtype)
        values = _combined(pixels, taps)
        result[block] = np.rint(values) if average and pixels.dtype.kind != "f" else values
        if valid is not None:
            known[block] = _combined(~valid[..., None], taps)[..., 0] == 0
    assert result is not None
    return result, None if known.all() else known


def is_reduction(small: Sequence[int], full: Sequence[int]) -> bool:
    """Whether `small` is `full` divided by a whole number, rounded either way."""
    near = max(full) / max(small)
    factors = {math.floor(near), math.ceil(near)} - {0, 1}
    return len(small) == len(full) and any(
        all(abs(a / factor - b) <= 1 for a, b in zip(full, small, strict=True)) for factor in factors
    )


def _central(span: range, old: int, new: int) -> Taps:
    return nearest_pixels(old, new, slice(span.start, span.stop))[None], np.ones((1, len(span)))


def _covered(span: range, old: int, new: int) -> Taps:
    # In units of 1 / new of an old pixel, so that all is exact.
    start = np.arange(span.start, span.stop) * old
    stop = start + old
    index = start // new + np.arange(math.ceil(old / new) + bool(old % new))[:, None]
    shares = (np.minimum(stop, (index + 1) * new) - np.maximum(start, index * new)).clip(0) / old
    return np.minimum(index, (stop - 1) // new), shares


def _combined(values: np.ndarray, taps: Sequence[Taps]) -> np.ndarray:
    for axis, (index, shares) in enumerate(taps):
        pieces = (values.take(row, axis) for row in index - index.min())
        weights = shares.astype(np.float32).reshape(*shares.shape, *[1] * (2 - axis))
        values = next(pieces) if len(index) == 1 else np.asarray(sum(map(np.multiply, pieces, weights)))
    return values
