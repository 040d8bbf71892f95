"""From logits to a calibrated prediction, in the operators that ONNX Runtime is quick at.

The features are the package's own. The rest restates `derive_prediction` and `apply_calibration`, whose
softmax, logarithms and passes over memory would cost more than a U-Net there. Each export compares the two.
"""

from collections.abc import Collection, Iterator
from dataclasses import replace

import torch
from torch import Tensor
from torch.nn import functional as F

from seg_uncertainty.calibration.calibration import Calibration
from seg_uncertainty.calibration.conformal import label_sets
from seg_uncertainty.calibration.error_model import ErrorModel
from seg_uncertainty.calibration.features import HALO, SAMPLED, SCALES, Features, floored_log, pixel_features
from seg_uncertainty.core.prediction import Prediction, from_tensors


def prediction_from(logits: Tensor, maps: dict[str, Tensor], calibration: Calibration | None) -> Prediction:
    """`maps` are those that do not follow from the logits."""
    labels = logits.argmax(dim=1, keepdim=True)
    shifted = logits - logits.gather(1, labels)
    probs, total = _shares(shifted.exp())
    entropy = total.log() - _total(probs * shifted.clamp_min(-1e4))  # a logit may be minus infinity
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


def _total(values: Tensor) -> Tensor:
    """The sum over the classes."""
    return (torch.ones(1, values.shape[1]) @ values.flatten(2)).view_as(values[:, 0])


def _shares(powers: Tensor) -> tuple[Tensor, Tensor]:
    total = _total(powers)
    return powers / total[:, None], total


def _boxes(fields: Tensor, probs: Tensor, classes: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
    """All sums of one size as one dilated convolution, which is fast for a multiple of four channels."""
    dims, count, margin = fields.ndim - 2, len(fields), HALO // 3
    sums = torch.cat([fields.transpose(0, 1), probs.transpose(0, 1)], dim=1)
    sums = F.pad(sums, [0, 0] * dims + [0, -sums.shape[1] % 4])
    wanted = F.pad(classes.transpose(0, 1) + count, [margin] * 2 * dims)
    convolve, ones = F.conv2d if dims == 2 else F.conv3d, torch.ones(sums.shape[1], 1, *[3] * dims)
    image = (slice(None),) * 2 + (slice(margin, -margin),) * dims
    for step in (3**scale for scale in range(SCALES)):
        sums = convolve(sums, ones, padding=step + margin * (step == 1), dilation=step, groups=len(ones))
        yield sums[:, :count][image].transpose(0, 1), sums.gather(1, wanted)[image].transpose(0, 1)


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
