"""How well a map finds the wrong pixels, from a histogram of fixed size."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from seg_uncertainty.metrics import ranking
from seg_uncertainty.metrics.metric import Batch, Metric, tally

# A positive float32 sorts as its bits do. Its exponent and 8 bits of its mantissa give 256 bins for each
# doubling over the whole range, so no scale has to be known before the data is seen.
_DROPPED_BITS = 15
BINS = 2**16


class ErrorDetection(Metric):
    """Counts right and wrong pixels by one score: a map's name, or `single_pass`."""

    def __init__(self, score: str) -> None:
        self.score = score
        super().__init__(outcomes=np.zeros(2 * BINS, np.int64))  # right, wrong for each bin

    def update(self, batch: Batch) -> None:
        bins = self._doubt(batch).view(torch.int32).clamp_min(0) >> _DROPPED_BITS
        self.add("outcomes", tally(bins.mul_(2).add_(batch.wrong), 2 * BINS))

    def _doubt(self, batch: Batch) -> Tensor:
        """Float32 `(N,)` that rises with doubt.

        Bounded scores crowd at both ends: saturated networks at one, weak ones at the other. As odds they
        get fine bins at each.
        """
        values = batch.pick(batch.scores[self.score]).float()
        num_classes = batch.prediction.probs.shape[1]
        if self.score in ("confidence", "single_pass"):
            return _odds(1 - values, values - 1 / num_classes)
        if self.score == "entropy":
            return _odds(values, math.log(num_classes) - values)
        return _odds(values, 1 - values) if self.score == "error_probability" else values

    def compute(self) -> dict[str, Any]:
        outcomes = self.sums["outcomes"]
        right, wrong = outcomes.reshape(BINS, 2)[(outcomes[::2] | outcomes[1::2]) > 0].T.astype(np.float64)
        return {
            "auroc": ranking.auroc(right, wrong),
            "ap": ranking.average_precision(right, wrong),
            "aurc": ranking.aurc(right, wrong),
            "ause": ranking.ause(right, wrong),
            "risk_coverage": ranking.risk_coverage(right, wrong),
        }

    def state(self) -> dict[str, np.ndarray]:
        """Only the cells in use, each as its distance from the one before, which compresses well."""
        cells = np.flatnonzero(self.sums["outcomes"] > 0)
        packed = np.stack([np.diff(cells, prepend=0), self.sums["outcomes"][cells]])
        return {"cells": packed.astype(np.min_scalar_type(packed.max(initial=0)))}

    def restore(self, state: Mapping[str, np.ndarray]) -> None:
        steps, counts = state["cells"].astype(np.int64)
        self.sums["outcomes"][steps.cumsum()] = counts


def _odds(above_least: Tensor, below_most: Tensor) -> Tensor:
    return above_least / below_most.clamp_min(1e-30)
