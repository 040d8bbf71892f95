"""Figures from `(..., 3, K)` counts: each class's predicted, rightly predicted and true pixels.

The counts may be true or expected ones. A figure that is undefined is NaN.
"""

from collections.abc import Sequence

import numpy as np


def error_rate(counts: np.ndarray) -> np.ndarray:
    return 1 - _ratio(counts[..., 1, :].sum(axis=-1), counts[..., 0, :].sum(axis=-1))


def class_dice(counts: np.ndarray) -> np.ndarray:
    """NaN for a class that is absent from both."""
    return _ratio(2 * counts[..., 1, :], counts[..., 0, :] + counts[..., 2, :])


def mean_dice(counts: np.ndarray, left_out: Sequence[int] = ()) -> np.ndarray:
    return _mean(np.delete(class_dice(counts), list(left_out), axis=-1))


def folder_figures(counts: np.ndarray, void: int | None = None) -> np.ndarray:
    """`(..., 3)`: the pixel accuracy, the mIoU and the mean Dice. The channel `void` is no class."""
    dice = np.delete(class_dice(counts), [] if void is None else [void], axis=-1)
    return np.stack([1 - error_rate(counts), _mean(dice / (2 - dice)), _mean(dice)], axis=-1)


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
