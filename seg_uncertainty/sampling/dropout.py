"""Monte Carlo dropout (Gal and Ghahramani, arXiv 1506.02142): torch's dropout functions, on our masks."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from seg_uncertainty.sampling.masks import Masks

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


def dropout_arguments(
    input: Any, p: float = 0.5, training: bool = True, inplace: bool = False
) -> tuple[Any, float, bool]:
    """Bind a dropout function's arguments to its input, the rate in effect, and `inplace`."""
    return input, p if training else 0.0, inplace


def apply_dropout(values: Tensor, kind: str, p: float, masks: Masks, *, share_rows: bool = False) -> Tensor:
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
