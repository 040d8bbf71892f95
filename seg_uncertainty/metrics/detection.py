"""How well a map finds the wrong pixels, from a histogram of fixed size."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from seg_uncertainty.core.maps import map_named
from seg_uncertainty.metrics import ranking
from seg_uncertainty.metrics.metric import Batch, Metric, tally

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

    def update(self, batch: Batch) -> None:
        # Adding 0 turns -0 into 0.
        bins = ((self._doubt(batch) + 0.0).view(torch.int32) >> _DROPPED_BITS) & (self._cells // 2 - 1)
        self.add("outcomes", tally(bins.mul_(2).add_(batch.wrong), self._cells))

    def _doubt(self, batch: Batch) -> Tensor:
        """Float32 `(N,)` that rises with doubt.

        Bounded scores crowd at both ends: saturated networks at one, weak ones at the other. As odds they
        get fine bins at each.
        """
        values = batch.pick(batch.scores[self.score]).float()
        if self._map.bounds is None:
            return -values if self._map.low_is_doubtful else values
        least, most = self._map.bounds(batch.prediction.probs.shape[1])
        doubtful, sure = (values - least, most - values)[:: -1 if self._map.low_is_doubtful else 1]
        if self.score in ("confidence", "single_pass"):
            # 1 less the confidence rounds to 0 from a margin of 17 on. The other classes' sum does not.
            doubtful = batch.pick(batch.other_classes(self.score))
        return doubtful.clamp_min_(0) / sure.clamp_min_(1e-30)

    def compute(self) -> dict[str, Any]:
        bins = self.sums["outcomes"].reshape(-1, 2)
        bins = np.concatenate([bins[BINS:][::-1], bins[:BINS]])
        right, wrong = bins[bins.any(axis=1)].T.astype(np.float64)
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
