"""From logits to a calibrated prediction, in the operators that ONNX Runtime is quick at.

The features are the package's own. The rest restates `derive_prediction` and `apply_calibration`, whose
softmax, logarithms and passes over memory would cost more than a U-Net there. Each export compares the two.
"""

from collections.abc import Collection, Iterator
from dataclasses import replace
from itertools import pairwise

import torch
from torch import Tensor
from torch.nn import functional as F

from seg_uncertainty.calibration.calibration import Calibration
from seg_uncertainty.calibration.conformal import label_sets
from seg_uncertainty.calibration.error_model import ErrorModel
from seg_uncertainty.calibration.features import SAMPLED, SCALES, Features, floored_log, pixel_features
from seg_uncertainty.core.prediction import Prediction, from_tensors
from seg_uncertainty.exporting.operators import channel_sum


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
    features, constant = (
        pixel_features(prediction, slice(None), _boxes),
        () if "variance" in maps else SAMPLED,
    )
    errors = _error_logits(calibration._error_model, features, constant)
    probs, threshold = _shares((shifted / calibration.temperature).exp())[0], calibration._threshold
    return replace(
        prediction,
        calibrated_probs=probs,
        error_probability=errors.sigmoid().view_as(entropy),
        label_sets=None if threshold is None else label_sets(probs, prediction.labels, threshold),
    )


def _shares(powers: Tensor) -> tuple[Tensor, Tensor]:
    total = channel_sum(powers)
    return powers / total[:, None], total


def _boxes(fields: Tensor, probs: Tensor, classes: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
    """All sums of one size as one dilated convolution, which is fast for a multiple of four channels."""
    dims, count = fields.ndim - 2, len(fields)
    sums = torch.cat([fields.transpose(0, 1), probs.transpose(0, 1)], dim=1)
    sums = F.pad(sums, [0, 0] * dims + [0, -sums.shape[1] % 4])
    wanted = classes.transpose(0, 1) + count
    convolve, ones = F.conv2d if dims == 2 else F.conv3d, torch.ones(sums.shape[1], 1, *[3] * dims)
    # A box that is centred beyond the edge can still reach the image, so the next size needs it.
    margins = [0, *((3**scale - 1) // 2 for scale in range(1, SCALES)), 0]
    for scale, (before, margin) in enumerate(pairwise(margins)):
        sums = convolve(sums, ones, padding=3**scale + margin - before, dilation=3**scale, groups=len(ones))
        # Negative padding crops every axis in one copy.
        own = F.pad(sums.gather(1, F.pad(wanted, [margin] * 2 * dims)), [-margin] * 2 * dims)
        yield F.pad(sums, [-margin] * 2 * dims + [0, count - len(ones)]).transpose(0, 1), own.transpose(0, 1)


def _error_logits(model: ErrorModel, features: Features, constant: Collection[int]) -> Tensor:
    """`model.logits` as two products. The scaling, the embeddings and all constants join the first."""
    weights, (first, second) = model.hidden / model.spread[:, None], model.embedding
    fixed = torch.tensor([index in constant for index in range(len(weights))]) * floored_log(torch.zeros(1))
    first = first + model.hidden_bias + ((fixed - model.center)[:, None] * weights).sum(dim=0)
    varying = [index for index in range(len(weights)) if index not in constant]
    one_hot = (features.classes[:, None] == torch.arange(len(first))[:, None]).float().flatten(0, 1)
    inputs = torch.cat([*(features.columns[index][None] for index in varying), one_hot])
    units = (torch.cat([weights[varying], first, second]).T @ inputs).relu()
    return model.output[None] @ units + model.output_bias
