"""How honest the probabilities are: NLL, Brier score, ECE and reliability bins."""

from typing import Any

import numpy as np
import torch

from seg_uncertainty.metrics.metric import Batch, Metric, ratio, tally

BINS = 15


class ProbabilityQuality(Metric):
    """Judges one `(B, K, *spatial)` field of the prediction: `probs` or `calibrated_probs`."""

    def __init__(self, field: str) -> None:
        self.field = field
        super().__init__(
            outcomes=np.zeros((BINS, 2), np.int64),  # right, wrong
            confidence=np.zeros(BINS),
            losses=np.zeros(2),  # NLL, Brier
        )

    def update(self, batch: Batch) -> None:
        probs = getattr(batch.prediction, self.field)
        top = batch.prediction.confidence if self.field == "probs" else probs.amax(dim=1)
        confidence = batch.pick(top).double()
        bins = (confidence * BINS).ceil_().long().sub_(1).clamp_(0, BINS - 1)
        self.add("outcomes", tally(2 * bins + batch.wrong, 2 * BINS).view(BINS, 2))
        self.add("confidence", tally(bins, BINS, confidence))

        # A probability that underflowed to 0 costs 87 nats, not infinity.
        true = batch.pick(batch.at_truth(probs)).double().clamp_min_(torch.finfo(torch.float32).tiny)
        # Σp² − 2p + 1 would cancel on confident pixels, so the true class is squared apart from the others.
        others = probs.square().scatter_(1, batch.channel, 0.0).sum(dim=1)
        brier = batch.pick(others).sum(dtype=torch.float64) + (1 - true).square_().sum()
        self.add("losses", torch.stack([-true.log_().sum(), brier]))

    def compute(self) -> dict[str, Any]:
        right, confidence = self.sums["outcomes"][:, 0], self.sums["confidence"]
        pixels = self.sums["outcomes"].sum(axis=1)
        nll, brier = self.sums["losses"]
        return {
            "nll": ratio(nll, pixels.sum()),
            "brier": ratio(brier, pixels.sum()),
            "ece": ratio(np.abs(right - confidence).sum(), pixels.sum()),
            "reliability": {
                "edges": np.linspace(0, 1, BINS + 1).tolist(),
                "pixels": pixels.tolist(),
                "confidence": list(map(ratio, confidence, pixels)),
                "accuracy": list(map(ratio, right, pixels)),
            },
        }
