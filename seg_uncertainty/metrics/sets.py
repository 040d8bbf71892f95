"""How often the label sets miss the truth, and how large they are."""

from typing import Any

import numpy as np
import torch

from seg_uncertainty.metrics.metric import Batch, Metric, ratio


class SetQuality(Metric):
    """The risk is a mean over images, as the conformal guarantee is; the size is a mean over pixels."""

    def __init__(self) -> None:
        self.sums = {
            "risk": np.zeros(2),  # sum of the images' risks, images with a labelled pixel
            "size": np.zeros(2, np.int64),  # labels in sets, pixels
        }
        # Missed and labelled pixels of each image that a further block would extend.
        self._latest = np.zeros((2, 0), np.int64)

    def update(self, batch: Batch) -> None:
        sets = batch.prediction.label_sets
        assert sets is not None
        missed = batch.labelled & ~batch.at_truth(sets)
        counts = torch.stack([missed, batch.labelled]).flatten(2).count_nonzero(dim=2).cpu().numpy()
        self.sums["size"] += (int(batch.pick(batch.scores["set_size"]).long().sum()), counts[1].sum())
        if batch.same_image and self._latest.size:
            self.sums["risk"] -= _contribution(*self._latest)
            counts += self._latest
        self.sums["risk"] += _contribution(*counts)
        self._latest = counts

    def compute(self) -> dict[str, Any]:
        return {"risk": ratio(*self.sums["risk"]), "mean_size": ratio(*self.sums["size"])}


def _contribution(missed: np.ndarray, labelled: np.ndarray) -> np.ndarray:
    return np.array([(missed / labelled.clip(min=1)).sum(), np.count_nonzero(labelled)])
