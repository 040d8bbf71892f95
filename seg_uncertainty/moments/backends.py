"""Choosing between the einsum code, which always works, and the fused kernels."""

import importlib
import os
from functools import cache
from types import ModuleType

import torch

from seg_uncertainty.core.errors import InputError

BACKENDS = ("auto", "einsum", "numba", "triton")
# Below this many values, loading a kernel costs more than it saves.
SMALL = 2**16


def check_backend(backend: str) -> None:
    if backend not in BACKENDS:
        raise InputError(f"backend must be one of {', '.join(BACKENDS)}; got {backend!r}")


def fused_kernels(backend: str, device: torch.device, values: int) -> ModuleType | None:
    """The module whose `variance` and `accumulate` to use, or None for einsum.

    `auto` never takes Triton, whose kernels have been tested under its interpreter but not on a GPU.
    """
    check_backend(backend)
    if backend == "einsum" or (backend == "auto" and (device.type != "cpu" or values < SMALL)):
        return None
    if backend == "numba" and device.type != "cpu":
        raise InputError(f"the numba backend runs on the CPU, not on {device}; use auto or triton")
    if backend == "triton" and device.type != "cuda" and os.environ.get("TRITON_INTERPRET") != "1":
        raise InputError(f"the triton backend runs on CUDA, not on {device}; use auto or numba")
    kernels = load(f"seg_uncertainty.moments.{'numba' if backend == 'auto' else backend}_kernels")
    if isinstance(kernels, ModuleType):
        return kernels
    if backend == "auto":
        return None
    raise InputError(f"the {backend} backend cannot load ({kernels}); use einsum")


@cache
def load(module: str) -> ModuleType | str:
    """A module of kernels, or the reason why it cannot load."""
    try:
        return importlib.import_module(module)
    # Numba raises RuntimeError when it has nowhere to write its cache.
    except (ImportError, OSError, RuntimeError) as error:
        return str(error)
