"""How far a figure of pooled counts may be off, given which images happened to be in the folder.

The delete-a-group jackknife, over blocks of neighbours: frames of one clip say less than as many
separate images. Nothing is drawn at random, so a comparison and its reverse agree exactly.
"""

import math

import numpy as np

# Fewer blocks give very wide intervals, and more give little.
_FEWEST_BLOCKS, _MOST_BLOCKS = 5, 30


def without_each_block(counts: np.ndarray) -> np.ndarray:
    """The sum of `(n, ...)` counts, once for each of about √n blocks that is left out."""
    images = len(counts)
    blocks = min(images, max(_FEWEST_BLOCKS, math.isqrt(images)), _MOST_BLOCKS)
    sums = np.add.reduceat(counts, np.arange(blocks) * images // blocks)
    # Summed, not subtracted, so that a class which only one block has is exactly absent without it.
    return np.tensordot(1 - np.eye(blocks), sums, 1)


def jackknife_margin(figures: np.ndarray, coverage: float) -> np.ndarray:
    """Half the interval, from the figures of `without_each_block`. NaN where one block decides a figure."""
    from scipy.special import stdtrit

    others = len(figures) - 1
    return stdtrit(others, (1 + coverage) / 2) * np.sqrt(others * figures.var(axis=0))
