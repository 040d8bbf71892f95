"""What the error model sees of a pixel and of its neighbourhood."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional as F

from seg_uncertainty.core.classes import VOID
from seg_uncertainty.core.prediction import Prediction

# Neighbourhoods are boxes 3, 9, 27 and 81 pixels wide.
SCALES = 4
# Pixels of context on each side that decide a pixel's error probability.
HALO = (3**SCALES - 1) // 2
NUM_FEATURES = 5 + 5 * SCALES
# Under every logarithm. It keeps rounding noise, which differs between devices, out of the features.
FLOOR = 1e-5
_CLASSES_AT_ONCE = 16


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
    is_label = labels == torch.arange(len(probs), device=top.device).view(-1, *[1] * top.ndim)
    runner_up = probs.add(is_label, alpha=-2).max(dim=0).indices
    second = probs.gather(0, runner_up[None])[0]
    entropy = prediction.entropy[images]
    # Without samples these two are constant, and so carry no weight.
    variance, information = (
        torch.zeros_like(top) if values is None else values[images]
        for values in (prediction.variance, prediction.mutual_information)
    )
    columns = [
        _log_odds(top),
        top - second,
        floored_log(variance),
        entropy,
        floored_log(information),
    ]

    classes = torch.stack([labels, runner_up])
    doubts = torch.stack([torch.ones_like(top), 1 - top, information])
    for sums, support in zip(_box_sums(doubts, valid), _class_sums(probs, classes, valid), strict=True):
        count = sums[0].clamp_min(1)
        own, rival = support / count
        columns += [*floored_log(sums[1:] / count), own, _log_odds(own), floored_log(rival)]
    if prediction._opinion is not None:
        opinion = prediction._opinion[images].transpose(0, 1)
        sure, favoured = opinion.nan_to_num(0.0).max(dim=0)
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


def _class_sums(probs: Tensor, classes: Tensor, valid: Tensor) -> Tensor:
    """`(scales, 2, B, *spatial)`: each box's sum of the probability of its centre's two `classes`."""
    result = probs.new_zeros(SCALES, *classes.shape)
    for first in range(0, len(probs), _CLASSES_AT_ONCE):
        some = probs[first : first + _CLASSES_AT_ONCE]
        index = (classes - first).clamp_(0, len(some) - 1)
        inside = index + first == classes
        for scale, sums in enumerate(_box_sums(some, valid)):
            result[scale].addcmul_(sums.gather(0, index), inside)
    return result


def _box_sums(fields: Tensor, valid: Tensor) -> Iterator[Tensor]:
    """Sums of `(C, B, *spatial)` over each size of box.

    Three boxes side by side make the next, so every size costs two additions for each axis, and a pixel's sum
    does not depend on where its tile starts, as it would with running sums.
    """
    # A box that is centred beyond the edge can still reach the image, so it needs a place.
    margins = [min(HALO // 3, size - 1) for size in valid.shape[1:]]
    spans = (slice(margin, margin + size) for margin, size in zip(margins, valid.shape[1:], strict=True))
    image = (slice(None), slice(None), *spans)
    fields = F.pad(torch.where(valid, fields, 0.0), [margin for margin in margins[::-1] for _ in range(2)])
    for scale in range(SCALES):
        for axis in range(2, fields.ndim):
            step, length = 3**scale, fields.shape[axis] - 3**scale
            if length > 0:
                wider = fields.clone()
                wider.narrow(axis, 0, length).add_(fields.narrow(axis, step, length))
                wider.narrow(axis, step, length).add_(fields.narrow(axis, 0, length))
                fields = wider
        yield fields[image]


def floored_log(values: Tensor) -> Tensor:
    return (values + FLOOR).log_()


def _log_odds(probability: Tensor) -> Tensor:
    return floored_log(probability) - floored_log((1 - probability).clamp_min_(0))
