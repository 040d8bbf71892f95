"""How honest the probabilities are (NLL, Brier score, ECE), and the label sets that are made from them."""

from typing import Any

import numpy as np
import torch

from seg_uncertainty.metrics.metric import Metric, ScoredBatch, ratio, tally

_BINS = 15


class ProbabilityQuality(Metric):
    """Judges one `(B, K, *spatial)` field of the prediction: `probs` or `calibrated_probs`."""

    def __init__(self, field: str) -> None:
        self.field = field
        super().__init__(
            outcomes=np.zeros((_BINS, 2), np.int64),  # right, wrong
            confidence=np.zeros(_BINS),
            losses=np.zeros(2),  # NLL, Brier
        )

    def update(self, batch: ScoredBatch) -> None:
        probs = getattr(batch.prediction, self.field)
        of_label = batch.prediction.confidence
        if self.field != "probs":
            # A second opinion may favour another class than the label, and it is the label that is judged.
            of_label = probs.gather(1, batch.label_channel)
        confidence = batch.pick(of_label).double()
        bins = (confidence * _BINS).ceil_().long().sub_(1).clamp_(0, _BINS - 1)
        self.add("outcomes", tally(2 * bins + batch.wrong, 2 * _BINS).view(_BINS, 2))
        self.add("confidence", tally(bins, _BINS, confidence))

        # A probability that underflowed to 0 costs 87 nats, not infinity.
        true = batch.pick(batch.at_truth(probs)).double().clamp_min_(torch.finfo(torch.float32).tiny)
        # Σp² − 2p + 1 would cancel on confident pixels, so the label is squared apart from the others.
        others = batch.pick(batch.other_squares(self.field)).sum(dtype=torch.float64)
        brier = others + (1 - confidence).square_().sum() + 2 * (confidence - true).sum()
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
                "edges": np.linspace(0, 1, _BINS + 1).tolist(),
                "pixels": pixels.tolist(),
                "confidence": list(map(ratio, confidence, pixels)),
                "accuracy": list(map(ratio, right, pixels)),
            },
        }


class SetQuality(Metric):
    """Judges label sets: their risk as a mean over images, like the guarantee, and their mean size."""

    def __init__(self) -> None:
        super().__init__(
            risk=np.zeros(2),  # sum of the images' risks, images with a labelled pixel
            size=np.zeros(2, np.int64),  # labels in sets, pixels
        )
        # Missed and labelled pixels of each image that a further block would extend.
        self._latest = np.zeros((2, 0), np.int64)

    def update(self, batch: ScoredBatch) -> None:
        sets = batch.prediction.label_sets
        assert sets is not None
        missed = batch.labelled & ~batch.at_truth(sets)
        sizes = torch.where(batch.labelled, batch.scores["set_size"], 0).long()
        totals = torch.stack([part.flatten(1).sum(dim=1) for part in (missed, batch.labelled, sizes)])
        counts, labels = np.split(totals.cpu().numpy(), [2])
        self.sums["size"] += (labels.sum(), counts[1].sum())
        if batch.same_image and self._latest.size:
            self.sums["risk"] -= _contribution(*self._latest)
            counts += self._latest
        self.sums["risk"] += _contribution(*counts)
        self._latest = counts

    def compute(self) -> dict[str, Any]:
        return {"risk": ratio(*self.sums["risk"]), "mean_size": ratio(*self.sums["size"])}


def _contribution(missed: np.ndarray, labelled: np.ndarray) -> np.ndarray:
    return np.array([(missed / labelled.clip(min=1)).sum(), np.count_nonzero(labelled)])
