"""The memory budget: what it is, and what running out looks like."""

import math
import numbers
import re

import torch

from seg_uncertainty.core.errors import InputError

# Many CUDA kernels index with 32 bits, and fail or fall back to slow code on a larger tensor.
MAX_ELEMENTS = 2**31 - 1
_SIZE = re.compile(r"\s*(\d+\.?\d*(?:e\d{1,2})?|\.\d+)\s*(?:([kmgt])(i?))?b?\s*", re.IGNORECASE)


def parse_bytes(size: int | float | str) -> int:
    """A number of bytes, or text such as "512MiB" (powers of 1024) or "2 GB" (powers of 1000)."""
    count = math.nan
    if isinstance(size, str) and (match := _SIZE.fullmatch(size)):
        number, prefix, binary = match.groups()
        count = float(number) * (1024 if binary else 1000) ** " kmgt".index((prefix or " ").lower())
    elif isinstance(size, numbers.Real) and not isinstance(size, bool):
        count = float(size)
    if not 1 <= count < math.inf:
        raise InputError(f"memory_budget must be a positive number of bytes or text like '512MiB': {size!r}")
    return int(count)


def usable_bytes(budget: int | None, device: torch.device, cpu_limit: int) -> int:
    """How much scratch to take. A CPU gains nothing from more than `cpu_limit`, which fits its caches."""
    if device.type != "cuda":
        return min(budget or cpu_limit, cpu_limit)
    if budget is not None:
        return budget
    cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return (torch.cuda.mem_get_info(device)[0] + cached) // 2


def is_out_of_memory(error: BaseException) -> bool:
    """The CPU's allocator and some CUDA libraries raise a plain RuntimeError."""
    if isinstance(error, torch.OutOfMemoryError | MemoryError):
        return True
    signs = ("out of memory", "can't allocate memory", "not enough memory", "ALLOC_FAILED")
    return isinstance(error, RuntimeError) and any(sign in str(error) for sign in signs)


def may_be_out_of_memory(error: BaseException) -> bool:
    """Whether a smaller batch might work. cuDNN has the same words for no workspace and for no kernel."""
    signs = ("unable to find an engine", "unable to find a valid cudnn algorithm")
    unsure = isinstance(error, RuntimeError) and any(sign in str(error).lower() for sign in signs)
    return unsure or is_out_of_memory(error)
