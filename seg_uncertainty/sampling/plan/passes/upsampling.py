"""Nearest-neighbour 2× upsampling and a 3×3 convolution are one 4×4, stride-2 transposed convolution.

Each output pixel then reads 4 input pixels where it read 9 copies of them.
"""

import dataclasses
from collections.abc import Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx import Graph

from seg_uncertainty.sampling.plan.kernel import Geometry, Kernel, convolve
from seg_uncertainty.sampling.plan.nodes import calls, facts, feeds_only, insert, replace


def fuse_upsampling(graph: Graph) -> None:
    for node in list(graph.nodes):
        if not calls(node, convolve) or not facts(node).random:
            continue
        enlarged, kernel = node.args
        axes = len(node.meta["kernel_size"])
        ones = (1,) * axes
        if (
            node.meta["kernel_size"] == (3,) * axes
            and node.meta["geometry"] == Geometry(ones, ones, ones, False, (0,) * axes, 1)
            and calls(enlarged, F.interpolate)
            and enlarged.kwargs["mode"] in ("nearest", "nearest-exact")
            and feeds_only(enlarged, node)
        ):
            fused = insert(node, convolve_upsampled, enlarged.args[0], kernel, enlarged.kwargs, like=node)
            replace(node, fused, enlarged)


def convolve_upsampled(values: Tensor, kernel: Kernel, resize: Mapping[str, Any]) -> Tensor:
    """The target size may depend on the image's, so whether it is exactly double is decided here."""
    spatial = values.shape[2:]
    wanted = resize["scale_factor"] if resize["size"] is None else resize["size"]
    doubled = [2 if resize["size"] is None else 2 * size for size in spatial]
    if (list(wanted) if isinstance(wanted, tuple | list) else [wanted] * len(spatial)) != doubled:
        return convolve(F.interpolate(values, **resize), kernel)
    if "transposed" not in kernel.ready:
        kernel.ready["transposed"] = _transposed(kernel)
    return convolve(values, kernel.ready["transposed"])


def _transposed(kernel: Kernel) -> Kernel:
    weight = kernel.weight
    for axis in range(2, weight.ndim):
        # An input pixel's two copies reach four outputs, through the taps c, b + c, a + b and a.
        a, b, c = weight.unbind(axis)
        weight = torch.stack([c, b + c, a + b, a], axis)
    geometry = dataclasses.replace(kernel.geometry, stride=(2,) * (weight.ndim - 2), transposed=True)
    return dataclasses.replace(kernel, weight=weight.transpose(0, 1), geometry=geometry)
