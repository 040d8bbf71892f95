"""From logits to a calibrated prediction, in the operators that ONNX Runtime is quick at.

This restates `derive_prediction`, `apply_calibration` and the error model, whose softmax, logarithms and
passes over memory would cost more than a U-Net there. Each export compares the two. Every tensor is
`(B, C, *spatial)`, since the runtime copies for each change of that order.
"""

from collections.abc import Iterator
from dataclasses import replace
from itertools import pairwise

import torch
from torch import Tensor
from torch.nn import functional as F

from seg_uncertainty.calibration.calibration import Calibration
from seg_uncertainty.calibration.error_model import FLOOR, SCALES, ErrorModel, floored_log
from seg_uncertainty.calibration.probabilities import label_sets
from seg_uncertainty.core.prediction import Prediction, from_tensors


def prediction_from(logits: Tensor, maps: dict[str, Tensor], calibration: Calibration | None) -> Prediction:
    """`maps` are those that do not follow from the logits."""
    labels = logits.argmax(dim=1, keepdim=True)
    shifted = logits - logits.gather(1, labels)
    probs, total = _shares(shifted.exp())
    entropy = total.log() - channel_sum(probs * shifted.clamp_min(-1e4))  # a logit may be minus infinity
    fields = {"probs": probs, "labels": labels[:, 0], "confidence": 1 / total, "entropy": entropy}
    if "mutual_information" in maps:
        fields["mutual_information"] = torch.minimum(maps["mutual_information"], entropy)
    prediction = from_tensors(maps | fields)
    if calibration is None:
        return prediction
    probs = _shares((shifted / calibration.temperature).exp())[0]
    threshold = calibration.threshold
    return replace(
        prediction,
        calibrated_probs=probs,
        error_probability=error_logits(calibration.error_model, prediction).sigmoid(),
        label_sets=None if threshold is None else label_sets(probs, prediction.labels, threshold),
    )


def channel_sum(values: Tensor) -> Tensor:
    """`(B, C, *spatial)` to `(B, *spatial)`, as a product, which takes a tenth of the time of a sum."""
    return (torch.ones(1, values.shape[1]) @ values.flatten(2)).view_as(values[:, 0])


def _shares(powers: Tensor) -> tuple[Tensor, Tensor]:
    total = channel_sum(powers)
    return powers / total[:, None], total


def error_logits(model: ErrorModel, prediction: Prediction) -> Tensor:
    """`(B, *spatial)`, as two products. The scaling, the embeddings and all constants join the first."""
    probs, labels = prediction.probs, prediction.labels[:, None]
    every = torch.arange(probs.shape[1]).view(-1, *[1] * (probs.ndim - 2))
    is_label = (labels == every).float()
    runner_up = (probs - 2 * is_label).argmax(dim=1, keepdim=True)
    columns = list(_columns(prediction, labels, runner_up))
    varying = {index: column for index, column in enumerate(columns) if column is not None}
    inputs = torch.cat([*varying.values(), is_label, (runner_up == every).float()], dim=1)

    weights, (first, second) = model.hidden / model.spread[:, None], model.embedding
    fixed = torch.tensor([column is None for column in columns]) * floored_log(torch.zeros(1))
    first = first + model.hidden_bias + ((fixed - model.center)[:, None] * weights).sum(dim=0)
    units = (torch.cat([weights[list(varying)], first, second]).T @ inputs.flatten(2)).relu()
    return (model.output[None] @ units + model.output_bias).view_as(prediction.confidence)


def _columns(prediction: Prediction, labels: Tensor, runner_up: Tensor) -> Iterator[Tensor | None]:
    """None for those of a map that is absent."""
    probs, top = prediction.probs, prediction.confidence[:, None]
    variance, information = (
        None if values is None else values[:, None]
        for values in (prediction.variance, prediction.mutual_information)
    )
    yield from (_log_odds(top), top - probs.gather(1, runner_up), _log(variance))
    yield from (prediction.entropy[:, None], _log(information))
    fields = [torch.ones_like(top), 1 - top] + ([] if information is None else [information])
    for count, doubt, *shared, own, rival in _boxes(fields, probs, torch.cat([labels, runner_up], dim=1)):
        own = own / count
        yield from (_log(doubt / count), _log(shared[0] / count) if shared else None)
        yield from (own, _log_odds(own), _log(rival / count))


def _boxes(fields: list[Tensor], probs: Tensor, classes: Tensor) -> Iterator[tuple[Tensor, ...]]:
    """For each size of box, the sum of each field, and of the probabilities of its centre's two classes.

    All sums of one size are one dilated convolution, which is fast for a multiple of four channels.
    """
    dims, count = probs.ndim - 2, len(fields)
    sums = torch.cat([*fields, probs, *fields[:1] * (-(count + probs.shape[1]) % 4)], dim=1)
    convolve = F.conv2d if dims == 2 else F.conv3d
    ones = torch.ones(sums.shape[1], 1, *[3] * dims)
    wanted = classes + count
    # A box that is centred beyond the edge can still reach the image, so the next size needs it.
    margins = [0, *((3**scale - 1) // 2 for scale in range(1, SCALES)), 0]
    for scale, (before, margin) in enumerate(pairwise(margins)):
        sums = convolve(sums, ones, padding=3**scale + margin - before, dilation=3**scale, groups=len(ones))
        # Negative padding crops every axis in one copy.
        crop = [-margin] * 2 * dims
        support = F.pad(sums.gather(1, F.pad(wanted, [margin] * 2 * dims)), crop)
        yield *F.pad(sums, [*crop, 0, count - len(ones)]).split(1, dim=1), *support.split(1, dim=1)


def _log(values: Tensor | None) -> Tensor | None:
    return None if values is None else floored_log(values)


def _log_odds(probability: Tensor) -> Tensor:
    return ((probability + FLOOR) / ((1 - probability).clamp_min(0) + FLOOR)).log()
