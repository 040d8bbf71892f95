"""Areas under the curves of a ranking, from counts of right and wrong pixels.

Every function takes `right` and `wrong`: float64 counts for each group of tied pixels, least doubtful group
first, with no empty group. Within a group the order is taken to be random.
"""

import numpy as np
import torch


def auroc(right: np.ndarray, wrong: np.ndarray) -> float | None:
    """The chance that a wrong pixel is more doubtful than a right one."""
    if not (right.any() and wrong.any()):
        return None
    return float((wrong * (right.cumsum() - right / 2)).sum() / (right.sum() * wrong.sum()))


def average_precision(right: np.ndarray, wrong: np.ndarray) -> float | None:
    """Precision at finding wrong pixels, averaged over them, with no interpolation."""
    if not wrong.any():
        return None
    right, wrong = right[::-1], wrong[::-1]
    return float((wrong * wrong.cumsum() / (right + wrong).cumsum()).sum() / wrong.sum())


def aurc(right: np.ndarray, wrong: np.ndarray) -> float | None:
    """The error rate of the k least doubtful pixels, averaged over every k."""
    if not len(right):
        return None
    size = right + wrong
    rate, kept = wrong / size, size.cumsum()
    # Within a group the rate at k is rate + surplus / k, and a sum of 1/k is a difference of digammas.
    surplus = wrong.cumsum() - rate * kept
    harmonic = torch.special.digamma(torch.from_numpy(np.append(0, kept) + 1)).numpy()
    return float(np.clip((wrong.sum() + (surplus * np.diff(harmonic)).sum()) / kept[-1], 0, 1))


def ause(right: np.ndarray, wrong: np.ndarray) -> float | None:
    """The area between the sparsification curve and an oracle's, which removes the wrong pixels first."""
    groups = np.diag([right.sum(), wrong.sum()])
    ours, best = aurc(right, wrong), aurc(*groups[groups.any(axis=1)].T)
    return None if ours is None or best is None else max(ours - best, 0.0)


def risk_coverage(right: np.ndarray, wrong: np.ndarray, points: int = 50) -> dict[str, list[float]]:
    """The error rate among the least doubtful share of the pixels, at evenly spaced shares."""
    if not len(right):
        return {"coverage": [], "risk": []}
    kept, errors = np.append(0, (right + wrong).cumsum()), np.append(0, wrong.cumsum())
    coverage = np.arange(1, points + 1) / points
    risk = np.interp(coverage * kept[-1], kept, errors) / (coverage * kept[-1])
    return {"coverage": coverage.tolist(), "risk": risk.tolist()}
