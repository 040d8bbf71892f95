"""The per-pixel variance of stored samples."""

import torch
from torch import Tensor

from seg_uncertainty.core.errors import InputError
from seg_uncertainty.core.hardware import parse_bytes, usable_bytes
from seg_uncertainty.moments import einsum
from seg_uncertainty.moments.backends import fused_kernels

_CPU_SCRATCH = 2**23


def predictive_variance(
    samples: Tensor, *, memory_budget: int | str | None = None, backend: str = "auto"
) -> Tensor:
    """The variance of sampled probabilities, summed over the classes and divided by T. Never negative.

    Args:
        samples: `(T, B, K, *spatial)`, with T at least 2.
        memory_budget: A bound on the scratch memory: bytes, or text such as "16MiB".
        backend: "einsum", "numba" (CPU), "triton" (CUDA) or "auto". The fused kernels take contiguous
            float32 samples; all others go through einsum.

    Returns:
        `(B, *spatial)` on the samples' device: float32, or float64 for float64 samples.

    >>> su.predictive_variance(torch.tensor([[1.0, 0.0], [0.0, 1.0]]).view(2, 1, 2, 1, 1)).item()
    0.5
    """
    if not isinstance(samples, Tensor) or not samples.is_floating_point() or samples.ndim < 3:
        found = f"{samples.dtype} {tuple(samples.shape)}" if isinstance(samples, Tensor) else type(samples)
        raise InputError(f"samples must be one float tensor of shape (T, B, K, *spatial); got {found}")
    if len(samples) < 2:
        raise InputError(f"a variance needs at least two samples; got {len(samples)}")
    budget = None if memory_budget is None else parse_bytes(memory_budget)
    kernels = fused_kernels(backend, samples.device, samples.numel())

    samples = samples.detach().as_subclass(Tensor)
    dtype = torch.promote_types(samples.dtype, torch.float32)
    result = samples.new_empty(samples.shape[1:2] + samples.shape[3:], dtype=dtype)
    if samples.numel() == 0:
        return result.zero_()
    if kernels and samples.dtype == torch.float32 and samples.is_contiguous():
        kernels.variance(samples.view(*samples.shape[:3], -1), result.view(len(result), -1))
    else:
        with torch.autocast(samples.device.type, enabled=False):
            # The other half is for the allocator's slack and the matrix library's own buffers.
            einsum.variance(samples, result, usable_bytes(budget, samples.device, _CPU_SCRATCH) // 2)
    return result
