"""The predictor of one file that `export` wrote."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from seg_uncertainty.core.binding import Binding
from seg_uncertainty.core.errors import InputError
from seg_uncertainty.core.options.sampling import SamplingOptions
from seg_uncertainty.core.prediction import Prediction, derive_prediction
from seg_uncertainty.inference.exported_member import ExportedMember
from seg_uncertainty.inference.onnx import NOT_FINITE, OnnxPredictor
from seg_uncertainty.inference.predictor import Description
from seg_uncertainty.models.distilled import DISTILLED_MAPS


class ExportedPredictor(OnnxPredictor):
    """Stands in for its checkpoint's one pass: it has the same maps, and takes the same calibrations."""

    def __init__(self, member: ExportedMember, options: SamplingOptions, device: torch.device) -> None:
        super().__init__([member], options, device)
        self._member, self._head = member, member.exported.record.distilled
        if self._head and options.flips != "none":
            raise InputError("a distilled network runs once; leave out --flips")

    def predict(self, images: Tensor) -> Prediction:
        if not self._head:
            return super().predict(images)
        maps = self._member.run(images.to(self._device))
        if not all(values.isfinite().all() for values in maps.values()):
            raise InputError(NOT_FINITE)
        return derive_prediction(maps.pop("logits").softmax(dim=1), **maps)

    def binding(self) -> Binding:
        exported = self._member.exported
        return replace(
            super().binding(), weights=exported.weights, output_key=exported.record.output_key or None
        )

    def record(self) -> dict[str, Any]:
        return super().record() | ({"distilled": self._head.notice} if self._head else {})

    def _describe(self, image: Tensor) -> Description:
        classes, maps = super()._describe(image)
        return Description(classes, maps + DISTILLED_MAPS * bool(self._head))
