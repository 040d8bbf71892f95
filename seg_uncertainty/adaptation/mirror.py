"""A sign of which of two networks is better that needs no labels.

A network that copes with an image finds the same things in its mirror image. Confidence is no such sign,
since a network that has lost a class is surer than before.
"""

from collections.abc import Iterable

import numpy as np
from torch import Tensor

from seg_uncertainty.inference.predictor import Predictor

# Above this, the labels are more than chance patches, which would beat a network that rightly finds nothing.
_LEAST_AGREEMENT = 0.4
_LEAST_RISE = 0.05


def is_steadier(before: float, after: float) -> bool:
    """Whether a change in `mirror_agreement` speaks for the second network."""
    return after >= max(_LEAST_AGREEMENT, before + _LEAST_RISE)


def mirror_agreement(predictor: Predictor, crops: Iterable[Tensor]) -> float:
    """From 0 to 1: the normalised mutual information of the labels of the crops and of their mirror images.

    Unlike the share of equal labels, it is 0 for a network that gives one class everywhere, and it does not
    mind that a left lung becomes a right one.
    """
    pairs = np.sum([_pair_counts(predictor, crop) for crop in crops], axis=0)
    apart = _entropy(pairs.sum(axis=0)) + _entropy(pairs.sum(axis=1))
    return 2 * (1 - _entropy(pairs) / apart) if apart else 0.0


def _pair_counts(predictor: Predictor, crop: Tensor) -> np.ndarray:
    """`(K, K)`: how many pixels have each pair of labels."""
    plain = predictor.predict(crop)
    mirrored = predictor.predict(crop.flip(-1))
    classes = plain.probs.shape[1]
    pairs = plain.labels.long() * classes + mirrored.labels.flip(-1)
    counts = np.bincount(pairs.flatten().cpu().numpy(), minlength=classes**2)
    return counts.reshape(classes, classes)


def _entropy(counts: np.ndarray) -> float:
    shares = counts[counts > 0] / counts.sum()
    return float(-shares @ np.log(shares))
