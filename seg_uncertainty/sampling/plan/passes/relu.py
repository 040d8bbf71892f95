"""Apply a ReLU inside the convolution before it, which saves a pass over memory."""

import dataclasses

import torch
import torch.nn.functional as F
from torch.fx import Graph

from seg_uncertainty.sampling.plan.kernel import Kernel, convolve
from seg_uncertainty.sampling.plan.nodes import calls, insert, replace
from seg_uncertainty.sampling.plan.passes.upsampling import convolve_upsampled


def fuse_relu(graph: Graph) -> None:
    for node in list(graph.nodes):
        if calls(node, F.relu, torch.relu, torch.relu_, "relu", "relu_") and node.args:
            source = node.args[0]
            if calls(source, convolve, convolve_upsampled) and len(source.users) == 1:
                source.update_arg(1, insert(source, _with_relu, source.args[1]))
                replace(node, source)


def _with_relu(kernel: Kernel) -> Kernel:
    return dataclasses.replace(kernel, relu=True)
