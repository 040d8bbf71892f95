"""What the true labels are expected to be, once each label's chance of being wrong is known."""

import torch
from torch import Tensor

from seg_uncertainty.core.classes import VOID
from seg_uncertainty.core.prediction import Prediction
from seg_uncertainty.metrics.metric import tally

# Beside a second opinion, the network may make a class this many times less likely, and no more: where it
# is wrong, it is often sure.
_MOST_DISCOUNT = 10


def true_class_chances(probs: Tensor, labels: Tensor, errors: Tensor, opinion: Tensor | None) -> Tensor:
    """Like `probs`, `(N, K, ...)`: 1 - e for the label, and e shared by the others' probabilities."""
    others = probs if opinion is None else opinion * (probs + 1 / _MOST_DISCOUNT)
    labels, errors = labels.clamp_min(0).unsqueeze(1), errors.unsqueeze(1)
    # Where the others all round to 0, they share alike.
    others = (others + 1e-30).scatter_(1, labels, 0.0)
    return others.div_(others.sum(dim=1, keepdim=True)).mul_(errors).scatter_(1, labels, 1 - errors)


def chances_of(prediction: Prediction) -> Tensor:
    assert prediction.error_probability is not None
    return true_class_chances(
        prediction.probs, prediction.labels, prediction.error_probability, prediction.opinion_probs
    )


def label_counts(labels: Tensor, classes: int, weights: Tensor | None = None) -> Tensor:
    """Float64 `(K,)`: each class's pixels, or the sum of their `weights`. VOID counts nowhere."""
    weights = None if weights is None else weights.expand(labels.shape).flatten()
    return tally(labels.flatten() - VOID, classes + 1, weights)[1:].double()


def true_counts(labels: Tensor, target: Tensor, classes: int) -> Tensor:
    """`(3, K)` over the labelled pixels: those predicted, those rightly predicted, and the true ones."""
    by_outcome = tally((target - VOID).mul_(2).add_(labels == target).flatten(), 2 * classes + 2)
    by_outcome = by_outcome.view(-1, 2)[1:].double()
    predicted = label_counts(labels.masked_fill(target == VOID, VOID), classes)
    return torch.stack([predicted, by_outcome[:, 1], by_outcome.sum(dim=1)])


def expected_counts(chances: Tensor, labels: Tensor, weights: Tensor | None = None) -> Tensor:
    """As `true_counts`, over all pixels with data, and with the chances in place of the truth."""
    classes, chances = chances.shape[1], chances.nan_to_num(0.0)
    chances = chances if weights is None else chances * weights.expand(labels.shape).unsqueeze(1)
    own = chances.gather(1, labels.clamp_min(0).unsqueeze(1))[:, 0]
    true = chances.sum(dim=(0, *range(2, chances.ndim))).double()
    return torch.stack([label_counts(labels, classes, weights), label_counts(labels, classes, own), true])
