"""The randomness of one forward pass, made a function of the seed and the sample's number.

This is Monte Carlo dropout (Gal and Ghahramani, arXiv 1506.02142): torch's dropout functions, on our masks.
"""

from collections import Counter
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from seg_uncertainty.sampling.masks import DropoutMasks, key_of
from seg_uncertainty.sampling.sampler import BatchRefused

KINDS: dict[Callable[..., Any], str] = {
    F.dropout: "element",
    F.dropout1d: "channel1d",
    F.dropout2d: "channel2d",
    F.dropout3d: "channel3d",
    F.alpha_dropout: "alpha",
    F.feature_alpha_dropout: "channel-alpha",
}
# What SELU tends to, and what alpha dropout puts in place of a dropped unit.
_SELU_FLOOR = -1.7580993408473766


@dataclass(frozen=True)
class Seed:
    """What all samples of one network have in common."""

    seed: int = 0
    member: int = 0
    strata: int | None = None  # T, for stratified draws
    share_rows: bool = False


class Draws(TorchFunctionMode):
    """Supplies dropout's masks while active: those of `samples` in `layers`, and none elsewhere.

    The `opaque` layers draw from torch's generator in ways that we cannot intercept, so it is seeded as each
    of them starts. Being a function mode also keeps transformer layers off their fused, dropout-free path.
    The batch holds each sample's `images` in turn, and they share its masks.
    """

    def __init__(
        self,
        seed: Seed,
        samples: range,
        layers: Collection[str],
        opaque: Collection[str],
        device: torch.device,
        images: int = 1,
    ) -> None:
        super().__init__()
        self._images = images
        self._seed, self._samples, self._device = seed, samples, device
        self._layers, self._opaque = layers, opaque
        self._calls: Counter[tuple[str, str]] = Counter()
        self.stack = [""]
        self.rows: list[tuple[str, int]] = []  # each dropout's layer, and the length of its input

    def enter(self, layer: str) -> None:
        self.stack.append(layer)
        if layer in self._opaque:
            on_gpu = self._device.type == "cuda"
            key = key_of(*self._next_call(layer, "generator"), self._samples.start)
            torch.default_generator.manual_seed(key)
            if on_gpu:
                torch.cuda.default_generators[self._device.index].manual_seed(key)

    def leave(self, layer: str) -> None:
        self.stack.pop()

    def drop(self, values: Tensor, layer: str, kind: str, p: float, inplace: bool) -> Tensor:
        if p == 0 or layer not in self._layers:
            return values
        self.rows.append((layer, len(values)))
        if self._images > 1 and len(values) != self._images * len(self._samples):
            raise BatchRefused(f"the first axis of the input of {layer} is not the batch")
        masks = DropoutMasks.draw(self._next_call(layer, "mask"), p, self._samples, self._seed.strata)
        result = apply_dropout(values, kind, p, masks, share_rows=self._seed.share_rows or self._images > 1)
        return values.copy_(result) if inplace else result

    def _next_call(self, layer: str, use: str) -> tuple[object, ...]:
        self._calls[layer, use] += 1
        return self._seed.seed, self._seed.member, layer, use, self._calls[layer, use]

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: Any,
        args: tuple[Any, ...] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        kwargs = kwargs or {}
        if func in KINDS:
            values, p, inplace = dropout_arguments(*args, **kwargs)
            return self.drop(values, self.stack[-1], KINDS[func], p, inplace)
        if func is F.batch_norm and args[1] is not None:
            # A layer that is in training mode for its dropout may pass that flag to batch norm too.
            kwargs = {**kwargs, "training": False}
        return func(*args, **kwargs)


def dropout_arguments(
    input: Any, p: float = 0.5, training: bool = True, inplace: bool = False
) -> tuple[Any, float, bool]:
    """Bind a dropout function's arguments to its input, the rate in effect, and `inplace`."""
    return input, p if training else 0.0, inplace


def apply_dropout(
    values: Tensor, kind: str, p: float, masks: DropoutMasks, *, share_rows: bool = False
) -> Tensor:
    """Drop units of `values`, whose first axis holds each sample's rows in turn.

    With `share_rows`, all rows of a sample get one mask.
    """
    # Channels move last, so that a channels-last tensor is walked in the order of its memory.
    channels_last = values.ndim >= 4
    moved = values.movedim(1, -1) if channels_last else values
    by_sample = moved.unflatten(0, (len(masks.keys), -1))

    shape = [len(by_sample[0]), *values.shape[1:]]
    if kind.startswith("channel"):
        # As in torch, these two take an input with one axis fewer to have no batch axis.
        axes = 1 if (kind, values.ndim) in (("channel1d", 2), ("channel3d", 4)) else 2
        shape[axes:] = [1] * len(shape[axes:])
    if share_rows:
        shape[0] = 1
    if channels_last:
        shape.append(shape.pop(1))

    if kind.endswith("alpha"):
        gain = ((1 - p) * (1 + p * _SELU_FLOOR**2)) ** -0.5 if p < 1 else 0.0
        dropped = torch.where(masks.kept(shape, values.device), by_sample, _SELU_FLOOR)
        result = dropped.sub_(p * _SELU_FLOOR).mul_(gain)
    elif tuple(shape) == by_sample.shape[1:]:
        result = masks.scale_kept(by_sample, _scale(p))
    elif tuple(shape[1:]) == by_sample.shape[2:] and not kind.startswith("channel"):
        # One row's factors come from the fused kernels, in float32 so that the scale is not rounded.
        ones = values.new_ones(shape, dtype=torch.promote_types(values.dtype, torch.float32))
        factors = masks.scale_kept(ones.expand(len(by_sample), *shape), _scale(p))
        result = torch.mul(by_sample, factors, out=values.new_empty(by_sample.shape))
    else:
        result = by_sample * (masks.kept(shape, values.device).to(values.dtype) * _scale(p))

    result = result.flatten(0, 1)
    result = result.movedim(-1, 1) if channels_last else result
    # The network may go on to call `view`, which needs the layout that it expects.
    return result.contiguous() if values[:1].is_contiguous() else result


def _scale(p: float) -> float:
    return 1 / (1 - p) if p < 1 else 0.0
