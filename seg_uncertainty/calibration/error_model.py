"""A small network that gives the chance that a pixel's label is wrong, and the features that it sees."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional as F

from seg_uncertainty.core.adam import Adam
from seg_uncertainty.core.classes import VOID
from seg_uncertainty.core.prediction import Prediction, most_probable

# Neighbourhoods are boxes 3, 9, 27 and 81 pixels wide.
SCALES = 4
# Pixels of context on each side that decide a pixel's error probability.
HALO = (3**SCALES - 1) // 2
NUM_FEATURES = 5 + 5 * SCALES
# Under every logarithm. It keeps rounding noise, which differs between devices, out of the features.
FLOOR = 1e-5
_CLASSES_AT_ONCE = 16

_HIDDEN = 32
_BATCH = 1024
_STEPS = (200, 2000)
_EPOCHS = 5
_PENALTY = 1e-4
# What fits a CPU's cache, and what keeps a GPU busy.
_PIXELS_AT_ONCE = {"cpu": 2**14, "cuda": 2**19}


@dataclass(frozen=True, eq=False)
class Features:
    """What the error model sees of N pixels: NUM_FEATURES `columns`, and the two likeliest `classes`.

    A second opinion adds further columns, and its own likeliest class.
    """

    columns: list[Tensor]
    classes: Tensor

    def rows(self, index: Tensor | slice) -> tuple[Tensor, Tensor]:
        """Some pixels, as a row of each for each pixel."""
        return torch.stack([column[index] for column in self.columns]).T, self.classes[:, index].T


def pixel_features(prediction: Prediction, images: slice) -> Features:
    """The features of some images of a batch. Pixels without data are nobody's neighbours."""
    probs, top = prediction.probs[images].transpose(0, 1), prediction.confidence[images]
    labels, valid = prediction.labels[images].clamp_min(0), prediction.labels[images] != VOID
    second, runner_up = most_probable(prediction.probs[images].scatter(1, labels.unsqueeze(1), -1.0))
    variance, information = (
        None if values is None else values[images]
        for values in (prediction.variance, prediction.mutual_information)
    )
    # Without samples their columns are constant, and so carry no weight.
    absent = floored_log(top.new_zeros(())).expand_as(top)
    columns = [
        _log_odds(top),
        top - second,
        absent if variance is None else floored_log(variance),
        prediction.entropy[images],
        absent if information is None else floored_log(information),
    ]

    classes = torch.stack([labels, runner_up])
    doubts = torch.stack([torch.ones_like(top), 1 - top, *([] if information is None else [information])])
    for sums, support in zip(_box_sums(doubts, valid), _class_sums(probs, classes, valid), strict=True):
        count = sums[0].clamp_min(1)
        doubt, *shared = floored_log(sums[1:] / count)
        own, rival = support.div_(count)
        columns += [doubt, shared[0] if shared else absent, own, _log_odds(own), floored_log(rival)]
    if prediction.opinion_probs is not None:
        opinion = prediction.opinion_probs[images].transpose(0, 1)
        sure, favoured = most_probable(opinion.nan_to_num(0.0).transpose(0, 1))
        agreed = opinion.gather(0, labels[None])[0]
        columns += [
            agreed,
            _log_odds(agreed),
            _log_odds(sure),
            floored_log(probs.gather(0, favoured[None])[0]),
        ]
        for sums in _box_sums(torch.stack([torch.ones_like(top), agreed, sure]), valid):
            columns += [*_log_odds(sums[1:] / sums[0].clamp_min(1))]
        classes = torch.cat([classes, favoured[None]])
    return Features([column.flatten() for column in columns], classes.flatten(1))


def box_widths(opinion: bool) -> Tensor:
    """For each column, the width of the box that it sees."""
    boxes = 3 ** torch.arange(1, SCALES + 1)
    parts = [torch.ones(5), boxes.repeat_interleave(5), torch.ones(4), boxes.repeat_interleave(2)]
    return torch.cat(parts if opinion else parts[:2])


def _class_sums(probs: Tensor, classes: Tensor, valid: Tensor) -> list[Tensor]:
    """For each size of box, `(2, B, *spatial)`: its sum of the probability of its centre's two `classes`."""
    if len(probs) <= _CLASSES_AT_ONCE:
        return [sums.gather(0, classes) for sums in _box_sums(probs, valid)]
    result = [probs.new_zeros(classes.shape) for _ in range(SCALES)]
    for first in range(0, len(probs), _CLASSES_AT_ONCE):
        some = probs[first : first + _CLASSES_AT_ONCE]
        index = (classes - first).clamp_(0, len(some) - 1)
        inside = index + first == classes
        for total, sums in zip(result, _class_sums(some, index, valid), strict=True):
            total.addcmul_(sums, inside)
    return result


def _box_sums(fields: Tensor, valid: Tensor) -> Iterator[Tensor]:
    """Sums of `(C, B, *spatial)` over each size of box. Each holds only until the next is asked for.

    Three boxes side by side make the next, so every size costs two additions for each axis, and a pixel's sum
    does not depend on where its tile starts, as it would with running sums.
    """
    # A box that is centred beyond the edge can still reach the image, so it needs a place.
    margins = [min(HALO // 3, size - 1) for size in valid.shape[1:]]
    spans = (slice(margin, margin + size) for margin, size in zip(margins, valid.shape[1:], strict=True))
    image = (slice(None), slice(None), *spans)
    shape = (size + 2 * margin for margin, size in zip(margins, valid.shape[1:], strict=True))
    sums = fields.new_zeros(*fields.shape[:2], *shape)
    torch.where(valid, fields, fields.new_zeros(()), out=sums[image])
    spare = torch.empty_like(sums)
    for scale in range(SCALES):
        for axis in range(2, sums.ndim):
            if 3**scale < sums.shape[axis]:
                _add_neighbours(sums, axis, 3**scale, out=spare)
                sums, spare = spare, sums
        yield sums[image]


def _add_neighbours(values: Tensor, axis: int, step: int, *, out: Tensor) -> None:
    """Each value plus those that lie `step` after and before it."""
    length = values.shape[axis] - step
    earlier, later = values.narrow(axis, 0, length), values.narrow(axis, step, length)
    torch.add(earlier, later, out=out.narrow(axis, 0, length))
    out.narrow(axis, length, step).copy_(values.narrow(axis, length, step))
    out.narrow(axis, step, length).add_(earlier)


def floored_log(values: Tensor) -> Tensor:
    return (values + FLOOR).log_()


def _log_odds(probability: Tensor) -> Tensor:
    against = (1 - probability).clamp_min_(0).add_(FLOOR)
    return (probability + FLOOR).div_(against).log_()


@dataclass(frozen=True, eq=False)
class ErrorModel:
    """Predicts errors by one hidden layer over a pixel's features and its two most probable classes."""

    center: Tensor  # (F,)
    spread: Tensor  # (F,)
    hidden: Tensor  # (F, H)
    hidden_bias: Tensor  # (H,)
    embedding: Tensor  # (2, K, H), or 3 with a second opinion
    output: Tensor  # (H,)
    output_bias: Tensor  # ()

    def logits(self, rows: Tensor, classes: Tensor) -> Tensor:
        """Rows of `Features` to the `(N,)` log odds of an error."""
        return self.units(rows, classes) @ self.output + self.output_bias

    def units(self, rows: Tensor, classes: Tensor) -> Tensor:
        """`(N, H)`. A model that was fitted without a second opinion passes over its columns."""
        scaled = (rows[:, : len(self.center)] - self.center).div_(self.spread)
        hidden = torch.addmm(self.hidden_bias, scaled, self.hidden)
        for table, index in zip(self.embedding, classes.T, strict=False):
            hidden += F.embedding(index, table)
        return hidden.relu_()

    def probability(self, features: Features) -> Tensor:
        """`(N,)`, on the features' device."""
        device = features.classes.device
        model = ErrorModel(
            **{name: value.to(device, non_blocking=True) for name, value in vars(self).items()}
        )
        result = torch.empty_like(features.columns[0])
        step = _PIXELS_AT_ONCE[device.type]
        for start in range(0, len(result), step):
            some = slice(start, start + step)
            result[some] = model.logits(*features.rows(some))
        return result.sigmoid_()


def scaled_doubt(rows: Tensor, wrong: Tensor, num_classes: int) -> ErrorModel:
    """For too few errors to learn from: the network's own odds of an error, scaled to their number."""
    expected = (-rows[:, 0]).sigmoid().sum()
    # Two hidden units pass on the log odds of the confidence, one for each sign.
    hidden, output = torch.zeros(NUM_FEATURES, _HIDDEN), torch.zeros(_HIDDEN)
    hidden[0, :2], output[:2] = torch.tensor([1.0, -1.0]), torch.tensor([-1.0, 1.0])
    return ErrorModel(
        center=torch.zeros(NUM_FEATURES),
        spread=torch.ones(NUM_FEATURES),
        hidden=hidden,
        hidden_bias=torch.zeros(_HIDDEN),
        embedding=torch.zeros(2, num_classes, _HIDDEN),
        output=output,
        output_bias=((wrong.sum() + 1) / (expected + 1)).log(),
    )


def fit_error_models(
    rows: Tensor,
    classes: Tensor,
    wrong: Tensor,
    seen: Tensor,
    num_classes: int,
    generator: torch.Generator,
    *,
    opinion: bool,
    widest: float,
) -> list[ErrorModel]:
    """Minimise the cross-entropy against `wrong`, bool `(N,)`. Draws only from `generator`.

    Several models are fitted side by side, each on the rows in its column of `seen`, bool `(N, models)`.
    They are blind to the boxes that are wider than `widest`.
    """
    if not opinion:
        rows, classes = rows[:, :NUM_FEATURES], classes[:, :2]
    with torch.inference_mode(False), torch.enable_grad():
        seen = seen.float()
        count, errors = seen.shape[1], wrong.float() @ seen
        width = count * _HIDDEN
        weights = {
            "hidden": torch.randn(rows.shape[1], width, generator=generator) / math.sqrt(rows.shape[1]),
            "hidden_bias": torch.zeros(width),
            "embedding": torch.zeros(classes.shape[1], num_classes, width),
            "output": torch.zeros(width),
            "output_bias": ((errors + 1) / (seen.sum(dim=0) - errors + 1)).log(),
        }
        weights = {name: value.float().requires_grad_() for name, value in weights.items()}
        spread = rows.std(dim=0, correction=0).clamp_min(0.01)
        spread[box_widths(opinion) > max(3, widest)] = torch.inf
        joint = ErrorModel(rows.mean(dim=0), spread, **weights)
        optimizer = Adam(weights.values())
        steps = min(max(_EPOCHS * len(rows) // _BATCH, _STEPS[0]), _STEPS[1])
        for step in range(steps):
            some = torch.randint(len(rows), (_BATCH,), generator=generator)
            votes = (joint.units(rows[some], classes[some]) * joint.output).view(_BATCH, count, _HIDDEN)
            logits, shares = (
                votes.sum(dim=2) + joint.output_bias,
                seen[some] / seen[some].sum(dim=0).clamp_min(1),
            )
            truth = wrong[some, None].float().expand_as(logits)
            loss = F.binary_cross_entropy_with_logits(logits, truth, shares, reduction="sum")
            penalty = sum(weights[name].square().sum() for name in ("hidden", "embedding", "output"))
            optimizer.step(loss + _PENALTY * penalty, 0.02 * (1 - step / steps))
    parts = {name: value.detach().chunk(count, dim=-1) for name, value in weights.items()}
    parts["output_bias"] = weights["output_bias"].detach().unbind()
    return [
        ErrorModel(joint.center, joint.spread, **{name: part[index].clone() for name, part in parts.items()})
        for index in range(count)
    ]
