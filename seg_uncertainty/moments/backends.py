"""Choosing between the einsum code, which always works, and the fused kernels."""

import importlib
import os
import warnings
from functools import cache
from types import ModuleType

import torch

from seg_uncertainty.core.errors import InputError

BACKENDS = ("auto", "einsum", "numba", "triton")
# Below this many values, loading a kernel costs more than it saves.
SMALL = 2**16


def fused_kernels(backend: str, device: torch.device, values: int) -> ModuleType | None:
    """The module whose `variance` and `accumulate` to use, or None for einsum."""
    if backend not in BACKENDS:
        raise InputError(f"backend must be one of {', '.join(BACKENDS)}; got {backend!r}")
    if backend == "einsum" or (backend == "auto" and values < SMALL):
        return None
    if backend == "auto" and device.type != "cpu":
        return auto_triton("seg_uncertainty.moments.triton_kernels", device)
    if backend == "numba" and device.type != "cpu":
        raise InputError(f"the numba backend runs on the CPU, not on {device}; use auto or triton")
    if backend == "triton" and device.type != "cuda" and not _interpreted():
        raise InputError(f"the triton backend runs on CUDA, not on {device}; use auto or numba")
    library = "numba" if backend == "auto" else backend
    kernels = load(f"seg_uncertainty.moments.{library}_kernels")
    if isinstance(kernels, ModuleType):
        return kernels
    if backend == "auto":
        return None
    raise InputError(f"the {backend} backend cannot load ({kernels}); use einsum")


def auto_triton(module: str, device: torch.device, *arguments: object) -> ModuleType | None:
    """A module of Triton kernels if it is safe and fast on `device`, or else None."""
    if device.type != "cuda" or _interpreted() or trial_failure(module, device, *arguments):
        return None
    return importlib.import_module(module)


@cache
def trial_failure(module: str, device: torch.device, *arguments: object) -> str | None:
    """Run the module's `trial`, which compares its kernels with plain torch. Gives the reason if it fails."""
    try:
        with warnings.catch_warnings(action="ignore"), torch.autocast(device.type, enabled=False):
            importlib.import_module(module).trial(device, *arguments)
    # Triton needs a C compiler, a cache folder and a GPU that it knows, and each lack has its own exception.
    except Exception as error:
        return f"{type(error).__name__}: {error}"
    return None


def _interpreted() -> bool:
    return os.environ.get("TRITON_INTERPRET") == "1"


@cache
def load(module: str) -> ModuleType | str:
    """A module of kernels, or the reason why it cannot load."""
    try:
        return importlib.import_module(module)
    # Numba raises RuntimeError when it has nowhere to write its cache.
    except (ImportError, OSError, RuntimeError) as error:
        return str(error)
