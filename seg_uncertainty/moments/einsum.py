"""The reductions in plain torch: they run anywhere, and are the oracle of the fused kernels."""

import itertools
import math
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor


def variance(samples: Tensor, result: Tensor, scratch_bytes: int) -> None:
    """Write the variance of `(T, B, K, *spatial)` samples, summed over K, into `(B, *spatial)`.

    Samples are centred before they are squared, first on sample 0 and then on their mean, so nothing
    cancels and identical samples give exactly 0.
    """
    count, classes = samples.shape[0], samples.shape[2]
    rows = max(2, scratch_bytes // (classes * result.element_size()))
    # Each pixel needs a row for each sample of a chunk, and three for its mean and the partial sums.
    chunk = max(1, min(count, rows // 64 - 3))
    pixels = max(1, min(result.numel(), rows // (chunk + 3)))
    buffer, means = result.new_empty(pixels * chunk * classes), result.new_empty(pixels * classes)

    by_pixel = samples.movedim((0, 2), (-2, -1))
    for box in _boxes(result.shape, pixels):
        block, total = by_pixel[box], result[box].zero_()
        first = block[..., :1, :]
        mean = means[: first.numel()].view(first.shape).zero_()
        for part in block.split(chunk, dim=-2):
            centred = buffer[: part.numel()].view(part.shape).copy_(part).sub_(first)
            mean += centred.sum(dim=-2, keepdim=True)
        mean /= count
        for part in block.split(chunk, dim=-2):
            if chunk < count:
                centred = buffer[: part.numel()].view(part.shape).copy_(part).sub_(first)
            flat = centred.sub_(mean).flatten(-2)
            total += torch.einsum("...n,...n->...", flat, flat)
    result /= count


def _boxes(shape: Sequence[int], limit: int) -> Iterator[tuple[slice, ...]]:
    """Cover an array with boxes of at most `limit` elements. Slicing, unlike reshaping, never copies."""
    steps = [max(1, min(size, limit // math.prod(shape[axis + 1 :]))) for axis, size in enumerate(shape)]
    cuts = [
        [slice(start, start + step) for start in range(0, size, step)]
        for size, step in zip(shape, steps, strict=True)
    ]
    return itertools.product(*cuts)


def accumulate(logits: Tensor, seen: int, mean: Tensor, squares: Tensor, entropy: Tensor) -> None:
    """Add `(t, K, P)` logits to the moments of `seen` samples: `(K, P)`, `(K, P)` and `(P,)`."""
    count, classes, pixels = logits.shape
    # Blocks keep the temporaries in a CPU's cache, and small beside the logits on a GPU.
    step = max(1, (2**24 if logits.is_cuda else 2**17) // (count * classes))
    share = count / (seen + count)
    for start in range(0, pixels, step):
        block = slice(start, start + step)
        log_probs = logits[..., block].log_softmax(dim=1, dtype=torch.float32)
        probs = logits[..., block].softmax(dim=1, dtype=torch.float32)
        entropy[block].lerp_(log_probs.mul_(probs).sum(dim=1).mean(dim=0).neg_(), share)
        first = probs[0].clone()
        offset = probs.sub_(first).mean(dim=0)
        _combine(mean[:, block], squares[:, block], first.add_(offset), seen, count)
        squares[:, block] += probs.sub_(offset).square_().sum(dim=0)


def _combine(mean: Tensor, squares: Tensor, other_mean: Tensor, seen: int, count: int) -> None:
    """Chan's update for `count` more samples, apart from their own sum of squared deviations."""
    delta = other_mean - mean
    mean.add_(delta, alpha=count / (seen + count))
    squares.addcmul_(delta, delta, value=seen * count / (seen + count))
