"""The fused CPU kernels. Each reads its input from memory once, in blocks that stay in the cache.

Inner loops run over neighbouring pixels and call no library function, so that they compile to vector code.
"""

import os
import threading
from collections.abc import Callable
from typing import Any

import numba
import numpy as np
import torch
from numba import njit, prange
from torch import Tensor

f32 = np.float32
_Pair = tuple[np.float32, np.float32]
# Fused multiply-adds only: the other fast-math licences would let NaN and infinity vanish.
_OPTIONS: dict[str, Any] = {"cache": True, "nogil": True, "fastmath": {"contract"}, "error_model": "numpy"}
# Numba's fallback thread pool aborts the process if two threads enter it at once.
_LOCK = threading.Lock()
_PROCESS = os.getpid()


def variance(samples: Tensor, result: Tensor) -> None:
    """Contiguous float32 `(T, B, K, P)` samples to their `(B, P)` variance, summed over K."""
    launch(_variance_share, _variance, samples.numpy(), result.numpy())


def accumulate(logits: Tensor, seen: int, mean: Tensor, squares: Tensor, entropy: Tensor) -> None:
    """Add `(t, K, P)` logits to the moments of `seen` samples: `(K, P)`, `(K, P)` and `(P,)`."""
    channels_last = logits.stride(1) == 1
    dense = (logits.transpose(1, 2) if channels_last else logits).float().contiguous()
    state = mean.numpy(), squares.numpy(), entropy.numpy()
    launch(_accumulate_share, _accumulate, dense.flatten(1).numpy(), channels_last, seen, *state)


@njit(parallel=True, **_OPTIONS)
def _variance(samples: np.ndarray, result: np.ndarray, workers: int) -> None:
    for worker in prange(workers):
        _variance_share(samples, result, np.int64(worker), workers)


@njit(**_OPTIONS)
def _variance_share(samples: np.ndarray, result: np.ndarray, worker: np.int64, workers: int) -> None:
    count, images, _, pixels = samples.shape
    width = min(max(2**17 // count, 64), 4096)
    blocks = (pixels + width - 1) // width
    scratch = np.empty((3, width), f32)
    for task in range(images * blocks * worker // workers, images * blocks * (worker + 1) // workers):
        image, start = task // blocks, task % blocks * width
        _variance_block(samples, image, start, result[image, start : start + width], scratch)


@njit(**_OPTIONS)
def _variance_block(
    samples: np.ndarray, image: int, start: int, out: np.ndarray, scratch: np.ndarray
) -> None:
    """Welford's update on the samples' differences from the first, which are exact when they are small.

    Four samples go through at once: their reads overlap, and the sums stay in registers between them.
    """
    count, width = len(samples), len(out)
    mean, squares, total = scratch[0], scratch[1], scratch[2]
    for i in range(width):
        total[i] = 0
    for k in range(samples.shape[2]):
        first = samples[0, image, k, start : start + width]
        for i in range(width):
            mean[i] = squares[i] = first[i] - first[i]
        for t in range(1, count, 4):
            a, weights_a = _row(samples, t, image, k, start, width)
            b, weights_b = _row(samples, t + 1, image, k, start, width)
            c, weights_c = _row(samples, t + 2, image, k, start, width)
            d, weights_d = _row(samples, t + 3, image, k, start, width)
            for i in range(width):
                state = _welford((mean[i], squares[i]), a[i] - first[i], weights_a)
                state = _welford(state, b[i] - first[i], weights_b)
                state = _welford(state, c[i] - first[i], weights_c)
                mean[i], squares[i] = _welford(state, d[i] - first[i], weights_d)
        for i in range(width):
            total[i] += squares[i]
    for i in range(width):
        out[i] = total[i] / f32(count)


@njit(inline="always", **_OPTIONS)
def _row(samples: np.ndarray, t: int, image: int, k: int, start: int, width: int) -> tuple[np.ndarray, _Pair]:
    """Sample t's values and Welford's two weights for it. Past the last sample, the weights are 0."""
    row = samples[min(t, len(samples) - 1), image, k, start : start + width]
    share = (t < len(samples)) / (t + 1)
    return row, (f32(share), f32(t * share))


@njit(inline="always", **_OPTIONS)
def _welford(state: _Pair, value: np.float32, weights: _Pair) -> _Pair:
    """The mean and the sum of squared deviations after one more value."""
    delta = value - state[0]
    return state[0] + delta * weights[0], state[1] + delta * delta * weights[1]


@njit(parallel=True, **_OPTIONS)
def _accumulate(
    logits: np.ndarray,
    channels_last: bool,
    seen: int,
    mean: np.ndarray,
    squares: np.ndarray,
    entropy: np.ndarray,
    workers: int,
) -> None:
    for worker in prange(workers):
        _accumulate_share(logits, channels_last, seen, mean, squares, entropy, np.int64(worker), workers)


@njit(**_OPTIONS)
def _accumulate_share(
    logits: np.ndarray,
    channels_last: bool,
    seen: int,
    mean: np.ndarray,
    squares: np.ndarray,
    entropy: np.ndarray,
    worker: np.int64,
    workers: int,
) -> None:
    classes, pixels = mean.shape
    width = min(max(2**13 // classes // 16 * 16, 64), 1024)
    blocks = (pixels + width - 1) // width
    # The padding keeps the rows from falling into the same cache sets.
    block, scratch = np.empty((classes, width + 16), f32), np.empty((3, width), f32)
    for index in range(blocks * worker // workers, blocks * (worker + 1) // workers):
        start, stop = index * width, min(pixels, (index + 1) * width)
        for t in range(len(logits)):
            _load(logits[t], channels_last, start, stop, block)
            _add_sample(block, start, stop, seen + t, mean, squares, entropy, scratch)


@njit(**_OPTIONS)
def _load(logits: np.ndarray, channels_last: bool, start: int, stop: int, block: np.ndarray) -> None:
    """Copy some pixels of one flattened sample into `(K, pixels)`."""
    classes = len(block)
    for k in range(classes):
        row = block[k]
        if channels_last:
            source = logits[start * classes + k :]
            for i in range(stop - start):
                row[i] = source[np.uint64(i * classes)]
        else:
            source = logits[k * (len(logits) // classes) + start :]
            for i in range(stop - start):
                row[i] = source[i]


@njit(**_OPTIONS)
def _add_sample(
    block: np.ndarray,
    start: int,
    stop: int,
    seen: int,
    mean: np.ndarray,
    squares: np.ndarray,
    entropy: np.ndarray,
    scratch: np.ndarray,
) -> None:
    """Softmax, entropy and Welford's update. A logit that is not finite makes the entropy not finite."""
    width, share, rest = stop - start, f32(1 / (seen + 1)), f32(seen / (seen + 1))
    top, total, weighted = scratch[0], scratch[1], scratch[2]
    for i in range(width):
        top[i], total[i], weighted[i] = -np.inf, 0, 0
    for k in range(len(block)):
        row = block[k]
        for i in range(width):
            top[i] = max(top[i], row[i])
    for k in range(len(block)):
        row = block[k]
        for i in range(width):
            shifted = row[i] - top[i]
            row[i] = value = _exp(shifted)
            total[i] += value
            weighted[i] += value * shifted
    entropies = entropy[start:stop]
    for i in range(width):
        entropies[i] += (_log(total[i]) - weighted[i] / total[i] - entropies[i]) * share
        total[i] = f32(1) / total[i]
    for k in range(len(block)):
        row, means, sums = block[k], mean[k, start:stop], squares[k, start:stop]
        # Rounded in a loop of their own, equal samples give a difference of exactly 0 below.
        for i in range(width):
            row[i] *= total[i]
        for i in range(width):
            delta = row[i] - means[i]
            means[i] += delta * share
            sums[i] += delta * delta * rest


@njit(inline="always", **_OPTIONS)
def _exp(x: np.float32) -> np.float32:
    """eˣ for x ≤ 0, as 2ⁿ·eʳ with |r| ≤ ln(2)/2 and a Taylor series for eʳ."""
    x = max(x, f32(-87))
    n = np.floor(x * f32(1.4426950408889634) + f32(0.5))
    # ln 2 in two parts, the first short enough that its product with n is exact.
    r = x - n * f32(0.693359375) + n * f32(0.693359375 - 0.6931471805599453)
    tail = f32(1 / 24) + r * (f32(1 / 120) + r * (f32(1 / 720) + r * f32(1 / 5040)))
    series = f32(1) + r * (f32(1) + r * (f32(1 / 2) + r * (f32(1 / 6) + r * tail)))
    return series * np.int32((np.int32(n) + 127) << 23).view(f32)


@njit(inline="always", **_OPTIONS)
def _log(x: np.float32) -> np.float32:
    """ln x for x ≥ 1, as n·ln 2 + 2·atanh((m − 1)/(m + 1)) with m = x/2ⁿ within a factor √2 of 1."""
    n = np.int32((f32(x * f32(2**0.5)).view(np.int32) >> 23) - 127)
    m = x * np.int32((127 - n) << 23).view(f32)
    s = (m - f32(1)) / (m + f32(1))
    q = s * s
    series = f32(2) + q * (f32(2 / 3) + q * (f32(2 / 5) + q * (f32(2 / 7) + q * f32(2 / 9))))
    return f32(n) * f32(0.6931471805599453) + s * series


def launch(share: Callable[..., None], parallel: Callable[..., None], *arguments: Any) -> None:
    """Call `share(*arguments, worker, workers)` for each worker, as `parallel(*arguments, workers)` does.

    Both libraries' thread counts are left as they were.
    """
    threads = torch.get_num_threads()
    # GNU OpenMP ends a forked process, such as a DataLoader's worker, that enters its parent's pool.
    if threads == 1 or os.getpid() != _PROCESS:
        share(*arguments, 0, 1)
        return
    with _LOCK:
        # The first call starts Numba's pool, which resets the OpenMP thread count that torch reads.
        before = numba.get_num_threads()
        if torch.get_num_threads() != threads:
            torch.set_num_threads(threads)
        workers = min(threads, before)
        numba.set_num_threads(workers)
        try:
            parallel(*arguments, workers)
        finally:
            numba.set_num_threads(before)
