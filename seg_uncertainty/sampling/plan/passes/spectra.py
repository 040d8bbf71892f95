"""On a CPU, a convolution with a large kernel or many channels multiplies the spectra of tiles."""

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx import Graph, Node

from seg_uncertainty.models.spectral.convolution import SpectralConvolution, could_gain
from seg_uncertainty.models.spectral.transforms import WINOGRAD_KERNEL
from seg_uncertainty.sampling.plan.kernel import Geometry, Kernel, convolve
from seg_uncertainty.sampling.plan.nodes import calls, facts

# What a kernel's spectrum is taken to serve. The true count would make results depend on the chunks.
_SAMPLES = 16
# Matrix products with fewer columns, or an odd count, are several times slower.
_LANES = 8


def use_spectra(graph: Graph) -> None:
    # Equal values come out of a spectrum unequal, and pooling would then pick other places among them.
    before_indices: set[Node] = set()
    for node in reversed(graph.nodes):
        if _may_give_indices(node) or not before_indices.isdisjoint(node.users):
            before_indices.add(node)
        elif calls(node, convolve) and facts(node).random and _is_plain(node.meta["geometry"]):
            if tuple(node.meta["kernel_size"]) == WINOGRAD_KERNEL and _has_wide_vectors():
                continue
            after, before = (facts(maps).shape for maps in (node, node.args[0]))
            if after and before and could_gain((after[1], before[1], *node.meta["kernel_size"])):
                node.target = convolve_spectra


def _has_wide_vectors() -> bool:
    """With them, oneDNN's direct 3×3 convolution is the faster."""
    return torch.backends.cpu.get_cpu_capability() == "AVX512"


def _may_give_indices(node: Node) -> bool:
    if node.op == "call_module":
        return facts(node).shape is None
    return "with_indices" in getattr(node.target, "__name__", "")


def _is_plain(geometry: Geometry) -> bool:
    return {*geometry.stride, *geometry.dilation, geometry.groups} == {1} and not geometry.transposed


def convolve_spectra(values: Tensor, kernel: Kernel) -> Tensor:
    """Whether it pays depends on the size of the maps and on the precision, so that is decided here."""
    exact = values.dtype == kernel.weight.dtype == torch.float32 and not torch.is_autocast_enabled("cpu")
    if not (values.is_cpu and exact and values.is_contiguous(memory_format=torch.channels_last)):
        return convolve(values, kernel)
    if (key := ("spectrum", values.shape[2:])) not in kernel.ready:
        weight = F.pad(kernel.weight, [0] * 7 + [-len(kernel.weight) % _LANES])
        padding = kernel.geometry.padding
        chosen = SpectralConvolution.choose(values[:1].shape, weight.shape, padding, uses=_SAMPLES, gain=2.5)
        kernel.ready[key] = chosen, chosen and chosen.spectrum(weight)
    convolution, spectrum = kernel.ready[key]
    if convolution is None:
        return convolve(values, kernel)
    result = convolution.convolve(values, spectrum, len(kernel.weight))
    if kernel.bias is not None:
        result += kernel.bias[:, None, None]
    return result.relu_() if kernel.relu else result
