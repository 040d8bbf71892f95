"""The contract that every metric follows."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from seg_uncertainty.core.classes import VOID
from seg_uncertainty.core.errors import InputError
from seg_uncertainty.core.prediction import Prediction, most_probable

FOREGROUND_255 = (
    "the two-class masks hold 255 and never 1, so 255 is probably the foreground; divide the masks by 255. "
    "If 255 is really void, replace it with -1 and pass ignore_index=-1"
)


@dataclass(frozen=True, eq=False)
class ScoredBatch:
    """A prediction beside its truth, with what several metrics derive from the two.

    `target` is int64 `(B, *spatial)` of channel indices or VOID, and `single_pass` is `(B, K, *spatial)`
    probabilities. With `same_image` the batch is a further block of the images of the batch before it.
    """

    prediction: Prediction
    target: Tensor
    single_pass: Tensor | None = None
    same_image: bool = False

    @cached_property
    def scores(self) -> dict[str, Tensor]:
        """Every `(B, *spatial)` map that is judged as a finder of errors."""
        baseline = {} if self.single_pass is None else {"single_pass": self.single_pass.amax(dim=1)}
        return self.prediction.maps | baseline

    def other_classes(self, score: str) -> Tensor:
        """`(B, *spatial)`: the probability that `confidence` or `single_pass` leaves to the other classes."""
        if score == "confidence":
            return self._other_probs[0]
        assert self.single_pass is not None
        return self.single_pass.scatter(1, self.single_pass_labels.unsqueeze(1), 0.0).sum(dim=1)

    def other_squares(self, field: str) -> Tensor:
        """`(B, *spatial)`: the sum of the squares of a field's probabilities, without that of the label."""
        return (self._other_probs if field == "probs" else self._sums_of_others(field))[1]

    @cached_property
    def _other_probs(self) -> tuple[Tensor, Tensor]:
        return self._sums_of_others("probs")

    def _sums_of_others(self, field: str) -> tuple[Tensor, Tensor]:
        others = getattr(self.prediction, field).scatter(1, self.label_channel, 0.0)
        total = others.sum(dim=1)
        return total, others.square_().sum(dim=1)

    @cached_property
    def single_pass_labels(self) -> Tensor:
        assert self.single_pass is not None
        return most_probable(self.single_pass)[1]

    @cached_property
    def label_channel(self) -> Tensor:
        """`(B, 1, *spatial)`: the predicted class, and class 0 where there is none."""
        return self.prediction.labels.clamp_min(0).unsqueeze(1)

    @cached_property
    def labelled(self) -> Tensor:
        return self.target != VOID

    @cached_property
    def unpredicted(self) -> Tensor:
        """Int64 `(K,)`: each class's pixels that have no prediction. They are wrong, and have no maps."""
        classes = self.prediction.probs.shape[1]
        if self._is_all_scored:
            return self.target.new_zeros(classes)
        truth = self.target.masked_fill(self.prediction.labels != VOID, VOID)
        return tally(truth.flatten() - VOID, classes + 1)[1:]

    @cached_property
    def _positions(self) -> Tensor:
        return true_at(torch.minimum(self.target, self.prediction.labels) != VOID)

    @property
    def _is_all_scored(self) -> bool:
        return len(self._positions) == self.target.numel()

    def pick(self, values: Tensor) -> Tensor:
        """`(B, *spatial)` to `(N,)`: the values at the pixels that have a label and a prediction."""
        return values.flatten() if self._is_all_scored else values.flatten().index_select(0, self._positions)

    @cached_property
    def channel(self) -> Tensor:
        """`(B, 1, *spatial)`: the true class, and class 0 at void pixels."""
        return self.target.clamp_min(0).unsqueeze(1)

    def at_truth(self, values: Tensor) -> Tensor:
        """`(B, K, *spatial)` to `(B, *spatial)`: the true class's value."""
        return values.gather(1, self.channel).squeeze(1)

    @cached_property
    def truth(self) -> Tensor:
        return self.pick(self.target)

    @cached_property
    def predicted(self) -> Tensor:
        return self.pick(self.prediction.labels)

    @cached_property
    def wrong(self) -> Tensor:
        return self.predicted != self.truth


class Metric(ABC):
    """Sums over pixels, in int64 or float64, whose size depends only on the number of classes."""

    def __init__(self, **sums: np.ndarray) -> None:
        self._sums = sums
        self._on_device: dict[tuple[str, torch.device], Tensor] = {}

    @property
    def sums(self) -> dict[str, np.ndarray]:
        """Reading them waits for the device."""
        while self._on_device:
            (name, _), values = self._on_device.popitem()
            self._sums[name] += values.cpu().numpy()
        return self._sums

    def add(self, name: str, values: Tensor) -> None:
        """Add to one of the sums. What a GPU has counted stays there until it is read."""
        values, key = values.detach(), (name, values.device)
        if values.is_cpu:
            self._sums[name] += values.numpy()
        else:
            self._on_device[key] = self._on_device[key] + values if key in self._on_device else values

    @abstractmethod
    def update(self, batch: ScoredBatch) -> None:
        """Count a batch."""

    @abstractmethod
    def compute(self) -> dict[str, Any]:
        """The figures as plain JSON values. One that is undefined is None."""

    def merge(self, other: "Metric") -> None:
        """Count everything that `other` has counted."""
        for name, values in other.sums.items():
            self.sums[name] += values

    def state(self) -> dict[str, np.ndarray]:
        return {name: values.copy() for name, values in self.sums.items()}

    def restore(self, state: Mapping[str, np.ndarray]) -> None:
        """Count everything that a `state()` has counted."""
        for name, values in self.sums.items():
            values += state[name]


def mask_labels(given: Any, shape: torch.Size, what: str) -> Tensor:
    """A caller's masks as int64 of the shape `(B, *spatial)`. `what` names them in an error."""
    try:
        masks = given.as_subclass(Tensor) if isinstance(given, Tensor) else torch.tensor(given)
    except (TypeError, ValueError, RuntimeError) as error:
        raise InputError(f"{what} are not a tensor: {error}") from error
    if masks.shape not in (shape, (shape[0], 1, *shape[1:])):
        raise InputError(
            f"{what} have the shape {tuple(masks.shape)}; its images need {tuple(shape)}, "
            "with one class index for each pixel"
        )
    if masks.is_floating_point() and bool((masks.frac() != 0).any()):
        raise InputError(
            f"{what} hold values that are not whole numbers; "
            "resize masks by nearest neighbour, and do not normalise them"
        )
    return masks.reshape(shape).long()


def channel_target(masks: Tensor, num_classes: int, ignore_index: int | None, what: str) -> Tensor:
    """`mask_labels` as channel indices, with VOID for the ignored label."""
    void = torch.zeros_like(masks, dtype=torch.bool) if ignore_index is None else masks == ignore_index
    stray = masks[~void & ((masks < 0) | (masks >= num_classes))].unique().tolist()
    if num_classes == 2 and stray == [255] and not (masks == 1).any():
        raise InputError(FOREGROUND_255)
    if stray:
        raise InputError(
            f"{what} hold {', '.join(map(str, stray[:8]))}, but the network's classes are 0 to "
            f"{num_classes - 1} and ignore_index is {ignore_index}; "
            "change the masks' values, or pass the value that means void as ignore_index"
        )
    return masks.masked_fill(void, VOID)


def checked_target(prediction: Prediction, target: Tensor) -> Tensor:
    """As `checked_labels`, for fitting to a prediction: pixels that have none are void."""
    return checked_labels(prediction, target).masked_fill(prediction.labels == VOID, VOID)


def checked_labels(prediction: Prediction, target: Tensor) -> Tensor:
    """`target` as int64 on the prediction's device, once its shape and its labels are known to fit."""
    if target.shape != prediction.labels.shape:
        raise InputError(
            f"the masks have shape {tuple(target.shape)} and the images {tuple(prediction.labels.shape)}; "
            "give one class for each pixel"
        )
    target = target.long()
    num_classes = prediction.probs.shape[1]
    for value in torch.stack(torch.aminmax(target)).tolist() if target.numel() else ():
        if not VOID <= value < num_classes:
            raise InputError(
                f"a mask holds the value {value}, and the network has {num_classes} classes; "
                "if it marks void pixels, give it as the value to ignore"
            )
    return target.to(prediction.labels.device)


def packed(counts: np.ndarray) -> np.ndarray:
    """Only the counts that are not 0, each with its distance from the one before, which compresses well."""
    cells = np.flatnonzero(counts > 0)
    pairs = np.stack([np.diff(cells, prepend=0), counts[cells]])
    return pairs.astype(np.min_scalar_type(pairs.max(initial=0)))


def unpack_into(counts: np.ndarray, pairs: np.ndarray) -> None:
    steps, values = pairs.astype(np.int64)
    counts[steps.cumsum()] += values


def tally(index: Tensor, size: int, weights: Tensor | None = None) -> Tensor:
    """`(size,)`: the int64 count, or the float64 sum of `weights`, for each value of `index`."""
    weights = None if weights is None else weights.double()
    if index.is_cpu:
        return torch.bincount(index, weights, size)
    # CUDA's `bincount` waits to learn the greatest index, and with weights it has no deterministic form.
    weights = index.new_ones(1, dtype=torch.int64).expand(len(index)) if weights is None else weights
    return weights.new_zeros(size).index_add_(0, index, weights)


def true_at(flags: Tensor) -> Tensor:
    """The flat indices of the true values. On a CPU, NumPy finds them five times as fast."""
    if flags.is_cpu:
        return torch.from_numpy(np.flatnonzero(flags.numpy()))
    return flags.flatten().nonzero()[:, 0]


def ratio(numerator: Any, denominator: Any) -> float | None:
    return float(numerator / denominator) if denominator else None
