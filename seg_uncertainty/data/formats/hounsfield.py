"""Knowing a CT by its values, and its window: the Hounsfield units that are shown from black to white."""

import math
from typing import NamedTuple

import numpy as np

# Nothing in a patient is thinner than air, and scanners pad their round field with values far lower.
_BELOW_AIR, _AIR, _TISSUE = (-1500, -1100), (-1100, -700), (-200, 3100)
_LEAST_SHARE, _SAMPLE = 0.01, 2**16


class CtWindow(NamedTuple):
    level: float
    width: float


SOFT_TISSUE = CtWindow(40, 400)


def declared_window(level: float, width: float) -> CtWindow | None:
    """None for the zeros, or the nonsense, of a file that has none."""
    return CtWindow(round(level), round(width)) if math.isfinite(level + width) and width >= 1 else None


def is_hounsfield(voxels: np.ndarray) -> bool:
    """Whether `(x, y, z, C)` values are those of a CT. NIfTI and NRRD do not say what made them."""
    if voxels.shape[-1] != 1:
        return False
    step = math.ceil((voxels.size / _SAMPLE) ** 0.5)
    sample = voxels[::step, ::step]
    below, air, tissue = (
        np.mean((low <= sample) & (sample < high)) for low, high in (_BELOW_AIR, _AIR, _TISSUE)
    )
    return bool(min(air, tissue) > _LEAST_SHARE and below < air / 10)
