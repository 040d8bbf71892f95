"""A convolution of `cat(random, fixed)` is a sum of two convolutions, and the fixed one is computed once."""

import dataclasses
import itertools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node

from seg_uncertainty.sampling.plan.kernel import Kernel, convolve
from seg_uncertainty.sampling.plan.nodes import calls, facts, feeds_only, insert, replace


def split_concatenations(graph: Graph) -> None:
    for node in list(graph.nodes):
        if not calls(node, convolve) or node.meta["geometry"].groups != 1:
            continue
        joined, kernel = node.args
        parts = _channel_parts(joined)
        if not parts or not feeds_only(joined, node) or all(facts(part).random for part in parts):
            continue
        ends = list(itertools.accumulate((facts(part).shape or ())[1] for part in parts))
        halves = []
        for random in (True, False):
            own = [index for index, part in enumerate(parts) if facts(part).random == random]
            spans = [(ends[index - 1] if index else 0, ends[index]) for index in own]
            values = parts[own[0]] if len(own) == 1 else insert(node, torch.cat, [parts[i] for i in own], 1)
            half = insert(node, convolve, values, insert(node, _inputs, kernel, spans, not random), like=node)
            half.meta.update(geometry=node.meta["geometry"], kernel_size=node.meta["kernel_size"])
            halves.append(half)
        replace(node, insert(node, _add_into, *halves, like=node), joined)


def _channel_parts(node: Any) -> Sequence[Node]:
    """The tensors that `node` joins along the channels; none if it does anything else."""
    if not calls(node, torch.cat, torch.concat, torch.concatenate) or not node.args:
        return ()
    parts, rank = node.args[0], len(facts(node).shape or ())
    axis = node.args[1] if len(node.args) > 1 else node.kwargs.get("dim", node.kwargs.get("axis", 0))
    if not isinstance(parts, tuple | list) or axis not in (1, 1 - rank):
        return ()
    usable = (
        len(shape := facts(part).shape or ()) == rank and shape[1] and facts(part).of_image for part in parts
    )
    return parts if all(usable) else ()


def _inputs(kernel: Kernel, spans: Sequence[tuple[int, int]], with_bias: bool) -> Kernel:
    axis = 0 if kernel.geometry.transposed else 1
    weight = torch.cat([kernel.weight.narrow(axis, start, stop - start) for start, stop in spans], axis)
    return dataclasses.replace(kernel, weight=weight, bias=kernel.bias if with_bias else None)


def _add_into(own: Tensor, fixed: Tensor) -> Tensor:
    """Nothing else reads `own`."""
    return own.add_(fixed)
