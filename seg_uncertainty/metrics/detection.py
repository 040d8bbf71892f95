"""How well a map finds the wrong pixels, from a histogram of fixed size.

The functions give areas under the curves of a ranking. They take `right` and `wrong`: float64 counts for each
group of tied pixels, least doubtful group first, with no empty group. Within a group the order is random.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from seg_uncertainty.core.maps import map_named
from seg_uncertainty.metrics.metric import Metric, ScoredBatch, packed, tally, unpack_into

# A positive float32 sorts as its bits do. Its exponent and 8 bits of its mantissa give 256 bins for each
# doubling over the whole range, so no scale has to be known before the data is seen. Negative scores have
# BINS more, after those, in falling order.
_DROPPED_BITS = 15
BINS = 2**16


class ErrorDetection(Metric):
    """Counts right and wrong pixels by one score: a map's name, or `single_pass`."""

    def __init__(self, score: str) -> None:
        self.score = score
        self._map = map_named("confidence" if score == "single_pass" else score)
        self._cells = (2 if self._map.bounds else 4) * BINS  # right, wrong for each bin
        super().__init__(outcomes=np.zeros(self._cells, np.int64))

    def update(self, batch: ScoredBatch) -> None:
        # Adding 0 turns -0 into 0.
        bits = (self._doubt(batch) + 0.0).view(torch.int32)
        bins = (bits >> _DROPPED_BITS) & (self._cells // 2 - 1)
        self.add("outcomes", tally(bins.mul_(2).add_(batch.wrong), self._cells))

    def _doubt(self, batch: ScoredBatch) -> Tensor:
        """Float32 `(N,)` that rises with doubt.

        Bounded scores crowd at both ends: saturated networks at one, weak ones at the other. As odds they
        get fine bins at each.
        """
        values = batch.pick(batch.scores[self.score]).float()
        if self._map.bounds is None:
            return -values if self._map.low_is_doubtful else values
        least, most = self._map.bounds(batch.prediction.probs.shape[1])
        doubtful, sure = values - least, most - values
        if self._map.low_is_doubtful:
            doubtful, sure = sure, doubtful
        if self.score in ("confidence", "single_pass"):
            # 1 less the confidence rounds to 0 from a margin of 17 on. The other classes' sum does not.
            doubtful = batch.pick(batch.other_classes(self.score))
        return doubtful.clamp_min_(0) / sure.clamp_min_(1e-30)

    def compute(self) -> dict[str, Any]:
        bins = self.sums["outcomes"].reshape(-1, 2)
        bins = np.concatenate([bins[BINS:][::-1], bins[:BINS]])
        right, wrong = bins[bins.any(axis=1)].T.astype(np.float64)
        return {
            "auroc": auroc(right, wrong),
            "ap": average_precision(right, wrong),
            "aurc": aurc(right, wrong),
            "ause": ause(right, wrong),
            "risk_coverage": risk_coverage(right, wrong),
        }

    def state(self) -> dict[str, np.ndarray]:
        return {"cells": packed(self.sums["outcomes"])}

    def restore(self, state: Mapping[str, np.ndarray]) -> None:
        unpack_into(self.sums["outcomes"], state["cells"])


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
    kept = np.append(0, (right + wrong).cumsum())
    errors = np.append(0, wrong.cumsum())
    coverage = np.arange(1, points + 1) / points
    risk = np.interp(coverage * kept[-1], kept, errors) / (coverage * kept[-1])
    return {"coverage": coverage.tolist(), "risk": risk.tolist()}
