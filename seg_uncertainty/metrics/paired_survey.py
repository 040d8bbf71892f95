"""How two maps of the same pixels differ in their figures, from the true classes of a sample of the pixels.

The pixels are grouped by their pair of labels. Each group's size is known, so the sample need only say how
its true classes are shared out. The interval comes from a Bayesian bootstrap.
"""

from dataclasses import dataclass

import numpy as np

from seg_uncertainty.metrics.counts import folder_figures
from seg_uncertainty.metrics.survey import pixel_counts

_REPLICATES = 2000
# A true class is the first map's label, the second's, or another.
_OUTCOMES = 3
# Beside its own points, each group has this much of one that is like those of the other groups.
_BORROWED = 0.5


@dataclass(frozen=True)
class PairedSample:
    """Points that were drawn with known chances.

    Attributes:
        sizes: `(K, K)`, the pixels that have each pair of labels in the two maps.
        labels: `(2, n)`, each map's label at each point.
        true: Each point's true class, or VOID.
        weights: How many pixels each point stands for. Only their proportions count.
    """

    sizes: np.ndarray
    labels: np.ndarray
    true: np.ndarray
    weights: np.ndarray

    def figures(self, coverage: float, void: int | None = None) -> np.ndarray:
        """`(4, 3)`: each map's `folder_figures`, and the interval's ends for the second less the first."""
        generator = np.random.default_rng(0)
        classes = len(self.sizes)
        pairs = np.argwhere(self.sizes)
        groups = np.searchsorted(pairs @ [classes, 1], self.labels.T @ [classes, 1])
        members = groups[:, None] == np.arange(len(pairs))

        own = generator.standard_exponential((_REPLICATES, len(groups))) * self.weights
        typical = (self.weights @ members).clip(1e-9) / members.sum(axis=0).clip(1)
        borrowed = generator.standard_gamma(_BORROWED, (_REPLICATES, len(pairs))) * typical + 1e-30
        scale = self.sizes[*pairs.T] / (own @ members + borrowed)
        outcomes = self._drawn_outcomes(pairs, own, generator)

        of_points = pixel_counts(self.labels.T, self.true[:, None].repeat(2, axis=1), classes)
        counts = np.tensordot(own * scale[:, groups], of_points, 1)
        for outcome, of_groups in enumerate(self._outcome_counts(pairs)):
            counts += np.tensordot(borrowed * scale * (outcomes == outcome), of_groups, 1)
        replicates = folder_figures(counts, void)
        ends = np.nanquantile(
            replicates[:, 1] - replicates[:, 0], [(1 - coverage) / 2, (1 + coverage) / 2], 0
        )
        return np.vstack([folder_figures(counts.mean(axis=0), void), ends])

    def _drawn_outcomes(
        self, pairs: np.ndarray, own: np.ndarray, generator: np.random.Generator
    ) -> np.ndarray:
        """For each replicate and group, as at all the points where the maps agree, or where they differ."""
        first, second = self.labels
        seen = np.select([self.true == first, self.true == second], [0, 1], 2)
        outcomes = np.empty((_REPLICATES, len(pairs)), int)
        for differ in (False, True):
            points = ((first != second) == differ) & (self.true >= 0)
            groups = (pairs[:, 0] != pairs[:, 1]) == differ
            # Jeffreys' prior, which is all that there is where no point fell.
            prior = generator.standard_gamma([0.5, 0.5 * differ, 0.5], (_REPLICATES, _OUTCOMES))
            shares = prior * (self.weights[points].mean() if points.any() else 1)
            shares += own[:, points] @ np.eye(_OUTCOMES)[seen[points]]
            bounds = shares.cumsum(axis=1) / shares.sum(axis=1, keepdims=True)
            draws = generator.random((_REPLICATES, groups.sum(), 1))
            outcomes[:, groups] = (draws > bounds[:, None, :-1]).sum(axis=-1)
        return outcomes

    def _outcome_counts(self, pairs: np.ndarray) -> list[np.ndarray]:
        """For each outcome, the `(groups, 2, 3, K)` counts of one pixel. The third is shared by area."""
        classes = len(self.sizes)
        first, second = (pixel_counts(pairs, pairs[:, [side, side]], classes) for side in (0, 1))
        areas = self.sizes.sum(axis=0) + self.sizes.sum(axis=1)
        others = areas * (np.arange(classes) != pairs[..., None]).all(axis=1)
        has_others = others.any(axis=1)
        neither = first.copy()
        neither[:, :, 1] = 0
        neither[:, :, 2] = (others / others.sum(axis=1, keepdims=True).clip(1))[:, None]
        # Of two classes, one map is always right.
        neither[~has_others] = (first + second)[~has_others] / 2
        return [first, second, neither]
