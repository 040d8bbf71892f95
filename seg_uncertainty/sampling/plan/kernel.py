"""A convolution's weights and geometry as one value, which the passes rewrite and all samples share."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

import torch
from torch import Tensor

T = TypeVar("T")

CHANNELS_LAST = {4: torch.channels_last, 5: torch.channels_last_3d}


@dataclass(frozen=True)
class Geometry:
    stride: tuple[int, ...]
    padding: tuple[int, ...]
    dilation: tuple[int, ...]
    transposed: bool
    output_padding: tuple[int, ...]
    groups: int


@dataclass(frozen=True)
class Kernel:
    """A convolution's prepared weights. A plan's fixed part builds them, so they follow the model."""

    weight: Tensor
    bias: Tensor | None
    geometry: Geometry
    relu: bool = False
    _forms: dict[object, tuple[object, Any]] = field(default_factory=dict, init=False, compare=False)

    def form(self, kind: object, size: object, make: Callable[[], T]) -> T:
        """The weights in a form that is faster to use. Each `kind` is kept for the latest `size` of maps."""
        if kind not in self._forms or self._forms[kind][0] != size:
            self._forms[kind] = size, make()
        return self._forms[kind][1]


def convolve(values: Tensor, kernel: Kernel) -> Tensor:
    device = values.device.type
    dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else kernel.weight.dtype
    values, g = values.to(dtype), kernel.geometry
    layout = CHANNELS_LAST.get(values.ndim)
    channels_last = layout is not None and values.is_contiguous(memory_format=layout)
    fused = channels_last and _onednn_takes(values, g)

    def prepared() -> tuple[Tensor, Tensor | None]:
        weight = kernel.weight.to(dtype, memory_format=layout if channels_last else torch.contiguous_format)
        bias = None if kernel.bias is None else kernel.bias.to(dtype)
        return pack(weight, g, values.shape) if fused else weight, bias

    weight, bias = kernel.form((dtype, fused, channels_last), values.shape[2:], prepared)
    if not fused:
        geometry = g.stride, g.padding, g.dilation, g.transposed, g.output_padding, g.groups
        result = torch.convolution(values, weight, bias, *geometry)
        return result.relu_() if kernel.relu else result
    return convolve_packed(values, weight, bias, g, relu=kernel.relu)


def convolve_packed(
    values: Tensor, weight: Tensor, bias: Tensor | None, g: Geometry, *, relu: bool
) -> Tensor:
    rest: Any = g.stride, g.dilation, g.groups, "relu" if relu else "none", [], ""
    if g.transposed:
        return torch.ops.mkldnn._convolution_transpose_pointwise(
            values, weight, bias, g.padding, g.output_padding, *rest
        )
    return torch.ops.mkldnn._convolution_pointwise(values, weight, bias, g.padding, *rest)


def has_onednn() -> bool:
    return bool(torch.backends.mkldnn.is_available() and torch.backends.mkldnn.enabled)


def _onednn_takes(values: Tensor, geometry: Geometry) -> bool:
    """Called directly, oneDNN keeps the weights packed between samples and applies the ReLU as it writes."""
    if not (values.is_cpu and values.ndim == 4 and geometry.groups == 1 and not any(geometry.output_padding)):
        return False
    if not has_onednn():
        return False
    if values.dtype == torch.bfloat16:
        return torch.ops.mkldnn._is_mkldnn_bf16_supported()
    return values.dtype == torch.float32


def pack(weight: Tensor, g: Geometry, shape: Sequence[int]) -> Tensor:
    """For inputs of this `shape`. With another, oneDNN may reorder the weights at each call, and slowly."""
    rest = g.stride, g.dilation, g.groups, list(shape)
    if g.transposed:
        return torch.ops.mkldnn._reorder_convolution_transpose_weight(
            weight, g.padding, g.output_padding, *rest
        )
    return torch.ops.mkldnn._reorder_convolution_weight(weight, g.padding, *rest)
