"""The fused CUDA kernels. One program owns a block of pixels, so none needs an atomic."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

_BLOCK = 256
# The classes times the pixels whose moments one program keeps in its registers.
_CELLS = 2048


def variance(samples: Tensor, result: Tensor) -> None:
    """Contiguous float32 `(T, B, K, P)` samples to their `(B, P)` variance, summed over K."""
    count, images, classes, pixels = samples.shape
    sizes = images * pixels, pixels, samples.stride(0), count, classes, _BLOCK
    _launch(_variance, triton.cdiv(images * pixels, _BLOCK), samples.device, samples, result, *sizes)


def accumulate(logits: Tensor, seen: int, mean: Tensor, squares: Tensor, entropy: Tensor) -> None:
    """Add `(t, K, P)` logits to the moments of `seen` samples: `(K, P)`, `(K, P)` and `(P,)`."""
    count, classes, pixels = logits.shape
    rows = triton.next_power_of_2(classes)
    block = max(1, _CELLS // rows)
    sizes = seen, count, classes, pixels, *logits.stride(), rows, block
    _launch(_accumulate, triton.cdiv(pixels, block), logits.device, logits, mean, squares, entropy, *sizes)


def _launch(kernel: Any, programs: int, device: torch.device, *arguments: Any) -> None:
    # Triton launches on the current device, not on its arguments'. A negative index changes nothing.
    with torch.cuda.device(device if device.type == "cuda" else -1):
        # A fused multiply-add rounds once where the stored mean rounded twice, so equal samples would differ.
        kernel[(programs,)](*arguments, enable_fp_fusion=False)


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


@triton.jit(do_not_specialize=["seen", "count"])
def _accumulate(
    logits: tl.tensor,
    mean: tl.tensor,
    squares: tl.tensor,
    entropy: tl.tensor,
    seen: tl.tensor,
    count: tl.tensor,
    classes: tl.tensor,
    pixels: tl.tensor,
    sample_stride: tl.tensor,
    class_stride: tl.tensor,
    pixel_stride: tl.tensor,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    pixel = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    row = tl.arange(0, ROWS).to(tl.int64)[:, None]
    is_class = row < classes
    inside = is_class & (pixel < pixels)[None, :]
    cell = row * pixels + pixel[None, :]
    means = tl.load(mean + cell, mask=inside, other=0.0)
    sums = tl.load(squares + cell, mask=inside, other=0.0)
    entropies = tl.load(entropy + pixel, mask=pixel < pixels, other=0.0)

    offset = row * class_stride + pixel[None, :] * pixel_stride
    end = seen + count
    while seen < end:
        seen += 1
        share = 1.0 / seen.to(tl.float32)
        values = tl.load(logits + offset, mask=inside, other=0.0).to(tl.float32)
        shifted = values - tl.max(tl.where(is_class, values, float("-inf")), axis=0)[None, :]
        powers = tl.exp(tl.where(is_class, shifted, float("-inf")))
        total = tl.sum(powers, axis=0)
        entropies += (tl.log(total) - tl.sum(powers * shifted, axis=0) / total - entropies) * share
        delta = powers / total[None, :] - means
        means += delta * share
        sums += delta * delta * (1.0 - share)
        logits += sample_stride

    tl.store(mean + cell, means, mask=inside)
    tl.store(squares + cell, sums, mask=inside)
    tl.store(entropy + pixel, entropies, mask=pixel < pixels)
