"""The large matrix products, which are most of a second opinion's time."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

# `greatest` first searches the maxima of groups of so many columns.
_GROUP = 32


def linear(rows: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """As `F.linear`. On a CPU that calls MKL, which on AMD's takes up to three times as long as oneDNN."""
    if not (rows.is_cpu and rows.numel() and weight.numel() and torch.backends.mkldnn.is_available()):
        return F.linear(rows, weight, bias)
    return _OneDnnLinear.apply(rows, weight, bias)


class _OneDnnLinear(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, rows: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        if any(context.needs_input_grad):
            context.save_for_backward(rows, weight)
        # With a strided weight, oneDNN may fall back on code that is a hundred times slower.
        return torch.ops.mkldnn._linear_pointwise(rows, weight.contiguous(), bias, "none", [], "")

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        [gradient] = gradients
        rows, weight = context.saved_tensors
        of_rows, of_weight, of_bias = context.needs_input_grad
        flat = gradient.flatten(0, -2)
        return (
            linear(gradient, weight.T) if of_rows else None,
            flat.T @ rows.flatten(0, -2) if of_weight else None,
            flat.sum(dim=0) if of_bias else None,
        )


def greatest(values: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """As `values.topk(count)` for `(N, M)` values. They lie in the groups with the greatest maxima."""
    groups = values.shape[1] // _GROUP
    if groups < 4 * count:
        return values.topk(count)
    grouped = values[:, : _GROUP * groups].unflatten(1, (_GROUP, groups))
    best = grouped.amax(dim=1).topk(count, sorted=False).indices
    members = best[:, None] + groups * torch.arange(_GROUP, device=values.device)[:, None]
    ungrouped = torch.arange(_GROUP * groups, values.shape[1], device=values.device)
    columns = torch.cat([members.flatten(1), ungrouped.expand(len(values), -1)], dim=1)
    found, places = values.gather(1, columns).topk(count)
    return found, columns.gather(1, places)
