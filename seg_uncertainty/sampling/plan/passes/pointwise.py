"""A convolution that only a 1×1 convolution reads is, with it, one convolution to no more channels."""

import dataclasses

import torch
from torch.fx import Graph

from seg_uncertainty.sampling.plan.kernel import Kernel, convolve
from seg_uncertainty.sampling.plan.nodes import calls, facts, feeds_only, insert, replace


def fold_pointwise(graph: Graph) -> None:
    for node in list(graph.nodes):
        if not (calls(node, convolve) and calls(first := node.args[0], convolve) and feeds_only(first, node)):
            continue
        inner, outer = first.meta["geometry"], node.meta["geometry"]
        if (
            {*node.meta["kernel_size"], *outer.stride, outer.groups, inner.groups} == {1}
            and not (any(outer.padding) or outer.transposed or inner.transposed)
            and (facts(node).shape or ())[1] <= (facts(first).shape or ())[1]
        ):
            kernel = insert(node, _compose, first.args[1], node.args[1])
            both = insert(node, convolve, first.args[0], kernel, like=node)
            both.meta.update(geometry=inner, kernel_size=first.meta["kernel_size"])
            replace(node, both, first)


def _compose(first: Kernel, second: Kernel) -> Kernel:
    dtype, bias = first.weight.dtype, second.bias
    mixing = second.weight.flatten(1).to(dtype)
    with torch.autocast(mixing.device.type, enabled=False):
        weight = torch.tensordot(mixing, first.weight, 1)
        if first.bias is not None:
            bias = mixing @ first.bias.to(dtype) + (0 if bias is None else bias)
    return dataclasses.replace(first, weight=weight, bias=bias)
