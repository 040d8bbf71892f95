"""Training a network's large kernels through their spectra, without changing the network."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable
from torch.overrides import TorchFunctionMode

from seg_uncertainty.models import methods
from seg_uncertainty.models.spectral.convolution import SpectralConvolution, could_gain


def spectral_convolutions(model: nn.Module) -> AbstractContextManager[Any]:
    """A context in which to call `model`. It does nothing to one without large kernels on the CPU."""
    return _Mode() if any(map(_is_large, methods.parameters(model))) else nullcontext()


def _is_large(weight: Tensor) -> bool:
    return weight.is_cpu and could_gain(weight.shape) and weight.shape[2] > 3


class _Mode(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        # With all seven arguments in order, as `nn.Conv2d` gives them.
        if func is torch.conv2d and len(args) == 7 and (convolution := _choose(*args)):
            images, weight, bias = args[:3]
            if torch.is_grad_enabled():
                out = _Convolve.apply(images, weight, convolution)
            else:
                out = convolution.convolve(images, convolution.spectrum(weight), len(weight))
            return out if bias is None else out.add_(bias[:, None, None])
        return func(*args, **(kwargs or {}))


def _choose(
    images: Tensor, weight: Tensor, _: Tensor | None, stride: Any, padding: Any, dilation: Any, groups: int
) -> SpectralConvolution | None:
    plain = (stride, dilation, groups) == ((1, 1), (1, 1), 1) and isinstance(padding, tuple)
    if not (plain and len(padding) == 2 and _is_large(weight) and images.ndim == 4):
        return None
    exact = images.dtype == weight.dtype == torch.float32 and not torch.is_autocast_enabled("cpu")
    # A checkpointed block runs again during the backward pass, outside this mode, and must save the same.
    checkpointed = torch._C._autograd._top_saved_tensors_default_hooks(False) is not None
    if not exact or checkpointed or images.shape[1] != weight.shape[1]:
        return None
    # A smaller gain serves here than in sampling, since the direct gradients are slow too.
    return SpectralConvolution.choose(images.shape, weight.shape, padding, uses=1, gain=1.5)


class _Convolve(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, images: Tensor, weight: Tensor, convolution: SpectralConvolution) -> Tensor:
        kept: list[Tensor] = []
        ctx.convolution, spectrum = convolution, convolution.spectrum(weight)
        out = convolution.convolve(images, spectrum, len(weight), kept)
        ctx.save_for_backward(spectrum, *kept)
        return out

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        spectrum, *kept = ctx.saved_tensors
        return *ctx.convolution.gradients(gradient, spectrum, kept), None
