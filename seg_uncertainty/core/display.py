"""The range of pixel values that is shown from black to white, to people and to the second opinion."""

import math

import numpy as np

_SAMPLE = 2**16


def display_range(pixels: np.ndarray, valid: np.ndarray, *, joint: bool) -> tuple[np.ndarray, np.ndarray]:
    """The 1st and 99th percentiles of the valid `(*spatial, C)` pixels: of each channel, or `joint`."""
    if not valid.any():
        return np.zeros(()), np.ones(())
    rows = pixels.reshape(-1, pixels.shape[-1])
    known = valid.ravel()
    axis = None if joint else 0
    step = math.ceil(np.count_nonzero(known) / _SAMPLE)
    if len(sample := rows[::step][known[::step]]):
        low, high = np.percentile(sample, [1, 99], axis=axis)
        if np.all(low < high):
            return low, high
    # A few bright objects on an even background.
    return (
        rows.min(axis=axis, where=known[:, None], initial=np.inf),
        rows.max(axis=axis, where=known[:, None], initial=-np.inf),
    )
