"""How unlike the calibration images an image is, judged from its prediction alone.

A network is often sure of an image that it has never seen the like of, so doubt alone misses many. Such an
image gives itself away by an unusual mix of classes. The score combines the two.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from seg_uncertainty.calibration.features import floored_log
from seg_uncertainty.core.classes import VOID
from seg_uncertainty.core.prediction import Prediction
from seg_uncertainty.metrics.metric import tally

# Frames of one clip barely differ, and beside them every other scene would look strange. These are about
# what a change of framing and light does to the two deviations, and the score that such a change stays under.
_LEAST_SPREAD = (0.4, 0.15)
_LEAST_LIMIT = 2.5
_QUANTILE = 0.99


class ImageSummary:
    """What one image's score is made from: sums whose size depends only on the number of classes."""

    def __init__(self) -> None:
        self.pixels = 0
        self._sums = torch.zeros((), dtype=torch.float64, device="cpu")

    def update(self, prediction: Prediction) -> None:
        """Add a block of the image."""
        keep = prediction.labels != VOID
        doubt = torch.where(keep, floored_log(prediction.entropy), 0).sum(dtype=torch.float64)
        # The other pixels go to a bin of their own: to pick these out would wait for the device.
        classes = prediction.probs.shape[1]
        counts = tally(torch.where(keep, prediction.labels, classes).flatten(), classes + 1)[:classes]
        sums = torch.cat([doubt[None], counts.double()]).cpu()
        self._sums = self._sums + sums
        self.pixels += int(sums[1:].sum())

    def means(self) -> Tensor:
        """Float64 `(1 + K,)`: the mean log entropy, and each class's share of the pixels."""
        return self._sums / max(self.pixels, 1)


@dataclass(frozen=True, eq=False)
class Familiarity:
    """Scores an image against the calibration images' mean summary, spread and own scores."""

    center: Tensor  # (1 + K,)
    spread: Tensor  # (2,)
    scores: Tensor  # (n,)

    def score(self, summary: ImageSummary) -> float:
        """The distance from the centre, in units of the spread. An image without data scores 0."""
        deviations = _deviations(summary.means(), self.center)
        return float((deviations / self.spread).norm()) if summary.pixels else 0.0

    def is_unfamiliar(self, score: float) -> bool:
        return score > max(float(self.scores.quantile(_QUANTILE, interpolation="higher")), _LEAST_LIMIT)


def fit_familiarity(summaries: Sequence[ImageSummary]) -> Familiarity:
    means = torch.stack([summary.means() for summary in summaries])
    # Each image is measured against the others, as a new image will be.
    others = (means.sum(dim=0) - means) / (len(means) - 1) if len(means) > 1 else means
    deviations = _deviations(means, others)
    spread = deviations.square().mean(dim=0).sqrt().clamp_min(means.new_tensor(_LEAST_SPREAD))
    return Familiarity(means.mean(dim=0), spread, (deviations / spread).norm(dim=1).sort().values)


def _deviations(means: Tensor, center: Tensor) -> Tensor:
    """`(..., 2)`: the difference in mean log entropy, and the Hellinger distance between the class shares."""
    mix = (means[..., 1:].sqrt() - center[..., 1:].sqrt()).norm(dim=-1) / 2**0.5
    return torch.stack([means[..., 0] - center[..., 0], mix], dim=-1)
