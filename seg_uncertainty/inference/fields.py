"""Stacking a prediction's fields, so that wrappers can average them all at once."""

import torch
from torch import Tensor

from seg_uncertainty.core.prediction import PER_CLASS, Prediction, derive_prediction, tensors_of

_DERIVED = ("labels", "confidence", "entropy", "expected_entropy", "label_sets")


class FieldStack:
    """Packs the fields that may be averaged into `(B, F, *spatial)`, and derives the others again.

    Pooling tiles as extra samples would turn their disagreement into seams of false variance.
    """

    def __init__(self) -> None:
        self._widths: dict[str, int] = {}

    def pack(self, prediction: Prediction) -> Tensor:
        parts = {
            name: tensor if name in PER_CLASS else tensor[:, None]
            for name, tensor in tensors_of(prediction).items()
            if name not in _DERIVED and not (name == "variance" and prediction.class_variance is not None)
        }
        self._widths = {name: part.shape[1] for name, part in parts.items()}
        return torch.cat(list(parts.values()), dim=1)

    def unpack(self, fields: Tensor) -> Prediction:
        parts = zip(self._widths, fields.split(list(self._widths.values()), dim=1), strict=True)
        return derive_prediction(
            **{name: (part if name in PER_CLASS else part[:, 0]).contiguous() for name, part in parts}
        )
