"""How often the label sets miss the truth, and how large they are."""

from typing import Any

import numpy as np

from seg_uncertainty.metrics.metric import Batch, Metric, ratio


class SetQuality(Metric):
    """The risk is a mean over images, as the conformal guarantee is; the size is a mean over pixels."""

    def __init__(self) -> None:
        self.sums = {
            "risk": np.zeros(2),  # sum of the images' risks, images with a labelled pixel
            "size": np.zeros(2, np.int64),  # labels in sets, pixels
        }
        self._latest = (0, 0)  # missed and labelled pixels of the image that a further block would extend

    def update(self, batch: Batch) -> None:
        sets = batch.prediction.label_sets
        assert sets is not None
        missed = (batch.labelled & ~batch.at_truth(sets)).flatten(1).sum(dim=1).tolist()
        labelled = batch.labelled.flatten(1).sum(dim=1).tolist()
        self.sums["size"] += (int(batch.pick(batch.scores["set_size"]).long().sum()), sum(labelled))
        for counts in zip(missed, labelled, strict=True):
            before = self._latest if batch.same_image else (0, 0)
            self._latest = (before[0] + counts[0], before[1] + counts[1])
            self.sums["risk"] += _contribution(*self._latest) - _contribution(*before)

    def compute(self) -> dict[str, Any]:
        return {"risk": ratio(*self.sums["risk"]), "mean_size": ratio(*self.sums["size"])}


def _contribution(missed: int, labelled: int) -> np.ndarray:
    return np.array([missed / labelled, 1.0] if labelled else [0.0, 0.0])
