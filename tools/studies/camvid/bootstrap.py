"""Pooled figures, and their spread when the images are resampled."""

from collections import defaultdict

import numpy as np
from scipy import sparse

from seg_uncertainty.metrics import detection
from seg_uncertainty.metrics.detection import ErrorDetection
from seg_uncertainty.metrics.metric import Metric, ScoredBatch
from seg_uncertainty.metrics.overlap import Overlap
from seg_uncertainty.metrics.probability import ProbabilityQuality

RESAMPLES = 1000


def resamples(images: int) -> np.ndarray:
    """`(1 + RESAMPLES, images)` counts. Row 0 is the set itself.

    All methods get the same rows, so their differences are paired.
    """
    drawn = np.random.default_rng(0).multinomial(images, np.full(images, 1 / images), RESAMPLES)
    return np.vstack([np.ones(images), drawn])


class Scores:
    """Keeps the sums of the package's metrics for each image apart."""

    def __init__(self, maps: tuple[str, ...], probs: str = "probs") -> None:
        self._maps, self._probs = maps, probs
        self._sums: dict[str, list[dict[str, np.ndarray]]] = defaultdict(list)
        self._histograms: dict[str, list[sparse.csr_array]] = defaultdict(list)
        self._means: dict[str, list[float]] = defaultdict(list)
        self._classes = 0

    def add(self, batch: ScoredBatch) -> None:
        self._classes = batch.prediction.probs.shape[1]
        for name, metric in self._metrics().items():
            metric.update(batch)
            self._sums[name].append(metric.sums)
        for name in self._maps:
            finder = ErrorDetection(name)
            finder.update(batch)
            self._histograms[name].append(sparse.csr_array(finder.sums["outcomes"][None]))
            self._means[name].append(batch.pick(batch.scores[name]).mean().item())

    def figures(self) -> dict[str, list[float]]:
        """Each figure's value for each row of `resamples`."""
        weights, found = resamples(len(self._sums["overlap"])), defaultdict(list)
        for name, metric in self._metrics().items():
            parts = {key: np.stack([sums[key] for sums in self._sums[name]]) for key in metric.sums}
            for row in weights:
                metric.sums.update({key: np.tensordot(row, values, 1) for key, values in parts.items()})
                for key, value in metric.compute().items():
                    if isinstance(value, float):
                        found[key].append(value)
        for name, histograms in self._histograms.items():
            counts = sparse.vstack(histograms).tocsc()
            used = np.unique(counts.nonzero()[1] // 2)
            right, wrong = (weights @ counts[:, 2 * used + outcome].toarray() for outcome in (0, 1))
            for groups in np.stack([right, wrong], axis=1):
                groups = groups[:, groups.any(axis=0)]
                found[f"auroc {name}"].append(detection.auroc(*groups))
                found[f"ap {name}"].append(detection.average_precision(*groups))
            found[f"mean {name}"] = (weights @ self._means[name] / weights.shape[1]).tolist()
        return {**found, "images": [weights.shape[1]]}

    def _metrics(self) -> dict[str, Metric]:
        return {"overlap": Overlap(self._classes), "probability": ProbabilityQuality(self._probs)}
