"""Run lengths, of which each program has its own kind."""

import numpy as np


def run_lengths(inside: np.ndarray) -> np.ndarray:
    """Row by row, outside and inside in turns. The first run is outside, and may be empty."""
    changes = np.flatnonzero(np.diff(inside.ravel(), prepend=False))
    return np.diff(changes, prepend=0, append=inside.size)


def bounds(inside: np.ndarray) -> tuple[int, int, int, int]:
    """The left, top, width and height."""
    rows, columns = np.flatnonzero(inside.any(axis=1)).tolist(), np.flatnonzero(inside.any(axis=0)).tolist()
    return columns[0], rows[0], columns[-1] + 1 - columns[0], rows[-1] + 1 - rows[0]
