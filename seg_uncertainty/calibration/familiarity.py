"""How unlike the calibration images an image is.

A network is often sure of an image that it has never seen the like of, so doubt alone misses many. Such an
image gives itself away by an unusual mix of classes, or by its conditions: its contrast, its grain, and what
a second opinion makes of it.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from seg_uncertainty.calibration.error_model import floored_log
from seg_uncertainty.core.classes import VOID
from seg_uncertainty.core.prediction import Prediction
from seg_uncertainty.metrics.metric import tally

# Frames of one clip barely differ, and beside them every other scene would look strange. These are about
# what a change of framing and light does to the two deviations, and the score that such a change stays under.
_LEAST_SPREAD = (0.4, 0.15)
_LEAST_LIMIT = 2.5
_QUANTILE = 0.99
# The same for the conditions, which are logarithms: of the contrast and the grain, which may be too high or
# too low, and of the novelty and the second opinion's dissent, which can only be too high.
_LEAST_CONDITIONS = (0.25, 0.45, 0.12, 0.4)
_TWO_SIDED = 2
# Beside a class that fills this much, the others hardly move the mix of classes. So each that every
# calibration image has is also judged by the logarithm of its own share, with this least spread.
_DOMINANT, _LEAST_SIZE = 0.75, 0.2
# Contrast and grain are measured on one line in so many.
_LINES = 4


class ImageSummary:
    """What one image's score is made from: sums whose size depends only on the number of classes."""

    def __init__(self) -> None:
        self.pixels = 0
        self.most_novel = 0.0
        self._sums = torch.zeros((), dtype=torch.float64, device="cpu")  # of what `means` gives
        self._input_sums = torch.zeros(5, dtype=torch.float64, device="cpu")  # see `_pixel_sums`
        self._opinion = torch.zeros(2, dtype=torch.float64, device="cpu")  # novelty, and dissent

    def update(self, prediction: Prediction, inputs: Tensor | None = None) -> None:
        """Add a block of the image, and the pixels `(1, C, *block)` that it was predicted from."""
        keep = prediction.labels != VOID
        totals = [floored_log(prediction.entropy)]
        if prediction.opinion_probs is not None:
            agreed = prediction.opinion_probs.gather(1, prediction.labels.clamp_min(0)[:, None])[:, 0]
            novelty = prediction.maps["novelty"]
            totals += [novelty, 1 - agreed]
            self.most_novel = max(self.most_novel, float(torch.where(keep, novelty, 0).max()))
        totals = [torch.where(keep, values, 0).sum(dtype=torch.float64)[None] for values in totals]
        # The other pixels go to a bin of their own: to pick these out would wait for the device.
        classes = prediction.probs.shape[1]
        counts = tally(torch.where(keep, prediction.labels, classes).flatten(), classes + 1)[:classes]
        sums, opinion = torch.cat([totals[0], counts.double(), *totals[1:]]).cpu().tensor_split([1 + classes])
        self._sums = self._sums + sums
        self._opinion[: len(opinion)] += opinion
        self.pixels += int(sums[1:].sum())
        if inputs is not None:
            self._input_sums += _pixel_sums(inputs).cpu()

    def means(self) -> Tensor:
        """Float64 `(1 + K,)`: the mean log entropy, and each class's share of the pixels."""
        return self._sums / max(self.pixels, 1)

    def class_pixels(self) -> Tensor:
        return self._sums[1:]

    def conditions(self) -> Tensor:
        """Float64 `(4,)`, and NaN for what is not known."""
        count, total, squares, steps, bends = self._input_sums
        contrast = (squares / count - (total / count) ** 2).clamp_min(1e-12).sqrt()
        opinion = self._opinion / self.pixels + 0.01 if self._opinion.any() else self._opinion * torch.nan
        return torch.cat([torch.stack([contrast, bends / steps / contrast + 1e-3]), opinion]).log()


def _pixel_sums(inputs: Tensor) -> Tensor:
    """The count, sum and sum of squares of the values, and the count and sum of their second differences."""
    lines = inputs[:, :, :, ::_LINES].double()
    bends = lines.diff(n=2, dim=2).abs_()
    sums = (~lines.isnan(), lines, lines.square(), ~bends.isnan(), bends)
    return torch.stack([each.double().nansum() for each in sums])


@dataclass(frozen=True, eq=False)
class Familiarity:
    """Scores an image against the calibration images' mean summary, spread and own scores."""

    center: Tensor  # (1 + K,)
    spread: Tensor  # (2,)
    scores: Tensor  # (n,)
    # Centres and spreads, with NaN for what is not judged.
    conditions: Tensor  # (2, 4)
    sizes: Tensor  # (2, K)

    def score(self, summary: ImageSummary) -> float:
        """The distance from the centre, in units of the spread. An image without data scores 0."""
        if not summary.pixels:
            return 0.0
        prediction = (_deviations(summary.means(), self.center) / self.spread).norm()
        conditions = _largest_z_score(summary.conditions(), self.conditions)
        sizes = _largest_size_z_score(summary.means(), self.sizes)
        return float(max(prediction, conditions, sizes))

    def is_unfamiliar(self, score: float) -> bool:
        return score > max(float(self.scores.quantile(_QUANTILE, interpolation="higher")), _LEAST_LIMIT)


def fit_familiarity(
    summaries: Sequence[ImageSummary], novelties: Sequence[float] | None = None
) -> Familiarity:
    """With a second opinion, `novelties` are the means of its references, which may vary far more."""
    means = torch.stack([summary.means() for summary in summaries])
    # Each image is measured against the others, as a new image will be.
    others = (means.sum(dim=0) - means) / (len(means) - 1) if len(means) > 1 else means
    deviations = _deviations(means, others)
    spread = deviations.square().mean(dim=0).sqrt().clamp_min(means.new_tensor(_LEAST_SPREAD))
    values = torch.stack([summary.conditions() for summary in summaries])
    center = values.nanmean(dim=0)
    conditions = torch.stack([center, (values - center).square().nanmean(dim=0).sqrt()])
    if novelties is None:
        conditions[:, _TWO_SIDED:] = torch.nan
    else:
        # Another light or mix of classes is no fault where the second opinion knows the scene, and agrees.
        spread[:], conditions[:, :_TWO_SIDED] = torch.inf, torch.nan
        if len(novelties) > 1:
            own = (means.new_tensor(novelties) + 0.01).log()
            conditions[:, _TWO_SIDED] = conditions[:, _TWO_SIDED].maximum(
                torch.stack([own.mean(), own.std()])
            )
    conditions[1].clamp_min_(means.new_tensor(_LEAST_CONDITIONS))
    scores = (deviations / spread).norm(dim=1).maximum(_largest_z_score(values, conditions))
    sizes = _fit_sizes(means)
    scores = scores.maximum(_largest_size_z_score(means, sizes))
    return Familiarity(means.mean(dim=0), spread, scores.sort().values, conditions, sizes)


def _fit_sizes(means: Tensor) -> Tensor:
    shares = means[:, 1:]
    usual = shares.mean(dim=0)
    judged = (shares > 0).all(dim=0) & (usual < _DOMINANT) & (usual.max() >= _DOMINANT)
    spread, center = torch.std_mean(shares.log(), dim=0, correction=0)
    return torch.stack([center, spread.clamp_min(_LEAST_SIZE)]).where(judged, torch.nan)


def _largest_size_z_score(means: Tensor, usual: Tensor) -> Tensor:
    return (((means[..., 1:] + 1e-9).log() - usual[0]) / usual[1]).nan_to_num(0.0).abs().amax(dim=-1)


def _largest_z_score(values: Tensor, usual: Tensor) -> Tensor:
    """The greatest deviation of `(..., 4)` conditions, in units of their spread."""
    deviations = ((values - usual[0]) / usual[1]).nan_to_num(0.0)
    return deviations.amax(dim=-1).maximum(-deviations[..., :_TWO_SIDED].amin(dim=-1))


def _deviations(means: Tensor, center: Tensor) -> Tensor:
    """`(..., 2)`: the difference in mean log entropy, and the Hellinger distance between the class shares."""
    mix = (means[..., 1:].sqrt() - center[..., 1:].sqrt()).norm(dim=-1) / 2**0.5
    return torch.stack([means[..., 0] - center[..., 0], mix], dim=-1)
