"""The one result type. What is made of a prediction does not depend on how it was made."""

import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, fields
from typing import Any, NamedTuple

import torch
from torch import Tensor

from seg_uncertainty.core.classes import VOID
from seg_uncertainty.core.errors import InputError
from seg_uncertainty.core.maps import MAPS
from seg_uncertainty.core.windows import Window

PER_CLASS = (
    "probs",
    "class_variance",
    "calibrated_probs",
    "label_sets",
    "single_pass_probs",
    "opinion_probs",
)


@dataclass(frozen=True, kw_only=True, eq=False)
class Prediction:
    """A segmentation and its uncertainty. Tensors are float32 unless stated.

    A pixel without data has the label -1, NaN in the maps, and an empty label set.

    Attributes:
        probs: `(B, K, *spatial)`, the mean of the sampled probabilities.
        class_variance: `(B, K, *spatial)`, their variance, divided by the number of samples. Like
            `variance`, `expected_entropy` and `mutual_information`, it is None without samples. A
            distilled network gives those three, and not this.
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
        extra_maps: Any further maps, by name.
        single_pass_probs: Like `probs`, from one ordinary pass. Only scoring makes them, as its baseline.
        opinion_probs: Like `probs`, from a second opinion; None without one.
        suggested_labels: Like `labels`, the class that both opinions together favour; None without a second.

    >>> prediction = su.Prediction.from_probs(torch.full((1, 4, 8, 8), 0.25))
    >>> list(prediction.maps), prediction.labels.shape
    (['entropy', 'confidence'], torch.Size([1, 8, 8]))
    """

    probs: Tensor
    class_variance: Tensor | None = None
    labels: Tensor
    confidence: Tensor
    variance: Tensor | None = None
    entropy: Tensor
    expected_entropy: Tensor | None = None
    mutual_information: Tensor | None = None
    aleatoric: Tensor | None = None
    calibrated_probs: Tensor | None = None
    error_probability: Tensor | None = None
    label_sets: Tensor | None = None
    extra_maps: Mapping[str, Tensor] | None = None
    single_pass_probs: Tensor | None = None
    opinion_probs: Tensor | None = None
    suggested_labels: Tensor | None = None

    def __post_init__(self) -> None:
        if taken := _FIELDS.keys() & (self.extra_maps or {}):
            raise InputError(f"{min(taken)} is a field of Prediction; give the extra map another name")
        per_pixel = self.probs.shape[:1] + self.probs.shape[2:]
        for name, tensor in tensors_of(self).items():
            expected = self.probs.shape if name in PER_CLASS else per_pixel
            if tensor.shape != expected:
                raise InputError(f"{name} has shape {tuple(tensor.shape)}, not {tuple(expected)}")

    @property
    def maps(self) -> dict[str, Tensor]:
        """Each `(B, *spatial)` map that is present, by name: what result folders store and metrics score."""
        present = tensors_of(self)
        if self.label_sets is not None:
            present["set_size"] = self.label_sets.sum(dim=1, dtype=torch.float32)
        return {name: present[name] for name in (*MAPS, *(self.extra_maps or ())) if name in present}

    @classmethod
    def from_probs(cls, probs: Any) -> "Prediction":
        """From a tensor or array `(B, K, *spatial)` of probabilities. The maps that need samples are None.

        >>> su.Prediction.from_probs(torch.tensor([0.25, 0.75]).view(1, 2, 1, 1)).confidence.item()
        0.75
        """
        return derive_prediction(_probabilities(probs, "B"))

    @classmethod
    def from_samples(cls, samples: Any) -> "Prediction":
        """From probabilities `(T, B, K, *spatial)`, or an iterable of such chunks, taken one at a time.

        >>> samples = torch.tensor([[1.0, 0.0], [0.0, 1.0]]).view(2, 1, 2, 1, 1)
        >>> su.Prediction.from_samples(samples).variance.item()
        0.5
        """
        from seg_uncertainty.moments.streaming import reduce_probabilities

        chunked = isinstance(samples, Iterable) and not hasattr(samples, "shape")
        return reduce_probabilities(_probabilities(c, "T, B") for c in (samples if chunked else [samples]))


_FIELDS = dict.fromkeys(field.name for field in fields(Prediction) if field.name != "extra_maps")


class Block(NamedTuple):
    """The prediction for one window of an input, and the true labels `(B, *window)` if there are any."""

    window: Window
    prediction: Prediction
    target: Tensor | None = None


BlockConsumer = Callable[[Block], None]


def tensors_of(prediction: Prediction) -> dict[str, Tensor]:
    """The fields that are present, and the extra maps."""
    values = {name: getattr(prediction, name) for name in _FIELDS} | dict(prediction.extra_maps or {})
    return {name: value for name, value in values.items() if value is not None}


def from_tensors(tensors: Mapping[str, Any]) -> Prediction:
    """The inverse of `tensors_of`."""
    extra = {name: value for name, value in tensors.items() if name not in _FIELDS}
    return Prediction(**{name: tensors[name] for name in tensors.keys() - extra}, extra_maps=extra or None)


def map_tensors(prediction: Prediction, change: Callable[[Tensor], Tensor]) -> Prediction:
    """Apply `change` to every field: move it, pick an image, or crop with `tensor[..., rows, columns]`."""
    return from_tensors({name: change(value) for name, value in tensors_of(prediction).items()})


def mark_void(prediction: Prediction, void: Tensor | None) -> Prediction:
    """At `void`, bool `(B, *spatial)`, the maps become NaN, the label VOID and the label set empty."""
    if void is None:
        return prediction
    void = void.to(prediction.labels.device)
    rows = len(prediction.labels) // len(void)  # several for each image, where classes overlap
    if rows > 1:
        void = void.repeat_interleave(rows, dim=0)
    blanks: Mapping[torch.dtype, float] = {torch.int64: VOID, torch.bool: False}
    marked = {
        name: tensor.masked_fill(
            void[:, None] if name in PER_CLASS else void, blanks.get(tensor.dtype, torch.nan)
        )
        for name, tensor in tensors_of(prediction).items()
    }
    return from_tensors(marked)


def entropy_of(probs: Tensor, dim: int = 1) -> Tensor:
    """Entropy in nats. The floor keeps 0 · log 0 at 0."""
    return probs.clamp_min(1e-37).log_().mul_(probs).sum(dim).neg_()


def most_probable(probs: Tensor) -> tuple[Tensor, Tensor]:
    """As `probs.max(dim=1)` for finite float32 values. A CPU has vector code for each of these steps only."""
    top = probs.amax(dim=1)
    classes = probs.shape[1]
    index = torch.arange(classes, dtype=probs.dtype, device=probs.device).view(-1, *[1] * (probs.ndim - 2))
    # A class below the top gets a place behind all the classes.
    places = (top.unsqueeze(1) - probs).sign_().mul_(classes).add_(index)
    return top, places.amin(dim=1).nan_to_num_(0.0).long()


def derive_prediction(probs: Tensor, class_variance: Tensor | None = None, **known: Any) -> Prediction:
    """Complete a prediction. Beside a variance, one of the two entropy terms must be `known`.

    Rounding cannot break 0 ≤ mutual information ≤ entropy ≤ log K.
    """
    entropy = entropy_of(probs).clamp_(0, math.log(probs.shape[1]))
    confidence, labels = most_probable(probs)
    labels.masked_fill_(confidence.isnan(), VOID)
    known |= {"probs": probs, "labels": labels, "confidence": confidence, "entropy": entropy}
    if class_variance is not None:
        known |= {"class_variance": class_variance, "variance": class_variance.sum(dim=1)}
    if known.get("variance") is not None:
        if (information := known.get("mutual_information")) is None:
            information = entropy - known["expected_entropy"]
        information = torch.minimum(information.clamp_min(0), entropy)
        known |= {"expected_entropy": entropy - information, "mutual_information": information}
    return from_tensors(known)


def _probabilities(given: Any, leading: str) -> Tensor:
    """A float32 copy that sums to 1 over the classes, which follow the `leading` axes."""
    dim = leading.count(",") + 1
    try:
        values = given.as_subclass(Tensor) if isinstance(given, Tensor) else torch.tensor(given.copy())
    except (AttributeError, TypeError, ValueError, RuntimeError) as error:
        raise InputError(f"probabilities must be a tensor or an array, not {type(given).__name__}") from error
    if values.ndim - dim not in (3, 4) or values.shape[dim] < 2 or not values.numel():
        raise InputError(
            f"probabilities must have the shape ({leading}, K, *spatial), with two or more classes and two "
            f"or three spatial axes; got {tuple(values.shape)}. For one foreground channel p, add 1 - p"
        )
    values = values.detach().float()
    totals = values.sum(dim, keepdim=True)
    # Half precision and 8-bit files are this far off.
    if (values < 0).any() or ((totals - 1).abs() > 0.03).any():
        raise InputError(
            f"probabilities must not be negative, and must sum to 1 over axis {dim}; "
            "apply a softmax to logits, and move the classes to that axis"
        )
    return values / totals
