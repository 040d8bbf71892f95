"""Exact rewrites of the repeated part of a graph. Each does nothing where its conditions fail."""

import dataclasses
import itertools
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx import Graph, Node

from seg_uncertainty.models.spectral import SpectralConvolution, could_gain
from seg_uncertainty.sampling.plan.kernel import Geometry, Kernel, convolve
from seg_uncertainty.sampling.plan.nodes import (
    calls,
    facts,
    feeds_only,
    insert,
    isolate_writes,
    remove_unused,
    replace,
)
from seg_uncertainty.sampling.plan.winograd import WinogradConvolution, suits_winograd

_FORWARD = (torch.conv1d, torch.conv2d, torch.conv3d)
_TRANSPOSED = (torch.conv_transpose1d, torch.conv_transpose2d, torch.conv_transpose3d)
_CONVOLUTION_DEFAULTS = {
    "bias": None,
    "stride": 1,
    "padding": 0,
    "output_padding": 0,
    "dilation": 1,
    "groups": 1,
}
# What a kernel's spectrum is taken to serve. The true count would make results depend on the chunks.
_SPECTRUM_USES = 16
# Matrix products with fewer columns, or an odd count, are several times slower.
_LANES = 8


def unify_convolutions(graph: Graph) -> None:
    """Bring every repeated convolution with fixed weights to one form: `convolve(values, kernel)`."""
    for node in list(graph.nodes):
        if not (calls(node, *_FORWARD, *_TRANSPOSED) and facts(node).random):
            continue
        transposed = node.target in _TRANSPOSED
        last = ("output_padding", "groups", "dilation") if transposed else ("dilation", "groups")
        names = ("input", "weight", "bias", "stride", "padding", *last)
        given: dict[str, Any] = {
            **_CONVOLUTION_DEFAULTS,
            **dict(zip(names, node.args, strict=False)),
            **node.kwargs,
        }
        values, weight, bias = given["input"], given["weight"], given["bias"]
        if any(facts(source).of_image or facts(source).random for source in (weight, bias) if source):
            continue
        size = facts(weight).shape or ()
        rank = len(facts(values).shape or ())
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


def fold_batch_norm(graph: Graph) -> None:
    """Fold batch norm with running statistics into the convolution before it."""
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
    centred = -mean if kernel.bias is None else kernel.bias - mean
    bias = centred * scale + (0 if shift is None else shift)
    weight, groups = kernel.weight, kernel.geometry.groups
    ones = [1] * (weight.ndim - 2)
    if kernel.geometry.transposed:
        # These weights are (in, out / groups, ...), with each group's inputs together.
        scaled = (weight.unflatten(0, (groups, -1)) * scale.view(groups, 1, -1, *ones)).flatten(0, 1)
    else:
        scaled = weight * scale.view(-1, 1, *ones)
    return dataclasses.replace(kernel, weight=scaled.to(weight.dtype), bias=bias)


def fold_pointwise(graph: Graph) -> None:
    """A convolution that only a 1×1 convolution reads is, with it, one convolution to no more channels."""
    for node in list(graph.nodes):
        if not calls(node, convolve):
            continue
        first = node.args[0]
        if not (calls(first, convolve) and feeds_only(first, node)):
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


def _is_random(node: Node) -> bool:
    return facts(node).random


def _is_upsampled(node: Node) -> bool:
    return calls(node, F.interpolate) and node.kwargs["mode"] in ("nearest", "nearest-exact")


def split_concatenations(graph: Graph, is_first: Callable[[Node], bool] = _is_random) -> None:
    """A convolution of `cat(random, fixed)` is a sum of two, and the fixed one is computed once.

    `is_first` may divide the parts in another way.
    """
    for node in list(graph.nodes):
        if not calls(node, convolve) or node.meta["geometry"].groups != 1:
            continue
        joined, kernel = node.args
        parts = _channel_parts(joined)
        if not parts or not feeds_only(joined, node) or len(set(map(is_first, parts))) < 2:
            continue
        ends = list(itertools.accumulate((facts(part).shape or ())[1] for part in parts))
        halves = []
        for first in (True, False):
            own = [index for index, part in enumerate(parts) if is_first(part) == first]
            spans = [(ends[index - 1] if index else 0, ends[index]) for index in own]
            values = parts[own[0]] if len(own) == 1 else insert(node, torch.cat, [parts[i] for i in own], 1)
            half = insert(node, convolve, values, insert(node, _inputs, kernel, spans, not first), like=node)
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
    for part in parts:
        shape = facts(part).shape or ()
        if len(shape) != rank or not shape[1] or not facts(part).of_image:
            return ()
    return parts


def _inputs(kernel: Kernel, spans: Sequence[tuple[int, int]], with_bias: bool) -> Kernel:
    axis = 0 if kernel.geometry.transposed else 1
    weight = torch.cat([kernel.weight.narrow(axis, start, stop - start) for start, stop in spans], axis)
    return dataclasses.replace(kernel, weight=weight, bias=kernel.bias if with_bias else None)


def _add_into(own: Tensor, fixed: Tensor) -> Tensor:
    """Nothing else reads `own`."""
    return own.add_(fixed)


def fuse_upsampling(graph: Graph) -> None:
    """Nearest-neighbour 2× upsampling and a 3×3 convolution are one 4×4, stride-2 transposed convolution.

    Each output pixel then reads 4 input pixels where it read 9 copies of them.
    """
    for node in list(graph.nodes):
        if not calls(node, convolve) or not facts(node).random:
            continue
        enlarged, kernel = node.args
        axes = len(node.meta["kernel_size"])
        ones = (1,) * axes
        if (
            node.meta["kernel_size"] == (3,) * axes
            and node.meta["geometry"] == Geometry(ones, ones, ones, False, (0,) * axes, 1)
            and _is_upsampled(enlarged)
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
    return convolve(values, kernel.form("transposed", None, partial(_transposed, kernel)))


def _transposed(kernel: Kernel) -> Kernel:
    weight = kernel.weight
    for axis in range(2, weight.ndim):
        # An input pixel's two copies reach four outputs, through the taps c, b + c, a + b and a.
        a, b, c = weight.unbind(axis)
        weight = torch.stack([c, b + c, a + b, a], axis)
    geometry = dataclasses.replace(kernel.geometry, stride=(2,) * (weight.ndim - 2), transposed=True)
    return dataclasses.replace(kernel, weight=weight.transpose(0, 1), geometry=geometry)


def fuse_relu(graph: Graph) -> None:
    """Apply a ReLU inside the convolution before it, which saves a pass over memory."""
    for node in list(graph.nodes):
        if calls(node, F.relu, torch.relu, torch.relu_, "relu", "relu_") and node.args:
            source = node.args[0]
            if calls(source, convolve, convolve_upsampled) and len(source.users) == 1:
                source.update_arg(1, insert(source, _with_relu, source.args[1]))
                replace(node, source)


def _with_relu(kernel: Kernel) -> Kernel:
    return dataclasses.replace(kernel, relu=True)


def use_spectra(graph: Graph) -> None:
    """On a CPU, a convolution with a large kernel or many channels multiplies the spectra of tiles."""
    # Equal values come out of a spectrum unequal, and pooling would then pick other places among them.
    before_indices: set[Node] = set()
    for node in reversed(graph.nodes):
        if _may_give_indices(node) or not before_indices.isdisjoint(node.users):
            before_indices.add(node)
        elif calls(node, convolve) and facts(node).random and _is_plain(node.meta["geometry"]):
            after, before = (facts(maps).shape or (0, 0) for maps in (node, node.args[0]))
            weight = after[1], before[1], *node.meta["kernel_size"]
            if suits_winograd(weight):
                node.target = convolve_winograd
            elif could_gain(weight):
                node.target = convolve_spectra


def _may_give_indices(node: Node) -> bool:
    if node.op == "call_module":
        return facts(node).shape is None
    return "with_indices" in getattr(node.target, "__name__", "")


def _is_plain(geometry: Geometry) -> bool:
    return {*geometry.stride, *geometry.dilation, geometry.groups} == {1} and not geometry.transposed


def _takes_spectra(values: Tensor, kernel: Kernel) -> bool:
    exact = values.dtype == kernel.weight.dtype == torch.float32 and not torch.is_autocast_enabled("cpu")
    return values.is_cpu and exact and values.is_contiguous(memory_format=torch.channels_last)


def convolve_winograd(values: Tensor, kernel: Kernel) -> Tensor:
    """Whether it pays depends on the size of the maps and on the precision, so that is decided here."""
    if not _takes_spectra(values, kernel):
        return convolve(values, kernel)
    choose = partial(WinogradConvolution.choose, kernel, values.shape, uses=_SPECTRUM_USES)
    convolution = kernel.form("winograd", values.shape[2:], choose)
    return convolve(values, kernel) if convolution is None else convolution(values)


def convolve_spectra(values: Tensor, kernel: Kernel) -> Tensor:
    """The same for a large kernel, with Fourier's spectra."""
    if not _takes_spectra(values, kernel):
        return convolve(values, kernel)
    fourier = kernel.form("fourier", values.shape[2:], partial(_fourier, kernel, values[:1].shape))
    if fourier is None:
        return convolve(values, kernel)
    convolution, spectrum = fourier
    result = convolution.convolve(values, spectrum, len(kernel.weight))
    if kernel.bias is not None:
        result += kernel.bias[:, None, None]
    return result.relu_() if kernel.relu else result


def _fourier(kernel: Kernel, shape: torch.Size) -> tuple[SpectralConvolution, Tensor] | None:
    weight = F.pad(kernel.weight, [0] * 7 + [-len(kernel.weight) % _LANES])
    padding = kernel.geometry.padding
    chosen = SpectralConvolution.choose(shape, weight.shape, padding, uses=_SPECTRUM_USES, gain=2.5)
    return None if chosen is None else (chosen, chosen.spectrum(weight))


PASSES = (
    unify_convolutions,
    fold_batch_norm,
    fold_pointwise,
    split_concatenations,
    fuse_upsampling,
    fuse_relu,
    use_spectra,
)
# One pass has no fixed part, so there a concatenation is split to free its upsampled part.
PASSES_FOR_ONE_PASS = tuple(
    partial(split_concatenations, is_first=_is_upsampled) if each is split_concatenations else each
    for each in PASSES
)


def rewritten(graph: Graph, passes: Iterable[Callable[[Graph], None]]) -> Graph:
    """The same graph, made safe to split and then changed by each pass in turn."""
    isolate_writes(graph)
    remove_unused(graph)
    for rewrite in passes:
        rewrite(graph)
    return graph
