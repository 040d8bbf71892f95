"""Bring every repeated convolution with fixed weights to one form: `convolve(values, kernel)`."""

from typing import Any

import torch
from torch.fx import Graph

from seg_uncertainty.sampling.plan.kernel import Geometry, Kernel, convolve
from seg_uncertainty.sampling.plan.nodes import calls, facts, insert, replace

_FORWARD = (torch.conv1d, torch.conv2d, torch.conv3d)
_TRANSPOSED = (torch.conv_transpose1d, torch.conv_transpose2d, torch.conv_transpose3d)
_DEFAULTS = {"bias": None, "stride": 1, "padding": 0, "output_padding": 0, "dilation": 1, "groups": 1}


def unify_convolutions(graph: Graph) -> None:
    for node in list(graph.nodes):
        if not (calls(node, *_FORWARD, *_TRANSPOSED) and facts(node).random):
            continue
        transposed = node.target in _TRANSPOSED
        last = ("output_padding", "groups", "dilation") if transposed else ("dilation", "groups")
        names = ("input", "weight", "bias", "stride", "padding", *last)
        given: dict[str, Any] = {**_DEFAULTS, **dict(zip(names, node.args, strict=False)), **node.kwargs}
        values, weight, bias = given["input"], given["weight"], given["bias"]
        if any(facts(source).of_image or facts(source).random for source in (weight, bias) if source):
            continue
        size, rank = facts(weight).shape or (), len(facts(values).shape or ())
        if rank == len(size) and (geometry := _geometry(given, size[2:], transposed)):
            kernel = insert(node, Kernel, weight, bias, geometry)
            new = insert(node, convolve, values, kernel, like=node)
            new.meta["geometry"], new.meta["kernel_size"] = geometry, size[2:]
            replace(node, new)


def _geometry(given: dict[str, Any], size: tuple[int, ...], transposed: bool) -> Geometry | None:
    """None where the geometry is computed from a tensor's size, or pads one side more than the other."""

    def each_axis(value: Any) -> tuple[Any, ...]:
        values = tuple(value) if isinstance(value, tuple | list) else (value,)
        return values * len(size) if len(values) == 1 else values

    stride, dilation, extra = (each_axis(given[name]) for name in ("stride", "dilation", "output_padding"))
    padding = each_axis(0 if given["padding"] == "valid" else given["padding"])
    if not all(isinstance(value, int) for value in (*stride, *dilation, *extra, given["groups"])):
        return None
    spans = [step * (length - 1) for step, length in zip(dilation, size, strict=True)]
    if given["padding"] == "same" and all(span % 2 == 0 for span in spans):
        padding = tuple(span // 2 for span in spans)
    if not all(isinstance(value, int) for value in padding):
        return None
    return Geometry(stride, padding, dilation, transposed, extra, given["groups"])
