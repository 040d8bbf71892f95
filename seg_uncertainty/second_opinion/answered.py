"""What a person's answers add to a self-taught second opinion.

They say how far to believe each opinion, which classes the network mixes up, and what the things look like
that it gets wrong. All three enter one logistic regression, which starts from the label-free weights, so a
few answers change little. It gives true probabilities.
"""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from seg_uncertainty.core.windows import evenly_spaced
from seg_uncertainty.second_opinion.self_taught import minimise

_MOST_ANCHORS, _FOLDS = 2**10, 5
# Before any answer: what turns the label-free weights into logits, and how far each weight may stray.
_GAIN, _WEIGHT_SPREAD = 1.5, 0.3
# Places look alike by their cosine, and much alike where it is within this of 1.
_NEAR = 0.3
# How far the look of a place may move a logit. The answers choose among these.
_LOOK_SPREADS = (1.0, 2.0)


class Evidence(NamedTuple):
    """What is known at `N` points before they are answered."""

    opinions: Tensor  # (N, J, K), each one's log probabilities
    probs: Tensor  # (N, K), the network's
    looks: Tensor  # (N, D), the features, of unit length


@dataclass(frozen=True, eq=False)
class Answered:
    """The logits of the true class are a sum of four terms."""

    weights: Tensor  # (J,), of the opinions
    loyalty: Tensor  # (), which the network's label gains
    confusions: Tensor  # (K, K), what each class gains from the network's probability of each
    anchors: Tensor  # (M, D), the looks of answered points
    pulls: Tensor  # (M, K), what each class gains from likeness to each of them

    def to(self, device: torch.device) -> "Answered":
        return Answered(**{name: value.to(device) for name, value in vars(self).items()})

    def logits_of_looks(self, looks: Tensor) -> Tensor:
        """`(N, D)` to `(N, K)`."""
        return _likeness(looks, self.anchors) @ self.pulls

    def logits_of_network(self, probs: Tensor) -> Tensor:
        """`(B, K, *spatial)` to the same shape."""
        logits = torch.einsum("bj...,jk->bk...", probs, self.confusions)
        labels = probs.max(dim=1, keepdim=True).indices
        return logits.scatter_add_(1, labels, self.loyalty.expand(labels.shape))


def fit_answered(evidence: Evidence, answers: Tensor, chances: Tensor, weights: Tensor) -> Answered:
    """Fit the `answers`, which are `(N,)` classes. `weights` are the opinions' without any.

    Which points were asked depends only on the evidence, so all count alike in the fit, which is steadier.
    Each is then predicted without its own answer, and weighed by its chance, to set the final scale.
    """
    regression = _Regression(evidence, answers, weights / weights.sum() * _GAIN)
    held_out = {spread: regression.held_out_logits(spread) for spread in _LOOK_SPREADS}
    spread = min(held_out, key=lambda each: float(F.cross_entropy(held_out[each], answers)))
    gain, shift = _fit_scale(held_out[spread], regression.labels, answers, chances)

    weights, coefficients = regression.fit(spread, torch.ones_like(answers, dtype=torch.bool))
    classes = evidence.probs.shape[1]
    biases, confusions, pulls = (gain * coefficients).tensor_split([1, 1 + classes])
    return Answered(
        weights=gain * weights[:-1],
        loyalty=gain * weights[-1] + shift,
        confusions=confusions + biases,
        anchors=regression.anchors,
        pulls=spread * regression.basis @ pulls,
    )


class _Regression:
    """Kernel logistic regression, with a standard normal prior on each of its values.

    Attributes:
        labels: `(N, K)`, the network's, one-hot. They count as one more opinion.
        basis: Turns likenesses to the anchors into features (Nyström's method).
    """

    def __init__(self, evidence: Evidence, answers: Tensor, weights: Tensor) -> None:
        self._answers, self._probs = answers, evidence.probs
        self.labels = F.one_hot(evidence.probs.argmax(dim=1), evidence.probs.shape[1]).float()
        self._opinions = torch.cat([evidence.opinions, self.labels[:, None]], dim=1)
        self._weights = F.pad(weights, (0, 1))
        self.anchors = evidence.looks[evenly_spaced(range(len(answers)), _MOST_ANCHORS)]
        variances, directions = torch.linalg.eigh(_likeness(self.anchors, self.anchors))
        self.basis = directions * variances.clamp_min(1e-2).rsqrt()
        self._looks = _likeness(evidence.looks, self.anchors) @ self.basis

    def fit(self, spread: float, rows: Tensor) -> tuple[Tensor, Tensor]:
        """From the answers in these rows: the opinions' weights, and the coefficients of the features."""
        opinions, features, answers = self._opinions[rows], self._features(spread)[rows], self._answers[rows]
        changes = torch.zeros_like(self._weights)
        coefficients = torch.zeros(features.shape[1], self._probs.shape[1])

        def weights() -> Tensor:
            return self._weights + _WEIGHT_SPREAD * changes

        def loss() -> Tensor:
            misfit = F.cross_entropy(weights() @ opinions + features @ coefficients, answers, reduction="sum")
            return misfit + (changes.square().sum() + coefficients.square().sum()) / 2

        minimise(loss, [changes, coefficients])
        return weights(), coefficients

    def held_out_logits(self, spread: float) -> Tensor:
        logits, folds = torch.empty_like(self._probs), torch.arange(len(self._answers)) % _FOLDS
        for fold in folds.unique():
            own = folds == fold
            weights, coefficients = self.fit(spread, ~own)
            logits[own] = weights @ self._opinions[own] + self._features(spread)[own] @ coefficients
        return logits

    def _features(self, spread: float) -> Tensor:
        return torch.cat([torch.ones(len(self._probs), 1), self._probs, spread * self._looks], dim=1)


def _fit_scale(logits: Tensor, labels: Tensor, answers: Tensor, chances: Tensor) -> tuple[Tensor, Tensor]:
    """The gain of the logits, and the shift of the network's label, that fit the folder as a whole."""
    shares = 1 / chances.double()
    # They add up to the number of equal answers that would tell as much.
    shares = (shares * shares.sum() / shares.square().sum()).float()
    log_gain, shift = torch.zeros(()), torch.zeros(())

    def loss() -> Tensor:
        misfit = F.cross_entropy(logits * log_gain.exp() + shift * labels, answers, reduction="none")
        return misfit @ shares + (shift.square() + 10 * log_gain.square()) / 2

    minimise(loss, [log_gain, shift])
    return log_gain.exp(), shift


def _likeness(looks: Tensor, anchors: Tensor) -> Tensor:
    cosines = looks @ anchors.T
    return cosines + 2 * ((cosines - 1) / _NEAR).exp()
