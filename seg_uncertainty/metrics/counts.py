"""Figures from `(..., 3, K)` counts: each class's predicted, rightly predicted and true pixels.

The counts may be true or expected ones. A figure that is undefined is NaN.
"""

import math
from collections.abc import Sequence

import numpy as np

# For the jackknife. Fewer blocks give very wide intervals, and more give little.
_FEWEST_BLOCKS, _MOST_BLOCKS = 5, 30


def error_rate(counts: np.ndarray) -> np.ndarray:
    return 1 - _ratio(counts[..., 1, :].sum(axis=-1), counts[..., 2, :].sum(axis=-1))


def class_dice(counts: np.ndarray) -> np.ndarray:
    """NaN for a class that is absent from both."""
    return _ratio(2 * counts[..., 1, :], counts[..., 0, :] + counts[..., 2, :])


def mean_dice(counts: np.ndarray, left_out: Sequence[int] = ()) -> np.ndarray:
    return _mean(np.delete(class_dice(counts), list(left_out), axis=-1))


def folder_figures(counts: np.ndarray, void: int | None = None, background: int | None = None) -> np.ndarray:
    """`(..., 3)`: the pixel accuracy, the mIoU and the mean Dice. The channel `void` is no class.

    With a `background`, a fourth is the mean Dice of the other classes.
    """
    left_out = [] if void is None else [void]
    dice = np.delete(class_dice(counts), left_out, axis=-1)
    figures = [1 - error_rate(counts), _mean(dice / (2 - dice)), _mean(dice)]
    if background is not None:
        figures.append(mean_dice(counts, [*left_out, background]))
    return np.stack(figures, axis=-1)


def rank_correlation(first: np.ndarray, second: np.ndarray) -> float:
    """Spearman's, over the pairs in which both are defined."""
    known = ~(np.isnan(first) | np.isnan(second))
    ranks = []
    for values in (first[known], second[known]):
        _, groups, sizes = np.unique(values, return_inverse=True, return_counts=True)
        ranks.append((sizes.cumsum() - sizes / 2)[groups] - len(values) / 2)
    return float(_ratio(ranks[0] @ ranks[1], np.linalg.norm(ranks[0]) * np.linalg.norm(ranks[1])))


def _mean(values: np.ndarray) -> np.ndarray:
    return _ratio(np.nansum(values, axis=-1), (~np.isnan(values)).sum(axis=-1))


def _ratio(numerator: np.ndarray, denominator: np.ndarray | np.floating) -> np.ndarray:
    with np.errstate(invalid="ignore", divide="ignore"):
        return np.where(denominator > 0, numerator / denominator, np.nan)


def without_each_block(counts: np.ndarray) -> np.ndarray:
    """The sum of `(n, ...)` counts, once for each of about √n blocks that is left out.

    This is the delete-a-group jackknife, over blocks of neighbours: frames of one clip say less than as many
    separate images. Nothing is drawn at random, so a comparison and its reverse agree exactly.
    """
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
