"""`DropoutMasks.scale_kept` as one pass over memory on the CPU: the mask is never stored."""

import numpy as np
import torch
from numba import njit, prange
from torch import Tensor

from seg_uncertainty.moments.numba_kernels import launch
from seg_uncertainty.sampling.masks import MULTIPLIERS, ORDERS, DropoutMasks

u32 = np.uint32


def scale_kept(masks: DropoutMasks, values: Tensor, scale: float) -> Tensor:
    # A value that all samples share arrives expanded along the first axis, and is read from one copy.
    distinct = values[:1] if values.stride(0) == 0 else values
    source = distinct.detach().float().contiguous().view(len(distinct), -1)
    result = source.new_empty(values.shape)
    flat = result.view(len(values), -1).numpy()
    launch(
        _scale_kept_share, _scale_kept, source.numpy(), flat, masks.keys, masks.turns, masks.threshold, scale
    )
    return result if values.dtype == torch.float32 else result.to(values.dtype)


@njit(parallel=True, cache=True, nogil=True)
def _scale_kept(
    source: np.ndarray,
    result: np.ndarray,
    keys: np.ndarray,
    turns: np.ndarray,
    threshold: int,
    scale: float,
    workers: int,
) -> None:
    for worker in prange(workers):
        _scale_kept_share(source, result, keys, turns, threshold, scale, np.int64(worker), workers)


@njit(cache=True, nogil=True)
def _scale_kept_share(
    source: np.ndarray,
    result: np.ndarray,
    keys: np.ndarray,
    turns: np.ndarray,
    threshold: int,
    scale: float,
    worker: np.int64,
    workers: int,
) -> None:
    count, units = result.shape
    start, stop = units * worker // workers, units * (worker + 1) // workers
    for t in range(count):
        row, out = source[t % len(source), start:stop], result[t, start:stop]
        _span(row, out, u32(start + keys[t, 0]), keys[t, 1], turns[t], u32(threshold), np.float32(scale))


@njit(cache=True, nogil=True)
def _span(
    row: np.ndarray,
    out: np.ndarray,
    first: u32,
    key: u32,
    turns: np.ndarray,
    threshold: u32,
    scale: np.float32,
) -> None:
    if len(turns):
        for i in range(len(row)):
            h = _hash(u32(first + u32(i)), key)
            out[i] = row[i] * (scale if u32(h + turns[h & u32(ORDERS - 1)]) >= threshold else np.float32(0))
    else:
        for i in range(len(row)):
            out[i] = row[i] * (scale if _hash(u32(first + u32(i)), key) >= threshold else np.float32(0))


@njit(inline="always")
def _hash(h: u32, key: u32) -> u32:
    h = u32(u32(h ^ (h >> u32(16))) * u32(MULTIPLIERS[0]) + key)
    h = u32(u32(h ^ (h >> u32(16))) * u32(MULTIPLIERS[1]))
    h = u32(u32(h ^ (h >> u32(16))) * u32(MULTIPLIERS[2]))
    return u32(h ^ (h >> u32(16)))
