"""The one result type."""

import math
from collections.abc import Callable
from dataclasses import dataclass, fields, replace

import torch
from torch import Tensor

from seg_uncertainty.core.errors import InputError

_PER_CLASS = ("probs", "class_variance", "calibrated_probs", "label_sets")


@dataclass(frozen=True, kw_only=True, eq=False)
class Prediction:
    """A segmentation and its uncertainty. Tensors are float32 unless stated.

    Attributes:
        probs: `(B, K, *spatial)`, the mean of the sampled probabilities.
        class_variance: `(B, K, *spatial)`, their variance, divided by the number of samples.
        labels: `(B, *spatial)` int64, the most probable class. The maps below have this shape too.
        confidence: The probability of that class.
        variance: `class_variance` summed over the classes.
        entropy: The entropy of `probs`, in nats.
        expected_entropy: The mean entropy of the samples.
        mutual_information: `entropy - expected_entropy`.
        aleatoric: The predicted variance of the logits; None without a data-noise head.
        calibrated_probs: `probs` after the temperature; None without a calibration.
        error_probability: The chance that `labels` is wrong; None without a calibration.
        label_sets: `(B, K, *spatial)` bool; None without a calibration that was fitted with a risk.
    """

    probs: Tensor
    class_variance: Tensor
    labels: Tensor
    confidence: Tensor
    variance: Tensor
    entropy: Tensor
    expected_entropy: Tensor
    mutual_information: Tensor
    aleatoric: Tensor | None = None
    calibrated_probs: Tensor | None = None
    error_probability: Tensor | None = None
    label_sets: Tensor | None = None

    def __post_init__(self) -> None:
        per_pixel = self.probs.shape[:1] + self.probs.shape[2:]
        for name, tensor in tensors_of(self).items():
            expected = self.probs.shape if name in _PER_CLASS else per_pixel
            if tensor.shape != expected:
                raise InputError(f"{name} has shape {tuple(tensor.shape)}, not {tuple(expected)}")


def tensors_of(prediction: Prediction) -> dict[str, Tensor]:
    """The fields that are present."""
    values = {field.name: getattr(prediction, field.name) for field in fields(prediction)}
    return {name: value for name, value in values.items() if value is not None}


def map_tensors(prediction: Prediction, change: Callable[[Tensor], Tensor]) -> Prediction:
    """Apply `change` to every field: move it, pick an image, or crop with `tensor[..., rows, columns]`."""
    return replace(prediction, **{name: change(value) for name, value in tensors_of(prediction).items()})


def maps_of(prediction: Prediction) -> dict[str, Tensor]:
    """The float32 `(B, *spatial)` maps that a result folder stores and the metrics judge."""
    names = ("variance", "entropy", "mutual_information", "confidence", "aleatoric", "error_probability")
    maps = {name: value for name in names if (value := getattr(prediction, name)) is not None}
    if prediction.label_sets is not None:
        maps["set_size"] = prediction.label_sets.sum(dim=1, dtype=torch.float32)
    return maps


def entropy_of(probs: Tensor, dim: int = 1) -> Tensor:
    """Entropy in nats. The floor keeps 0 · log 0 at 0."""
    return probs.clamp_min(1e-37).log_().mul_(probs).sum(dim).neg_()


def derive_prediction(
    probs: Tensor,
    class_variance: Tensor,
    *,
    expected_entropy: Tensor | None = None,
    mutual_information: Tensor | None = None,
    aleatoric: Tensor | None = None,
) -> Prediction:
    """Complete a prediction from its finished fields and one of the two entropy terms.

    Rounding cannot break 0 ≤ mutual information ≤ entropy ≤ log K.
    """
    entropy = entropy_of(probs).clamp_(0, math.log(probs.shape[1]))
    if mutual_information is None:
        assert expected_entropy is not None
        mutual_information = entropy - expected_entropy
    mutual_information = torch.minimum(mutual_information.clamp_min(0), entropy)
    confidence, labels = probs.max(dim=1)
    return Prediction(
        probs=probs,
        class_variance=class_variance,
        labels=labels,
        confidence=confidence,
        variance=class_variance.sum(dim=1),
        entropy=entropy,
        expected_entropy=entropy - mutual_information,
        mutual_information=mutual_information,
        aleatoric=aleatoric,
    )
