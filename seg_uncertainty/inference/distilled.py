"""The predictor of a distilled network: one ordinary pass, and the maps that its head reads from that."""

import copy
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from seg_uncertainty.core.binding import Binding
from seg_uncertainty.core.class_map import ClassMap
from seg_uncertainty.core.console import note
from seg_uncertainty.core.errors import InputError, ModelError, warn
from seg_uncertainty.core.options.sampling import SamplingOptions
from seg_uncertainty.core.prediction import Prediction, derive_prediction
from seg_uncertainty.inference.predictor import Description
from seg_uncertainty.inference.sampled import SampledPredictor, finite_rows
from seg_uncertainty.models.distilled import DISTILLED_MAPS, DistilledHead, head_of
from seg_uncertainty.models.inspection import refuse_sigmoids, weights_sha256
from seg_uncertainty.sampling.sampler import Sampler
from seg_uncertainty.sampling.switch import isolated


def network_predictor(model: nn.Module | Sequence[nn.Module], options: SamplingOptions) -> SampledPredictor:
    """For a network or an ensemble: sampled, unless it is one distilled network."""
    members: list[Any] = list(model) if isinstance(model, list | tuple) else [model]
    heads = [head for member in members if (head := head_of(member))]
    if heads and len(members) == 1:
        return DistilledPredictor(members[0], heads[0], options)
    if heads:
        warn("an ensemble is sampled, so its members' distilled heads are not used")
    return SampledPredictor(model, options)


HEAD_UNUSED = (
    "a distilled head knows only the variance of the network's own classes, so with a class map it is not "
    "used; for a variance, sample the checkpoint that it was distilled from"
)


class DistilledPredictor(SampledPredictor):
    def __init__(self, model: nn.Module, head: DistilledHead, options: SamplingOptions) -> None:
        if options.flips != "none":
            raise InputError("a distilled network runs once; leave out --flips, or give it to distill")
        refuse_sigmoids(model, "a distilled head")
        super().__init__(model, options.replace(one_pass=True))
        self._head = copy.deepcopy(head)
        self._head_sha256 = weights_sha256([head])

    def with_class_map(self, class_map: ClassMap) -> SampledPredictor:
        note(HEAD_UNUSED)
        return SampledPredictor(self._members[0].model, self._options).with_class_map(class_map)

    def predict(self, images: Tensor) -> Prediction:
        if self._weights.hexdigest() != self._head.record.weights:
            raise ModelError("the network's weights have changed since it was distilled; distill it again")
        return super().predict(images)

    def _reduce(self, sampler: Sampler, images: Tensor, group: slice) -> tuple[Prediction, Tensor]:
        [network], head = self.networks, self._head.to(self.device)
        with head.reading(network.loop.root.model) as projected:
            logits, noise = network.single_pass(self._placed(images[group]))
        with isolated(self.device):
            logits = logits.contiguous()
            maps = head.maps(logits, projected) | ({} if noise is None else {"aleatoric": noise[:, 0]})
        maps = {name: values.contiguous() for name, values in maps.items()}
        finite = finite_rows(logits) & torch.isfinite(maps["variance"].flatten(1).sum(dim=1))
        return derive_prediction(logits.softmax(dim=1), **maps), finite

    def sample(self, images: Tensor) -> Iterator[Tensor]:
        raise ModelError("a distilled network draws no samples; use the checkpoint that it was made from")

    def binding(self) -> Binding:
        plain = super().binding()
        return replace(plain, weights=f"{plain.weights}+{self._head_sha256}")

    def record(self) -> dict[str, Any]:
        return super().record() | {"distilled": self._head.record.notice}

    def _describe(self, image: Tensor) -> Description:
        return super()._describe(image).with_maps(*DISTILLED_MAPS)
