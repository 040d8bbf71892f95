"""From logits to a calibrated prediction, in the operators that ONNX Runtime is quick at.

This restates `derive_prediction` and `apply_calibration`, whose softmax, logarithms and passes over memory
would cost more than a U-Net there. Each export compares the two.
"""

from dataclasses import replace

import torch
from torch import Tensor

from seg_uncertainty.calibration.calibration import Calibration
from seg_uncertainty.calibration.conformal import label_sets
from seg_uncertainty.core.prediction import Prediction, from_tensors
from seg_uncertainty.exporting.error_model import error_logits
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
    probs, threshold = _shares((shifted / calibration.temperature).exp())[0], calibration._threshold
    return replace(
        prediction,
        calibrated_probs=probs,
        error_probability=error_logits(calibration._error_model, prediction).sigmoid(),
        label_sets=None if threshold is None else label_sets(probs, prediction.labels, threshold),
    )


def _shares(powers: Tensor) -> tuple[Tensor, Tensor]:
    total = channel_sum(powers)
    return powers / total[:, None], total
