"""The sampled network, the layers of it that the head reads, and the examples that it sets the head."""

from collections import Counter
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from dataclasses import replace
from functools import partial
from typing import Any, TypedDict

import torch
from torch import Tensor, nn

from seg_uncertainty.core.errors import ModelError
from seg_uncertainty.core.options.sampling import SamplingOptions
from seg_uncertainty.core.prediction import entropy_of
from seg_uncertainty.inference.sampled import SampledPredictor
from seg_uncertainty.models.distilled import DISTILLED_MAPS, STRIDES, HeadRecord, Tap, named_layers, tapped
from seg_uncertainty.models.inspection import weights_sha256
from seg_uncertainty.sampling.network import NetworkSampler
from seg_uncertainty.sampling.padding import pad_to

# That the head reads of a layer, for each pixel of the image. More would leave room for fewer crops.
_MOST_VALUES = 16


class TeacherExample(TypedDict):
    """One crop, on the CPU. Each tensor is `(1, C, *spatial)`."""

    logits: Tensor
    features: list[Tensor]
    doubt: Tensor  # the entropy of the ordinary pass
    maps: Tensor
    mean: Tensor


class Teacher(SampledPredictor):
    """Its first network is the student too."""

    def __init__(self, models: Sequence[nn.Module], options: SamplingOptions, image: Tensor) -> None:
        super().__init__(models, options)
        self.count = self._sampler(image).count
        self.is_random = bool(self._sampled(self.networks[0]))

    def head_record(self, image: Tensor) -> HeadRecord:
        student = self.networks[0]
        weights = weights_sha256([self._members[0].model])
        taps = choose_taps(student, self._placed(image))
        return HeadRecord(taps, student.output_reader.classes, image.ndim - 2, weights)

    def maps(self, image: Tensor, seed: int) -> tuple[Tensor, Tensor]:
        """The maps `(1, 2, *spatial)` and the mean probabilities, from draws of this seed alone.

        With one seed for all crops, the head would learn those few draws of channels or weights by heart.
        """
        self._sampler(image)
        for network in self.networks:
            network.loop.seed = replace(network.loop.seed, seed=seed)
        prediction = self.predict(image)
        return torch.stack([prediction.maps[name] for name in DISTILLED_MAPS], dim=1), prediction.probs

    def example(self, image: Tensor, taps: Sequence[Tap], seed: int) -> TeacherExample:
        maps, mean = self.maps(image, seed)
        student = self.networks[0]
        with tapped(student.loop.root.model, taps, lambda _, features: _stored(features)) as features:
            logits = student.single_pass(self._placed(image)).logits
        # T samples fall short of the variance by a T-th, and of the mutual information by nearly that.
        unbiased = maps * (self.count / (self.count - 1) if self.is_random else 1)
        return TeacherExample(
            logits=_stored(logits - logits.amax(dim=1, keepdim=True)),
            features=features,
            doubt=_stored(entropy_of(logits.softmax(dim=1))[:, None]),
            maps=unbiased.cpu(),
            mean=_stored(mean),
        )


def _stored(values: Tensor) -> Tensor:
    most = torch.finfo(torch.float16).max
    return values.float().clamp(-most, most).to("cpu", torch.float16)


def altered(image: Tensor, seed: int) -> Tensor:
    """With other contrast, brightness and noise, so that the head has seen the network doubt bad images."""
    generator = torch.Generator().manual_seed(seed)
    contrast, brightness, noise = torch.rand(3, generator=generator, device="cpu").tolist()
    grain = torch.randn(image.shape, generator=generator, device="cpu") * max(0.0, 0.6 * noise - 0.3)
    mean, spread = image.mean(), image.std(correction=0)
    return mean + (image - mean) * (0.25 + contrast) + spread * (3 * brightness - 1.5 + grain)


def choose_taps(network: NetworkSampler, image: Tensor) -> tuple[Tap, ...]:
    """The last layer at each resolution.

    A network with no layer that is a map of the image has none, and its head reads only the logits.
    """
    taps = _feature_maps(network, image)
    # At another size, axes that only looked like the image's stop doing so.
    with suppress(ModelError):  # the network takes one size only
        longer = [side + 32 * (axis + 1) for axis, side in enumerate(image.shape[2:])]
        again = _feature_maps(network, pad_to(image, longer))
        taps = [tap for tap in taps if tap in again]
    outputs = network.loop.probe.output.shape[1:2]
    small = (tap for tap in taps if tap.channels <= _MOST_VALUES * torch.Size(tap.stride).numel())
    return tuple({tap.stride: tap for tap in small if tap.channels not in (1, *outputs)}.values())


def _feature_maps(network: NetworkSampler, image: Tensor) -> list[Tap]:
    """The layers that run once and give `(B, C, *spatial)` at a known stride, as they return."""
    seen: list[int] = []
    outputs: list[tuple[str, Any]] = []

    def begin(root: nn.Module, inputs: tuple[Tensor]) -> None:
        seen[:], outputs[:] = inputs[0].shape[2:], []

    def keep(name: str, layer: nn.Module, inputs: Any, output: Any) -> None:
        fits = isinstance(output, Tensor) and output.is_floating_point() and output.ndim == image.ndim
        outputs.append((name, output.shape if fits and len(output) == 1 else None))

    with ExitStack() as hooks:
        hooks.enter_context(network.loop.root.register_forward_pre_hook(begin))
        for name, layer in named_layers(network.loop.root.model).items():
            hooks.enter_context(layer.register_forward_hook(partial(keep, name)))
        network.single_pass(image)
    calls, taps = Counter(name for name, _ in outputs), []
    for name, shape in outputs:
        if shape and calls[name] == 1:
            stride = [
                next((step for step in STRIDES if abs(side * step - whole) < step), 0)
                for side, whole in zip(shape[2:], seen, strict=True)
            ]
            if all(stride):
                taps.append(Tap(name, shape[1], tuple(stride)))
    return taps
