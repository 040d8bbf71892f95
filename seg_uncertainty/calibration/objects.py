"""The chance that an object is not real, and the number of real ones.

The chance is a logistic function of the object's size and of its mean probabilities. A calibration fits it
for each class. It then holds its counts against the true ones, on images that the fit did not see, and a
quantile of those errors gives the interval (Barber et al., arXiv 1905.02928).
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from seg_uncertainty.second_opinion.references import fold_of

COVERAGE = 0.9
# With fewer images, an interval would rest on their one worst error.
FEWEST_IMAGES = 20
# Of `ObjectEvidence.features`, for the log-odds that a predicted object is real, and that a missed one is.
# They were chosen on the first halves of the scoreboard's sets.
_WITH_OPINION = np.array([[1.3, 2.1, 0, 0, 0.55], [0, 2.1, 0, 0.5, 0.55]])
_WITHOUT_OPINION = np.array([[-2.0, 0, 2.9, 0, 0.15], [0, 0, 0, 0, 0]])
# Objects that touch or go unseen show no doubt, and may lower a count by this share.
_UNSEEN = 0.1
# Among so many objects or more, one of twice the median size may well be two that touch.
_CROWD = 10
# A probability counts as no nearer to 0 or 1 than this.
_SUREST = 0.01
_USUAL_PIXELS, _MOST_PIXELS = 100, 1000


class ObjectEvidence(NamedTuple):
    """For each object of one image: its class, whether the network missed it, and what speaks for it.

    Attributes:
        support: The mean probability of its class by a second opinion, or else the same as `confidence`.
        confidence: The network's mean confidence on its pixels.
    """

    channel: np.ndarray
    missed: np.ndarray
    pixels: np.ndarray
    support: np.ndarray
    confidence: np.ndarray

    def features(self) -> np.ndarray:
        """`(N, 5)`: 1, the log-odds of both means, its size, and how far that lies below its class's."""
        means = [mean.clip(_SUREST, 1 - _SUREST) for mean in (self.support, self.confidence)]
        odds = [np.log(mean / (1 - mean)) for mean in means]
        size = np.log(self.pixels / _USUAL_PIXELS)
        sizes, areas = (np.bincount(self.channel, self.pixels * each)[self.channel] for each in (size, 1))
        bounded = np.minimum(size, math.log(_MOST_PIXELS / _USUAL_PIXELS))
        return np.stack([np.ones_like(size), *odds, bounded, np.minimum(size - sizes / areas, 0)], axis=1)


class CountedImage(NamedTuple):
    """A calibration's image. `false` is NaN for an object in the mask's void; `true` counts each class."""

    evidence: ObjectEvidence
    false: np.ndarray
    true: np.ndarray


@dataclass(frozen=True)
class ObjectCount:
    count: int
    interval: tuple[int, int] | None = None


@dataclass(frozen=True)
class UsualObjects:
    """Judges objects without a calibration, with a second `opinion` or without. Its doubts are a ranking."""

    opinion: bool

    @property
    def weights(self) -> np.ndarray:
        return _WITH_OPINION if self.opinion else _WITHOUT_OPINION

    def doubts(self, evidence: ObjectEvidence) -> np.ndarray:
        return _doubts(self.weights[evidence.missed.astype(int)], evidence)

    def estimate(self, evidence: ObjectEvidence, doubts: np.ndarray, channel: int) -> ObjectCount:
        """The likely objects of a class. In a crowd, doubtful ones stay for those that are not told apart."""
        own = evidence.channel == channel
        sizes = evidence.pixels[own & (doubts < 0.5)]
        dropped = np.count_nonzero(own & (doubts >= 0.5) & ~evidence.missed)
        touching = np.count_nonzero(sizes >= 2 * np.median(sizes)) if len(sizes) >= _CROWD else 0
        return ObjectCount(len(sizes) + int(min(dropped, max(touching, round(_UNSEEN * len(sizes))))))


@dataclass(frozen=True, eq=False)
class ObjectModel:
    """Judges objects as a calibration has learnt to.

    Attributes:
        weights: `(K, 2, features)`: for each class, as in `UsualObjects`.
        factor: `(K,)`: the true objects for each real one among the pieces, in a typical image.
        reach: `(K,)`: how many spreads the true count may lie from the estimate. NaN gives no interval.
    """

    weights: Tensor
    factor: Tensor
    reach: Tensor

    def doubts(self, evidence: ObjectEvidence) -> np.ndarray:
        return _doubts(self.weights.numpy()[evidence.channel, evidence.missed.astype(int)], evidence)

    def estimate(self, evidence: ObjectEvidence, doubts: np.ndarray, channel: int) -> ObjectCount:
        expected, spread = self.expected(channel, doubts[evidence.channel == channel])
        count, margin = round(expected), float(self.reach[channel]) * spread
        if math.isnan(margin):
            return ObjectCount(count)
        low, high = max(0, math.ceil(expected - margin)), math.floor(expected + margin)
        return ObjectCount(count, (min(low, count), max(high, count)))

    def expected(self, channel: int, doubts: np.ndarray) -> tuple[float, float]:
        """The count, and its spread: from the doubts, from objects that touch, and from unseen ones."""
        count = float(self.factor[channel]) * float((1 - doubts).sum())
        return count, math.sqrt((doubts * (1 - doubts)).sum() + (0.1 * count) ** 2 + 0.1)


def fit_object_model(examples: Sequence[CountedImage], usual: UsualObjects) -> ObjectModel:
    """No two of the images may be near copies."""
    model, count = _fitted(examples, usual), len(examples)
    if count < FEWEST_IMAGES:
        return model
    folds, errors = np.array([fold_of(index, count) for index in range(count)]), []
    for fold in np.unique(folds):
        others = _fitted([examples[index] for index in np.flatnonzero(folds != fold).tolist()], usual)
        errors += [_errors(others, examples[index]) for index in np.flatnonzero(folds == fold).tolist()]
    reach = np.sort(errors, axis=0)[math.ceil(COVERAGE * (count + 1)) - 1]
    return ObjectModel(model.weights, model.factor, torch.from_numpy(reach))


def _doubts(weights: np.ndarray, evidence: ObjectEvidence) -> np.ndarray:
    return _sigmoid(-(weights * evidence.features()).sum(axis=1))


def _errors(model: ObjectModel, example: CountedImage) -> list[float]:
    """For each class, by how many spreads the estimate misses the true count."""
    doubts, errors = model.doubts(example.evidence), []
    for channel, true in enumerate(example.true):
        expected, spread = model.expected(channel, doubts[example.evidence.channel == channel])
        errors.append(abs(true - expected) / spread)
    return errors


def _fitted(examples: Sequence[CountedImage], usual: UsualObjects) -> ObjectModel:
    """With no intervals."""
    rows = [
        (np.full(len(false), image), evidence.channel, evidence.missed, evidence.features(), false)
        for image, (evidence, false, _) in enumerate(examples)
    ]
    images, channels, missed, features, false = map(np.concatenate, zip(*rows, strict=True))
    true = np.transpose([each.true for each in examples])
    weights, expected = np.tile(usual.weights, (len(true), 1, 1)), np.zeros(true.shape)
    for channel, kind in np.ndindex(weights.shape[:2]):
        own = (channels == channel) & (missed == kind) & ~np.isnan(false)
        if own.any():
            weights[channel, kind] = _logistic(features[own], 1 - false[own], usual.weights[kind])
            np.add.at(expected[channel], images[own], _sigmoid(features[own] @ weights[channel, kind]))
    factors = np.array(list(map(_factor, true, expected)))
    return ObjectModel(*map(torch.from_numpy, (weights, factors, np.full(len(true), np.nan))))


def _sigmoid(log_odds: np.ndarray) -> np.ndarray:
    return np.exp(-np.logaddexp(0, -log_odds))


def _factor(true: np.ndarray, expected: np.ndarray) -> float:
    """The one with the least absolute error, which a few images that are far off do not move."""
    true, expected = np.append(true[expected > 0], 1), np.append(expected[expected > 0], 1)
    return float(np.quantile(true / expected, 0.5, weights=expected, method="inverted_cdf"))


def _logistic(features: np.ndarray, real: np.ndarray, usual: np.ndarray) -> np.ndarray:
    """The likeliest weights, under a normal prior with unit variance around the `usual` ones."""
    from scipy.optimize import minimize

    def loss(weights: np.ndarray) -> tuple[float, np.ndarray]:
        odds, change = features @ weights, weights - usual
        value = (np.logaddexp(0, odds) - real * odds).sum() + change @ change / 2
        return value, features.T @ (_sigmoid(odds) - real) + change

    return minimize(loss, usual, jac=True, method="L-BFGS-B").x
