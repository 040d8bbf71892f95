"""How often the label sets miss the truth, and how large they are."""

from typing import Any

import numpy as np
import torch

from seg_uncertainty.metrics.metric import Batch, Metric, ratio


class SetQuality(Metric):
    """Judges label sets: their risk as a mean over images, like the guarantee, and their mean size."""

    def __init__(self) -> None:
        super().__init__(
            risk=np.zeros(2),  # sum of the images' risks, images with a labelled pixel
            size=np.zeros(2, np.int64),  # labels in sets, pixels
        )
        # Missed and labelled pixels of each image that a further block would extend.
        self._latest = np.zeros((2, 0), np.int64)

    def update(self, batch: Batch) -> None:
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
