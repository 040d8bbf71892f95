"""Dropout masks as a hash of a unit's position, so that any sample can be drawn alone, on any device."""

import hashlib
import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from types import ModuleType

import numpy as np
import torch
from torch import Tensor

from seg_uncertainty.moments.backends import SMALL, auto_triton, load

# Odd and below 2³¹, so that a product with a 32-bit value fits an int64.
MULTIPLIERS = (0x21F0AAAD, 0x735A2D97, 0x7FEB352D)
ORDERS = 64
_LOW = 2**32 - 1
_TRITON_DTYPES = (torch.float32, torch.bfloat16, torch.float16)


def key_of(*parts: object) -> int:
    """64 bits that depend on the parts alone, in every process."""
    return int.from_bytes(hashlib.blake2b(repr(parts).encode(), digest_size=8).digest(), "little")


@dataclass(frozen=True)
class DropoutMasks:
    """The masks of one dropout call for t samples.

    Unit i has a 32-bit hash h, and is kept if (h + turn) mod 2³² reaches `threshold`. Independent samples
    have their own hashes and no turn. Stratified samples share their hashes and turn them by the T
    multiples of 2³²/T, in an order that h picks, so each unit is dropped ⌊pT⌋ or ⌈pT⌉ times.
    """

    keys: np.ndarray  # (t, 2) uint32
    turns: np.ndarray  # (t, ORDERS) uint32, or (t, 0)
    threshold: int

    @classmethod
    def draw(cls, call: tuple[object, ...], p: float, samples: range, strata: int | None) -> "DropoutMasks":
        """`call` identifies the dropout call; `strata` is T for stratified draws."""
        wide = [key_of(*call, None if strata else t) for t in samples]
        keys = np.array([(key & _LOW, key >> 32) for key in wide], np.uint32)
        turns = _turns(wide[0], strata)[samples] if strata else np.zeros((len(samples), 0), np.uint32)
        return cls(keys, turns, min(round(p * 2**32), _LOW))

    def kept(self, shape: Sequence[int], device: torch.device) -> Tensor:
        """Bool `(t, *shape)`, with the units numbered in row-major order."""
        keys, turns = (
            torch.from_numpy(a.astype(np.int64)).to(device, non_blocking=True)
            for a in (self.keys, self.turns)
        )
        units = math.prod(shape)
        result = torch.empty((len(keys), units), dtype=torch.bool, device=device)
        step = max(1, (2**23 if device.type == "cuda" else 2**15) // len(keys))
        for start in range(0, units, step):
            h = torch.arange(start, min(units, start + step), device=device) + keys[:, :1]
            for stage, multiplier in enumerate(MULTIPLIERS):
                h &= _LOW
                h ^= h >> 16
                h *= multiplier
                if stage == 0:
                    h += keys[:, 1:]
            h &= _LOW
            h ^= h >> 16
            if turns.numel():
                h = (h + turns.gather(1, h & (ORDERS - 1))) & _LOW
            result[:, start : start + step] = h >= self.threshold
        return result.view(len(keys), *shape)

    def scale_kept(self, values: Tensor, scale: float) -> Tensor:
        """`(t, *shape)` values times `scale` where they are kept, and times 0 elsewhere."""
        kernels: ModuleType | str | None = None
        if values.is_cpu and values.dtype in (torch.float32, torch.bfloat16) and values.numel() >= SMALL:
            kernels = load("seg_uncertainty.sampling.masks_numba")
        elif values.is_cuda and values.dtype in _TRITON_DTYPES and values.numel():
            kernels = auto_triton("seg_uncertainty.sampling.masks_triton", values.device, values.dtype)
        if isinstance(kernels, ModuleType):
            return kernels.scale_kept(self, values, scale)
        return (values * self.kept(values.shape[1:], values.device)).mul_(scale)


@lru_cache(maxsize=256)
def _turns(key: int, strata: int) -> np.ndarray:
    """`(T, ORDERS)`: each column holds the T turns in a random order."""
    turns = (np.arange(strata, dtype=np.int64) * 2**32 // strata).astype(np.uint32)
    return np.random.default_rng(key).permuted(np.tile(turns[:, None], ORDERS), axis=0)
