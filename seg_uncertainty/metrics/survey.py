"""Figures of a whole map, with intervals, from the true classes of a stratified random sample of its pixels.

The estimates and standard errors are the usual ones (Olofsson et al. 2014). The intervals come from a
Bayesian bootstrap within each stratum. A bootstrap knows only what was seen, while a few misses in a large
stratum can outweigh all the rest, so each end also allows for answers that the sample may lack.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache, cached_property
from typing import NamedTuple

import numpy as np
from scipy.special import gammaincinv, ndtri

from seg_uncertainty.core.classes import UNSURE, VOID

# From `(..., 3, K)` counts, as in `metrics.counts`, to one number for each.
Figure = Callable[[np.ndarray], np.ndarray]

_REPLICATES = 1000
# Shares of a class's area that the map may overlook, each with its odds before any answer.
# Those are for two classes. With more, not all of them are likely to be overlooked at once.
_OVERLOOKED_ODDS = {0.15: 1.0, 1.0: 0.2}
# A figure that changes by less than this share of itself has not moved.
_ROUNDING = 1e-12
# For the derivative of a figure, as a share of a stratum.
_SMALL_STEP = 1e-7
_MOST_VALUES = 2**22


class Estimate(NamedTuple):
    value: float
    low: float
    high: float
    standard_error: float


@dataclass(frozen=True)
class StratifiedSample:
    """Points that were drawn at random within strata. Each stratum lies in one mapped class.

    Attributes:
        classes: Their number.
        mapped: Each stratum's class on the map.
        totals: Each stratum's size, in pixels or as an area.
        strata: Each point's stratum.
        labels: Each point's true class, `VOID` or `UNSURE`.
        sizes: The size of each point's pixel. Only their proportions within a stratum count.
        guided: Whether the strata were made to hold the errors apart from the rest. Many errors in the small
            strata and none in the large ones are then evidence that this has worked.
    """

    classes: int
    mapped: np.ndarray
    totals: np.ndarray
    strata: np.ndarray
    labels: np.ndarray
    sizes: np.ndarray
    guided: bool = False

    def estimate(self, figure: Figure, coverage: float) -> Estimate | None:
        """None where the figure is undefined, as is the precision of a class that is not on the map."""
        answered = self._answered
        value = float(figure(answered.counts))
        if math.isnan(value):
            return None
        low = min(value, self._at_worst(figure, -1).interval_end(figure, -1, coverage))
        high = max(value, self._at_worst(figure, 1).interval_end(figure, 1, coverage))
        # Where all answers of each stratum agree the formula gives 0, which would claim certainty.
        error = answered.standard_error(figure) or (high - low) / (2 * ndtri((1 + coverage) / 2))
        return Estimate(value, low, high, float(error))

    @property
    def counts(self) -> np.ndarray:
        """The estimated `(3, K)` counts. What is void in truth is in none of them."""
        return self._answered.counts

    def regrouped(self, groups: np.ndarray) -> "StratifiedSample":
        """The same sample, with each class replaced by its entry in `groups`."""
        labels = np.where(self.labels < 0, self.labels, groups[self.labels.clip(0)])
        return replace(self, classes=int(groups.max()) + 1, mapped=groups[self.mapped], labels=labels)

    def within(self, mapped_class: int) -> "StratifiedSample":
        """The part of the sample that lies in one class of the map."""
        kept = self.mapped == mapped_class
        points = kept[self.strata]
        strata = (kept.cumsum() - 1)[self.strata[points]]
        mapped, totals = self.mapped[kept], self.totals[kept]
        labels, sizes = self.labels[points], self.sizes[points]
        return replace(self, mapped=mapped, totals=totals, strata=strata, labels=labels, sizes=sizes)

    @cached_property
    def _answered(self) -> "_Tally":
        """Without the unsure points. A stratum that has no answer is taken to be as it is mapped."""
        known = self.labels != UNSURE
        sample = replace(self, strata=self.strata[known], labels=self.labels[known], sizes=self.sizes[known])
        empty = np.flatnonzero(sample.points == 0)
        return _Tally(sample.with_points(empty, self.mapped[empty]))

    def _at_worst(self, figure: Figure, direction: int) -> "_Tally":
        """With the unsure points answered so as to move the figure furthest in this direction."""
        # Fewer than two points show nothing of how a stratum varies.
        sparse = np.flatnonzero(self.points < 2)
        sample = self.with_points(sparse, np.full(len(sparse), UNSURE))
        unsure = sample.labels == UNSURE
        if not unsure.any():
            return self._answered
        labels, counts, points = sample.labels.copy(), self.counts, sample.points
        for stratum in np.unique(sample.strata[unsure]):
            here = unsure & (sample.strata == stratum)
            outcomes = counts + here.sum() / points[stratum] * self._answered.changes(stratum)
            label = np.nan_to_num(direction * figure(outcomes), nan=-np.inf).argmax()
            labels[here], counts = label, outcomes[label]
        return _Tally(replace(sample, labels=labels))

    @property
    def points(self) -> np.ndarray:
        """How many each stratum has."""
        return np.bincount(self.strata, minlength=len(self.mapped))

    def with_points(self, strata: np.ndarray, labels: np.ndarray) -> "StratifiedSample":
        size = self.sizes.mean() if len(self.sizes) else 1.0
        return replace(
            self,
            strata=np.concatenate([self.strata, strata]),
            labels=np.concatenate([self.labels, labels]),
            sizes=np.concatenate([self.sizes, np.full(len(strata), size)]),
        )


class _Tally:
    """A sample in which every point has an answer and every stratum a point. Like points form one group."""

    def __init__(self, sample: StratifiedSample) -> None:
        self._classes, self._mapped, self._totals = sample.classes, sample.mapped, sample.totals
        groups, self._repeats = np.unique(
            np.stack([sample.strata, sample.labels, sample.sizes], axis=1), axis=0, return_counts=True
        )
        self._guided = sample.guided
        self._strata, self._labels = groups[:, :2].T.astype(int)
        self._sizes = groups[:, 2]
        self._starts = np.searchsorted(self._strata, np.arange(len(self._mapped)))
        self._points = np.add.reduceat(self._repeats, self._starts)
        self._group_counts = pixel_counts(self._mapped[self._strata], self._labels, self._classes)
        weighted = self._weights(self._repeats)[:, None, None] * self._group_counts
        self._stratum_counts = np.add.reduceat(weighted, self._starts)
        self.counts = self._stratum_counts.sum(axis=0)

    def changes(self, strata: np.ndarray | int, labels: np.ndarray | None = None) -> np.ndarray:
        """How the counts change if all of a stratum has one label. By default, for each label in turn."""
        strata, labels = np.broadcast_arrays(strata, np.arange(self._classes) if labels is None else labels)
        uniform = pixel_counts(self._mapped[strata], labels, self._classes)
        return self._totals[strata][..., None, None] * uniform - self._stratum_counts[strata]

    def standard_error(self, figure: Figure) -> float:
        """From the figure's linear approximation."""
        value = figure(self.counts)
        moves = figure(self.counts + _SMALL_STEP * self.changes(self._strata, self._labels)) - value
        moves[~(np.abs(moves) > _ROUNDING * _SMALL_STEP**0.5 * abs(value))] = 0
        shares = self._weights(self._repeats) / self._totals[self._strata] / self._repeats
        corrections = (self._points / np.maximum(self._points - 1, 1))[self._strata]
        return math.sqrt((corrections * self._repeats * (shares * moves / _SMALL_STEP) ** 2).sum())

    def interval_end(self, figure: Figure, direction: int, coverage: float) -> float:
        """The low end for a `direction` of -1, and the high end for 1."""
        value = figure(self.counts)
        effects = direction * (self._after_one_answer(figure) - value)
        effects[~(effects > _ROUNDING * abs(value))] = 0
        allowances = [self._half_answer(effects), self._overlooked(effects)]
        figures = [direction * figure(self._replicates + allowance) for allowance in allowances]
        end = direction * max(np.quantile(each[~np.isnan(each)], (1 + coverage) / 2) for each in figures)
        # The estimate of an IoU tends to be too high, and its bootstrap repeats that error.
        mean = np.nanmean(figure(self._replicates))
        return float(end * (value / mean) ** 2 if direction < 0 and mean > value else end)

    def _weights(self, repeats: np.ndarray) -> np.ndarray:
        """How much of the map each group stands for, if it is counted so many times."""
        sizes = repeats * self._sizes
        sums = np.add.reduceat(sizes, self._starts, axis=-1)
        return sizes * (self._totals / sums)[..., self._strata]

    @cached_property
    def _replicates(self) -> np.ndarray:
        """The counts of each bootstrap sample. With these shapes their variance is the unbiased one."""
        shapes = self._repeats * (np.maximum(self._points - 2, 0.1) / self._points)[self._strata]
        varies = self._repeats < self._points[self._strata]
        repeats = np.ones((_REPLICATES, len(shapes)))
        repeats[:, varies] = np.random.default_rng(0).standard_gamma(shapes[varies], repeats[:, varies].shape)
        return np.tensordot(self._weights(repeats + 1e-100), self._group_counts, 1)

    def _after_one_answer(self, figure: Figure) -> np.ndarray:
        """The figure after one more answer, for each stratum and each label."""
        strata = np.arange(len(self._mapped))[:, None]
        parts = math.ceil(len(strata) * 3 * self._classes**2 / _MOST_VALUES)
        return np.concatenate(
            [
                figure(self.counts + self.changes(part) / (self._points[part] + 1)[..., None, None])
                for part in np.array_split(strata, min(parts, len(strata)))
            ]
        )

    def _half_answer(self, effects: np.ndarray) -> np.ndarray:
        """Half an answer against the figure, as in Jeffreys' interval for a proportion.

        It weighs as much as any answer could. In a guided sample, the more answers went against the figure,
        the nearer it comes to the heaviest of those, or to the heaviest that agrees with the map.
        """
        if not effects.any():
            return np.zeros(())
        stratum, label = np.unravel_index(effects.argmax(), effects.shape)
        answers = _half_answers()
        if self._guided:
            seen = np.where(self._labels == VOID, 0, effects[self._strata, self._labels])
            agreeing = effects[np.arange(len(effects)), self._mapped]
            least = max(seen.max(), agreeing.max()) / effects.max()
            answers = answers * (least + (1 - least) / (1 + self._repeats[seen > 0].sum()))
        shares = answers / (answers + self._points[stratum])
        return shares[:, None, None] * self.changes(int(stratum), np.array(label))

    def _overlooked(self, effects: np.ndarray) -> np.ndarray:
        """A further part of each class, in the stratum where it would matter most.

        Its chance falls with the number of points that should have landed on it.
        """
        labels = np.flatnonzero(effects.any(axis=0))
        strata = effects[:, labels].argmax(axis=0)
        predicted, _, true = self.counts[:, labels]
        areas = np.where(self._mapped[strata] == labels, true, np.maximum(predicted, true))
        generator, amounts = np.random.default_rng(1), np.zeros((_REPLICATES, len(labels)))
        for part, prior_odds in _OVERLOOKED_ODDS.items():
            shares = np.minimum(part * areas / self._totals[strata], 1)
            odds = prior_odds * math.sqrt(2 / self._classes) * (1 - shares) ** self._points[strata]
            amounts = np.where(generator.random(amounts.shape) < odds / (1 + odds), shares, amounts)
        # Several classes may lie in one stratum, but they cannot fill more than all of it.
        amounts /= np.maximum(amounts @ (strata[:, None] == strata), 1)
        return np.tensordot(amounts, self.changes(strata, labels), 1)


def pixel_counts(predicted: np.ndarray, true: np.ndarray, classes: int) -> np.ndarray:
    """The `(..., 3, K)` counts of single pixels. They are 0 where the truth is void."""
    channels = np.arange(classes)
    is_true = true[..., None] == channels
    is_predicted = (predicted[..., None] == channels) & (true >= 0)[..., None]
    return np.stack([is_predicted, is_predicted & is_true, is_true], axis=-2).astype(float)


@cache
def _half_answers() -> np.ndarray:
    """Evenly spaced quantiles of the gamma distribution with the shape 1/2."""
    return gammaincinv(0.5, (np.arange(_REPLICATES) + 0.5) / _REPLICATES)
