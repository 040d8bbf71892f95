"""The connected pieces of a picture or volume of any size, found block by block.

Pixels belong to one piece if they hold the same key, other than 0, and touch at a side or a corner. SciPy
labels one key at a time, which would take a pass for each pair of classes. So we join runs of equal keys.
"""

import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence

import numpy as np

from seg_uncertainty.core.windows import Window, grid

BLOCK_SIDES = {2: (1024, 1024), 3: (128, 128, 64)}

# A window's integer keys, and by name the values that are summed over each piece.
ReadKeys = Callable[[Window], tuple[np.ndarray, Mapping[str, np.ndarray]]]

_SHAPE_FIELDS = ("key", "start", "stop", "core", "core_weight")


def blocks_of(shape: Sequence[int]) -> Iterator[Window]:
    return grid(shape, BLOCK_SIDES[len(shape)])


def find_pieces(shape: Sequence[int], read: ReadKeys) -> Iterator[np.ndarray]:
    """After each block, a table of the pieces that it completes. Only unfinished ones are kept in memory.

    A table is a structured array with the fields `key`, `pixels`, the box from `start` to `stop`, and the sum
    of each of the values. `core` is a pixel of the piece: the middle of its run with most of the first value.

    Each block reaches one pixel into its later neighbours, and pieces that share such a pixel are joined.
    """
    unfinished = None
    # The pixels that later blocks will see again, by their flat index, and each one's unfinished piece.
    waiting = waiting_pieces = np.zeros(0, np.intp)
    for block in blocks_of(shape):
        window = tuple(
            slice(part.start, min(part.stop + 1, size)) for part, size in zip(block, shape, strict=True)
        )
        pieces, shared, shared_pieces = _pieces_in(block, window, *read(window))
        if unfinished is not None:
            shared_pieces = shared_pieces + len(unfinished)
            pieces = np.concatenate([unfinished, pieces])
        waiting = np.concatenate([waiting, np.ravel_multi_index(shared, shape)])
        waiting_pieces = np.concatenate([waiting_pieces, shared_pieces])
        if len(waiting):
            waiting, first, same = np.unique(waiting, return_index=True, return_inverse=True)
            groups = _groups(len(pieces), waiting_pieces, waiting_pieces[first][same])
            pieces = _joined(pieces, groups)
            ahead = ~_lie_in(np.unravel_index(waiting, shape), block)
            waiting, waiting_pieces = waiting[ahead], groups[waiting_pieces[first][ahead]]
        going_on, waiting_pieces = np.unique(waiting_pieces, return_inverse=True)
        unfinished = pieces[going_on]
        yield np.delete(pieces, going_on)


def strongest(tables: Iterable[np.ndarray], by: str, limit: int) -> tuple[np.ndarray, int]:
    """The `limit` pieces that have most of a field, in falling order, and the number of the others."""
    best, count = list[np.ndarray](), 0
    for table in tables:
        count += len(table)
        both = np.concatenate([*best, table])
        best = [both[np.argsort(-both[by], kind="stable")[:limit]]]
    return best[0], count - len(best[0])


def box_of(piece: np.void) -> Window:
    return tuple(map(slice, piece["start"].tolist(), piece["stop"].tolist()))


def piece_at(inside: np.ndarray, point: np.ndarray) -> np.ndarray:
    """Those pixels of a bool array that are connected to the one at `point`."""
    _, lengths, numbers = _runs(np.pad(inside, 1))
    pieces = np.full(inside.shape, -1)
    pieces[inside] = numbers.repeat(lengths)
    return pieces == pieces[tuple(point)]


def _pieces_in(
    block: Window, window: Window, keys: np.ndarray, values: Mapping[str, np.ndarray]
) -> tuple[np.ndarray, tuple[np.ndarray, ...], np.ndarray]:
    """A window's pieces, with sums over its `block` alone; the pixels that it shares; and their pieces."""
    table_type = _table_type(keys.ndim, values)
    if not keys.any():
        nowhere = np.zeros(0, np.intp)
        return np.empty(0, table_type), (nowhere,) * keys.ndim, nowhere
    # Runs lie along this order's last axis, so in a volume each stays within one slice.
    order = (0, 1) if keys.ndim == 2 else (2, 0, 1)
    origin = np.array([part.start for part in window])
    own = np.zeros(keys.shape, bool)
    own[tuple(slice(0, part.stop - part.start) for part in block)] = True
    is_shared = ~own
    for axis in np.flatnonzero(origin):
        np.moveaxis(is_shared, axis, 0)[0] = True

    padded = np.pad(keys.transpose(order), 1)
    starts, lengths, numbers = _runs(padded)
    offsets = np.cumsum(lengths) - lengths
    inside = keys.transpose(order) != 0
    counted = own.transpose(order)[inside]

    def positions(flat: np.ndarray) -> np.ndarray:
        return np.stack(np.unravel_index(flat, padded.shape), axis=1)[:, np.argsort(order)] + (origin - 1)

    runs = np.empty(len(starts), table_type)
    runs["key"] = padded.ravel()[starts]
    runs["start"] = positions(starts)
    runs["stop"] = positions(starts + lengths - 1) + 1
    runs["core"] = positions(starts + lengths // 2)
    runs["pixels"] = np.add.reduceat(counted, offsets, dtype=np.int64)
    for name, each in values.items():
        runs[name] = np.add.reduceat(each.transpose(order)[inside] * counted, offsets, dtype=np.float64)
    runs["core_weight"] = runs[next(iter(values), "pixels")]

    shared = np.flatnonzero(is_shared.transpose(order)[inside])
    run = np.searchsorted(offsets, shared, side="right") - 1
    return _joined(runs, numbers), tuple(positions(starts[run] + shared - offsets[run]).T), numbers[run]


def _runs(padded: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Each run's flat start, its length and the number of its piece. The keys have a border of zeros."""
    flat = padded.ravel()
    edges = np.flatnonzero(flat[1:] != flat[:-1]) + 1
    is_run = flat[edges[:-1]] != 0
    starts, lengths = edges[:-1][is_run], np.diff(edges)[is_run]
    # Where two runs touch, the one that starts later does so at its first pixel.
    rows = [row for row in itertools.product((-1, 0, 1), repeat=padded.ndim - 1) if any(row)]
    strides = np.cumprod([1, *padded.shape[:0:-1]])[::-1]
    steps = np.array([(*row, column) for row in rows for column in (-1, 0)]) @ strides
    step, run = np.nonzero(flat[starts + steps[:, None]] == flat[starts])
    touched = np.searchsorted(starts, starts[run] + steps[step], side="right") - 1
    return starts, lengths, _groups(len(starts), run, touched)


def _groups(count: int, first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """For each of `count` items, the number of its group, where each `first` is linked to its `second`."""
    roots = np.arange(count)
    while len(first):
        # Hang each root on the least that it is linked to, and then point every item at its new root.
        np.minimum.at(roots, np.maximum(first, second), np.minimum(first, second))
        while ((above := roots[roots]) != roots).any():
            roots = above
        first, second = roots[first], roots[second]
        apart = first != second
        first, second = first[apart], second[apart]
    return (np.cumsum(roots == np.arange(count)) - 1)[roots]


def _joined(parts: np.ndarray, groups: np.ndarray) -> np.ndarray:
    """A row for each group of parts."""
    order = np.lexsort([-parts["core_weight"], groups])
    firsts = np.flatnonzero(np.diff(groups[order], prepend=-1))
    joined = parts[order[firsts]]
    joined["start"] = np.minimum.reduceat(parts["start"][order], firsts)
    joined["stop"] = np.maximum.reduceat(parts["stop"][order], firsts)
    for name in {*(parts.dtype.names or ())}.difference(_SHAPE_FIELDS):
        joined[name] = np.add.reduceat(parts[name][order], firsts)
    return joined


def _table_type(axes: int, sums: Iterable[str]) -> np.dtype:
    points = [(name, np.int32, (axes,)) for name in ("start", "stop", "core")]
    counts = [(name, np.int64) for name in ("key", "pixels")]
    return np.dtype([*counts, *points, *((name, np.float64) for name in ("core_weight", *sums))])


def _lie_in(pixels: Sequence[np.ndarray], window: Window) -> np.ndarray:
    along = [(part.start <= at) & (at < part.stop) for at, part in zip(pixels, window, strict=True)]
    return np.logical_and.reduce(along)
