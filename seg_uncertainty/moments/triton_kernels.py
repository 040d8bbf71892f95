"""The fused CUDA kernels. One program owns a block of pixels, so none needs an atomic."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from seg_uncertainty.moments import einsum

# The samples and the pixels that one program reads at once, which keeps enough reads in flight.
_SAMPLES, _BLOCK = 8, 512
# The classes times the pixels whose moments one program keeps in its registers.
_CELLS = 2048


def variance(samples: Tensor, result: Tensor) -> None:
    """Contiguous float32 `(T, B, K, P)` samples to their `(B, P)` variance, summed over K."""
    count, images, classes, pixels = samples.shape
    sizes = count, classes, pixels, samples.stride(0), _SAMPLES, _BLOCK
    launch(_variance, images * triton.cdiv(pixels, _BLOCK), samples.device, samples, result, *sizes)


def accumulate(logits: Tensor, seen: int, mean: Tensor, squares: Tensor, entropy: Tensor) -> None:
    """Add `(t, K, P)` logits to the moments of `seen` samples: `(K, P)`, `(K, P)` and `(P,)`."""
    count, classes, pixels = logits.shape
    rows = triton.next_power_of_2(classes)
    block = max(1, _CELLS // rows)
    sizes = seen, count, classes, pixels, *logits.stride(), rows, block
    launch(_accumulate, triton.cdiv(pixels, block), logits.device, logits, mean, squares, entropy, *sizes)


def trial(device: torch.device) -> None:
    """Raise unless both kernels agree with einsum on `device`, over several blocks and a part of one."""
    generator = torch.Generator().manual_seed(0)
    logits = torch.randn(20, 3, 1200, generator=generator, dtype=torch.float32, device="cpu").to(device)
    samples = logits.softmax(dim=1).unflatten(0, (10, 2))
    # Rows: the variance of two images, and then the mean, the squares and the entropy.
    found, expected = logits.new_zeros(2, 9, 1200)
    variance(samples, found[:2])
    einsum.variance(samples, expected[:2], 2**20)
    for seen in (0, 3):
        accumulate(logits[seen : seen + 3], seen, found[2:5], found[5:8], found[8])
        einsum.accumulate(logits[seen : seen + 3], seen, expected[2:5], expected[5:8], expected[8])
    if not torch.allclose(found, expected, rtol=1e-4, atol=1e-6):
        raise ArithmeticError("the kernels differ from einsum")


def launch(kernel: Any, programs: int, device: torch.device, *arguments: Any) -> None:
    # Triton launches on the current device, not on its arguments'. A negative index changes nothing.
    with torch.cuda.device(device if device.type == "cuda" else -1):
        # A fused multiply-add rounds once where the stored mean rounded twice, so equal samples would differ.
        kernel[(programs,)](*arguments, enable_fp_fusion=False)


# A size arrives as an int32 if it fits one, so every product that makes an offset starts from an int64.
@triton.jit(do_not_specialize=["count", "classes"])
def _variance(
    samples: tl.tensor,
    result: tl.tensor,
    count: tl.tensor,
    classes: tl.tensor,
    pixels: tl.tensor,
    sample_stride: tl.tensor,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Chan's update, ROWS samples at a time, on their differences from the first."""
    blocks = (pixels - 1) // BLOCK + 1
    image = (tl.program_id(0) // blocks).to(tl.int64)
    pixel = (tl.program_id(0) % blocks).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    inside = pixel < pixels
    samples += image * classes * pixels
    total = tl.full((BLOCK,), 0.0, tl.float32)
    k = 0
    while k < classes:
        first = tl.load(samples + pixel, mask=inside, other=0.0)
        mean = first - first
        seen = 1
        while seen < count:
            t = (seen + tl.arange(0, ROWS)).to(tl.int64)[:, None]
            real = (t < count) & inside[None, :]
            values = tl.load(samples + t * sample_stride + pixel[None, :], mask=real, other=0.0)
            shifted = tl.where(real, values - first[None, :], 0.0)
            added = tl.minimum(count - seen, ROWS).to(tl.float32)
            centre = tl.sum(shifted, axis=0) / added
            centred = tl.where(real, shifted - centre[None, :], 0.0)
            delta, share = centre - mean, added / (seen + added)
            total += tl.sum(centred * centred, axis=0) + delta * delta * (seen * share)
            mean += delta * share
            seen += ROWS
        samples += pixels
        k += 1
    tl.store(result + image * pixels + pixel, total / count, mask=inside)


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
    # Triton 3.5 cannot compile this as a `while` loop.
    for _ in range(count):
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
