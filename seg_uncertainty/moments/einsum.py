"""The reductions in plain torch: they run anywhere, and are the oracle of the fused kernels."""

import math

import torch
from torch import Tensor

from seg_uncertainty.core.windows import grid


def variance(samples: Tensor, result: Tensor, scratch_bytes: int) -> None:
    """Write the variance of `(T, B, K, *spatial)` samples, summed over K, into `(B, *spatial)`.

    Samples are centred before they are squared, first on sample 0 and then on their mean, so nothing
    cancels and identical samples give exactly 0. Pixels stay on the last axis, where every step is vector
    code. A two-operand einsum would be a tiny matrix product for each pixel, which is ten times slower.
    """
    count, classes = samples.shape[0], samples.shape[2]
    rows = max(2, scratch_bytes // (classes * result.element_size()))
    # Each pixel needs a row for each sample of a chunk, and three for sample 0, the mean and a partial sum.
    chunk = max(1, min(count, rows // 256 - 3))
    pixels = max(1, min(result.numel(), rows // (chunk + 3)))
    scratch = result.new_empty((chunk + 2) * classes * pixels)

    # Boxes of at most that many pixels. Slicing, unlike reshaping, never copies.
    sides = [max(1, pixels // math.prod(result.shape[axis + 1 :])) for axis in range(result.ndim)]
    by_class = samples.movedim(2, 1)
    for box in grid(result.shape, sides):
        block, total = by_class[:, :, *box], result[box].zero_()
        buffer = scratch[: (chunk + 2) * classes * total.numel()].view(chunk + 2, *block.shape[1:])
        first, offset = buffer[-1].copy_(block[0]), buffer[-2].zero_()
        for part in block.split(chunk):
            shifted = _subtract(part, first, buffer)
            offset += shifted.sum(dim=0)
        offset /= count
        for part in block.split(chunk):
            if chunk < count:
                shifted = _subtract(part, first, buffer)
            total += torch.einsum("tk...->...", shifted.sub_(offset).square_())
    result /= count


def _subtract(part: Tensor, first: Tensor, buffer: Tensor) -> Tensor:
    out = buffer[: len(part)]
    # Given two dtypes, torch would allocate a converted copy.
    return torch.sub(part if part.dtype == out.dtype else out.copy_(part), first, out=out)


def accumulate(logits: Tensor, seen: int, mean: Tensor, squares: Tensor, entropy: Tensor) -> None:
    """Add `(t, K, P)` logits to the moments of `seen` samples: `(K, P)`, `(K, P)` and `(P,)`."""
    count, classes, pixels = logits.shape
    # Blocks keep the temporaries in a CPU's cache, and small beside the logits on a GPU.
    step = max(1, (2**24 if logits.is_cuda else 2**18) // (count * classes))
    share = count / (seen + count)
    for start in range(0, pixels, step):
        block = slice(start, start + step)
        shifted = logits[..., block].to(torch.float32, copy=True, memory_format=torch.contiguous_format)
        # The softmax is written out so that its sum also serves the entropy.
        probs = shifted.sub_(shifted.amax(dim=1, keepdim=True)).exp()
        total = probs.sum(dim=1, keepdim=True)
        weighted = shifted.mul_(probs.div_(total)).sum(dim=1, keepdim=True)
        entropy[block].lerp_(total.log_().sub_(weighted).mean(dim=(0, 1)), share)
        centre = probs[0]
        if count > 1:
            offsets = torch.sub(probs, centre, out=shifted)
            offset = offsets.mean(dim=0)
            squares[:, block].add_(offsets.sub_(offset).square_().sum(dim=0))
            centre += offset
        _combine(mean[:, block], squares[:, block], centre, seen, count)


def _combine(mean: Tensor, squares: Tensor, other_mean: Tensor, seen: int, count: int) -> None:
    """Chan's update for `count` more samples, apart from their own sum of squared deviations."""
    delta = other_mean - mean
    mean.add_(delta, alpha=count / (seen + count))
    squares.addcmul_(delta, delta, value=seen * count / (seen + count))
