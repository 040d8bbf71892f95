"""Fold batch norm with running statistics into the convolution before it."""

import dataclasses
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx import Graph

from seg_uncertainty.sampling.plan.kernel import Kernel, convolve
from seg_uncertainty.sampling.plan.nodes import calls, facts, feeds_only, insert, replace


def fold_batch_norm(graph: Graph) -> None:
    for node in list(graph.nodes):
        if not calls(node, F.batch_norm):
            continue
        source, mean, variance = node.args[:3]
        options: Any = node.kwargs
        statistics = mean, variance, options["weight"], options["bias"]
        if not calls(source, convolve) or not feeds_only(source, node) or mean is None:
            continue
        if any(facts(part).of_image or facts(part).random for part in statistics if part):
            continue
        source.update_arg(1, insert(node, _fold, source.args[1], *statistics, options["eps"]))
        # The statistics are fetched after the convolution, so it moves behind them.
        node.prepend(source)
        replace(node, source)


def _fold(
    kernel: Kernel, mean: Tensor, variance: Tensor, gain: Tensor | None, shift: Tensor | None, eps: float
) -> Kernel:
    scale = torch.rsqrt(variance + eps) * (1 if gain is None else gain)
    bias = (-mean if kernel.bias is None else kernel.bias - mean) * scale + (0 if shift is None else shift)
    weight, groups = kernel.weight, kernel.geometry.groups
    ones = [1] * (weight.ndim - 2)
    if kernel.geometry.transposed:
        # These weights are (in, out / groups, ...), with each group's inputs together.
        scaled = (weight.unflatten(0, (groups, -1)) * scale.view(groups, 1, -1, *ones)).flatten(0, 1)
    else:
        scaled = weight * scale.view(-1, 1, *ones)
    return dataclasses.replace(kernel, weight=scaled.to(weight.dtype), bias=bias)
