"""Choosing the layers that the head reads: the last at each resolution."""

from collections import Counter
from contextlib import ExitStack, suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from seg_uncertainty.core.errors import ModelError
from seg_uncertainty.models.distilled import STRIDES, Tap, named_layers
from seg_uncertainty.sampling.boundary import pad_to
from seg_uncertainty.sampling.network import NetworkSampler

# For each pixel of the image. More would cost the head more time, and leave room for fewer crops.
_MOST_VALUES = 16


def choose_taps(network: NetworkSampler, image: Tensor) -> tuple[Tap, ...]:
    """A network with no layer that is a map of the image has none, and its head reads only the logits."""
    taps = _maps(network, image)
    # At another size, axes that only looked like the image's stop doing so.
    with suppress(ModelError):  # the network takes one size only
        longer = [side + 32 * (axis + 1) for axis, side in enumerate(image.shape[2:])]
        again = _maps(network, pad_to(image, longer))
        taps = [tap for tap in taps if tap in again]
    outputs = network.loop.probe.output.shape[1:2]
    small = (tap for tap in taps if tap.channels <= _MOST_VALUES * torch.Size(tap.stride).numel())
    return tuple({tap.stride: tap for tap in small if tap.channels not in (1, *outputs)}.values())


def _maps(network: NetworkSampler, image: Tensor) -> list[Tap]:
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
            taps += [Tap(name, shape[1], tuple(stride))] * all(stride)
    return taps
