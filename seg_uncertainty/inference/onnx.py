"""The predictors that run ONNX models and programs. Members and flips are their samples."""

import hashlib
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from seg_uncertainty.core.binding import Binding
from seg_uncertainty.core.class_map import ClassMap
from seg_uncertainty.core.console import note
from seg_uncertainty.core.errors import InputError
from seg_uncertainty.core.input_spec import InputSpec
from seg_uncertainty.core.options.sampling import SamplingOptions
from seg_uncertainty.core.prediction import Prediction, derive_prediction
from seg_uncertainty.inference.distilled import HEAD_UNUSED
from seg_uncertainty.inference.onnx_member import ExportedMember, OnnxMember
from seg_uncertainty.inference.predictor import Description, Predictor
from seg_uncertainty.inference.sampled import maps_of, reduce_samples
from seg_uncertainty.models.distilled import DISTILLED_MAPS
from seg_uncertainty.sampling.sampler import AddedUp, Ensemble, Flips, Sampler, flip_axes

Member = OnnxMember | ExportedMember
NOT_FINITE = "the model gives NaN or infinite values: check the image and its normalisation"


class OnnxPredictor(Predictor):
    """Runs each member once for each flip, and reduces their logits on `device`. The members must agree."""

    def __init__(self, members: Sequence[Member], options: SamplingOptions, device: torch.device) -> None:
        self._members, self._options, self._device = members, options, device
        self.dims = len(members[0].session.sides)
        self._sampler = Flips(Ensemble(members), flip_axes(options.flips, self.dims))
        self._first: Sampler = members[0]
        self._classes = members[0].boundary.classes

    def with_class_map(self, class_map: ClassMap) -> "OnnxPredictor":
        self._sampler = replace(self._sampler, inner=AddedUp(self._sampler.inner, class_map))
        self._first = AddedUp(self._first, class_map)
        self._classes = len(class_map.classes)
        return self

    def predict(self, images: Tensor) -> Prediction:
        return self._reduce(self._sampler, images)

    def batch_size(self, images: Tensor) -> int:
        return max(member.session.batch or 1 for member in self._members)

    def single_pass(self, images: Tensor) -> Tensor | None:
        return self._reduce(self._first, images).probs if self._sampler.count > 1 else None

    def binding(self) -> Binding:
        weights = repr([(member.session.sha256, member.output) for member in self._members]).encode()
        spec = InputSpec.of_output(self._options)
        return Binding(hashlib.sha256(weights).hexdigest(), "", 1, "independent", self._options.flips, spec)

    def record(self) -> dict[str, Any]:
        members = [
            {
                "input": str(member.session),
                "output_name": member.output,
                "output": "probabilities" if member.boundary.probabilities else "logits",
                "runs_in": member.session.runtime,
            }
            for member in self._members
        ]
        return {"device": str(self._members[0].session.device), "members": members}

    def _describe(self, image: Tensor) -> Description:
        first = self._members[0]
        return Description(
            self._classes, maps_of(self._sampler.count > 1, first.has_noise), first.boundary.problems
        )

    def _reduce(self, sampler: Sampler, images: Tensor) -> Prediction:
        prediction, finite = reduce_samples(
            sampler, images.to(self._device), self._options.backend, self._members[0].boundary.problems
        )
        if not finite.all():
            raise InputError(NOT_FINITE)
        return prediction


class ExportedPredictor(OnnxPredictor):
    """Stands in for its checkpoint's one pass: it has the same maps, and takes the same calibrations."""

    def __init__(self, member: ExportedMember, options: SamplingOptions, device: torch.device) -> None:
        super().__init__([member], options, device)
        self._member, self._head = member, member.exported.metadata.distilled
        if self._head and options.flips != "none":
            raise InputError("a distilled network runs once; leave out --flips")

    def with_class_map(self, class_map: ClassMap) -> OnnxPredictor:
        if self._head:
            note(HEAD_UNUSED)
        self._head = None
        return super().with_class_map(class_map)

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
            super().binding(), weights=exported.weights, spec=InputSpec(**exported.metadata.spec.reading)
        )

    def record(self) -> dict[str, Any]:
        return super().record() | ({"distilled": self._head.notice} if self._head else {})

    def _describe(self, image: Tensor) -> Description:
        description = super()._describe(image)
        return description.with_maps(*DISTILLED_MAPS) if self._head else description
