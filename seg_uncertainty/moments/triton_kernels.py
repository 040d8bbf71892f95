"""The fused CUDA kernels. One program owns a block of pixels, so none needs an atomic."""

from contextlib import AbstractContextManager, nullcontext

import torch
import triton
import triton.language as tl
from torch import Tensor

_BLOCK = 256


def variance(samples: Tensor, result: Tensor) -> None:
    """Contiguous float32 `(T, B, K, P)` samples to their `(B, P)` variance, summed over K."""
    count, images, classes, pixels = samples.shape
    with _on_device_of(samples):
        grid = (triton.cdiv(images * pixels, _BLOCK),)
        _variance[grid](samples, result, images * pixels, pixels, samples.stride(0), count, classes, _BLOCK)


def accumulate(logits: Tensor, seen: int, mean: Tensor, squares: Tensor, entropy: Tensor) -> None:
    """Add `(t, K, P)` logits to the moments of `seen` samples: `(K, P)`, `(K, P)` and `(P,)`."""
    count, classes, pixels = logits.shape
    with _on_device_of(logits):
        _accumulate[(triton.cdiv(pixels, _BLOCK),)](
            logits, mean, squares, entropy, float(seen), pixels, *logits.stride(), count, classes, _BLOCK
        )


def _on_device_of(tensor: Tensor) -> AbstractContextManager[object]:
    """Triton launches on the current device, not on its arguments'."""
    return torch.cuda.device(tensor.device) if tensor.is_cuda else nullcontext()


# Pointers advance by addition, because a product of a loop index and a stride could overflow 32 bits.
@triton.jit
def _variance(
    samples: tl.tensor,
    result: tl.tensor,
    outputs: tl.tensor,
    pixels: tl.tensor,
    sample_stride: tl.tensor,
    COUNT: tl.constexpr,
    CLASSES: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    index = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    inside = index < outputs
    of_class = samples + index // pixels * pixels * CLASSES + index % pixels
    total = tl.full((BLOCK,), 0.0, tl.float32)
    for _ in range(CLASSES):
        first = tl.load(of_class, mask=inside, other=0.0)
        mean = tl.full((BLOCK,), 0.0, tl.float32)
        squares = tl.full((BLOCK,), 0.0, tl.float32)
        of_sample = of_class
        for t in range(COUNT):
            delta = tl.load(of_sample, mask=inside, other=0.0) - first - mean
            mean += delta / (t + 1.0)
            squares += delta * delta * (t / (t + 1.0))
            of_sample += sample_stride
        total += squares
        of_class += pixels
    tl.store(result + index, total / COUNT, mask=inside)


@triton.jit
def _accumulate(
    logits: tl.tensor,
    mean: tl.tensor,
    squares: tl.tensor,
    entropy: tl.tensor,
    seen: tl.tensor,
    pixels: tl.tensor,
    sample_stride: tl.tensor,
    class_stride: tl.tensor,
    pixel_stride: tl.tensor,
    COUNT: tl.constexpr,
    CLASSES: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    index = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    inside = index < pixels
    of_sample = logits + index * pixel_stride
    entropies = tl.load(entropy + index, mask=inside, other=0.0)
    for t in range(COUNT):
        share = 1.0 / (seen + t + 1.0)
        top = tl.full((BLOCK,), float("-inf"), tl.float32)
        of_class = of_sample
        for _ in range(CLASSES):
            top = tl.maximum(top, tl.load(of_class, mask=inside, other=0.0).to(tl.float32))
            of_class += class_stride

        total = tl.full((BLOCK,), 0.0, tl.float32)
        weighted = tl.full((BLOCK,), 0.0, tl.float32)
        of_class = of_sample
        for _ in range(CLASSES):
            shifted = tl.load(of_class, mask=inside, other=0.0).to(tl.float32) - top
            total += tl.exp(shifted)
            weighted += tl.exp(shifted) * shifted
            of_class += class_stride
        entropies += (tl.log(total) - weighted / total - entropies) * share

        of_class = of_sample
        cell = index
        for _ in range(CLASSES):
            prob = tl.exp(tl.load(of_class, mask=inside, other=0.0).to(tl.float32) - top) / total
            means = tl.load(mean + cell, mask=inside, other=0.0)
            sums = tl.load(squares + cell, mask=inside, other=0.0)
            delta = prob - means
            tl.store(mean + cell, means + delta * share, mask=inside)
            tl.store(squares + cell, sums + delta * delta * (1.0 - share), mask=inside)
            of_class += class_stride
            cell += pixels
        # The next sample reads what this one stored.
        tl.debug_barrier()
        of_sample += sample_stride
    tl.store(entropy + index, entropies, mask=inside)
