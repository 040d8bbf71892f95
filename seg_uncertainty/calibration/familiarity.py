"""How unlike the calibration images an image is, judged from its prediction alone."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from seg_uncertainty.calibration.features import pixels_with_data
from seg_uncertainty.core.prediction import Prediction


class ImageSummary:
    """Sums over one image's valid pixels, of a size that depends only on the number of classes."""

    def __init__(self) -> None:
        self.pixels = 0
        self._sums = torch.zeros((), dtype=torch.float64)

    def update(self, prediction: Prediction, valid: Tensor | None = None) -> None:
        """Add a block of the image. `valid` is bool `(1, *spatial)`."""
        keep = pixels_with_data(prediction, valid).flatten()
        labels = prediction.labels.flatten()[keep]
        doubt = (prediction.mutual_information.flatten()[keep] + 1e-5).log_().sum(dtype=torch.float64)
        counts = torch.bincount(labels, minlength=prediction.probs.shape[1])
        self._sums = self._sums + torch.cat([doubt[None], counts.double()]).cpu()
        self.pixels += len(labels)

    def means(self) -> Tensor:
        """Float64 `(1 + K,)`: the mean log mutual information, and each class's share of the pixels."""
        return self._sums / max(self.pixels, 1)


@dataclass(frozen=True, eq=False)
class Familiarity:
    """The calibration images' typical summary, and the distribution of their scores."""

    center: Tensor  # (1 + K,)
    scores: Tensor  # (n,)

    def score(self, summary: ImageSummary) -> float:
        return float(summary.means()[0] - self.center[0]) if summary.pixels else 0.0

    def is_unfamiliar(self, score: float) -> bool:
        return score > float(self.scores.max())


def fit_familiarity(summaries: Sequence[ImageSummary]) -> Familiarity:
    means = torch.stack([summary.means() for summary in summaries])
    return Familiarity(means.mean(dim=0), means[:, 0] - means[:, 0].mean())
