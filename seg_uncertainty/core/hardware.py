"""Choosing a device, what it can do, and how much of its memory to take."""

import math
import numbers
import re
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch

from seg_uncertainty.core.errors import InputError, warn

PRECISIONS = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
# Many CUDA kernels index with 32 bits, and fail or fall back to slow code on a larger tensor.
MAX_ELEMENTS = 2**31 - 1
_SIZE = re.compile(r"\s*(\d+\.?\d*(?:e\d{1,2})?|\.\d+)\s*(?:([kmgt])(i?))?b?\s*", re.IGNORECASE)


def resolve_device(device: str | torch.device) -> torch.device:
    """`"auto"` is CUDA where present. A CUDA device comes back with its index."""
    if device == "auto":
        device = "cuda" if torch.cuda.is_available() else "cpu"
    try:
        chosen = torch.device(device)
    except (RuntimeError, TypeError) as error:
        raise InputError(f"{device!r} is not a device; use auto, cpu, cuda or cuda:N") from error
    if chosen.type == "cpu":
        return torch.device("cpu")
    if chosen.type != "cuda":
        raise InputError(f"the device {device} is not supported; use auto, cpu, cuda or cuda:N")
    if (chosen.index or 0) >= torch.cuda.device_count():
        raise InputError(f"there is no device {device}: torch sees {torch.cuda.device_count()} GPUs; use cpu")
    return torch.device("cuda", torch.cuda.current_device() if chosen.index is None else chosen.index)


def device_name(device: torch.device) -> str:
    """For the user. Another runtime may have a GPU that torch cannot see."""
    if device.type != "cuda":
        return "the CPU"
    return torch.cuda.get_device_name(device) if torch.cuda.is_available() else str(device)


def warn_of_other_device(folder: object, before: object, now: object) -> None:
    """For a resumed run. `before` is None where the folder does not say."""
    if before and (kind := str(before).partition(":")[0]) != now:
        warn(
            f"{folder} was begun on {kind} and resumes on {now}, which rounds differently and draws other "
            "Bayesian weights; add --overwrite to do all of it on one device"
        )


def computes_natively(device: torch.device, dtype: torch.dtype) -> bool:
    """Whether the hardware has bf16 or fp16 arithmetic. Emulating either is slower than float32."""
    if device.type == "cuda":
        return dtype != torch.bfloat16 or torch.cuda.get_device_capability(device) >= (8, 0)
    if dtype == torch.bfloat16:
        return _cpu_has("avx512_bf16") or _cpu_has("amx_tile")
    return dtype != torch.float16 or _cpu_has("amx_fp16")


@contextmanager
def without_tf32(device: torch.device) -> Iterator[None]:
    """For a CUDA device, compute in full float32. That holds for the whole process, until the block ends.

    torch's older `allow_tf32` switches write through to these settings, and cannot be read once a program
    has used both kinds, so they are left alone.
    """
    every: Any = torch.backends
    # A setting that was never given reads as its parent's. Parents go first, so that it stays that way.
    settings = every, every.cudnn, every.cudnn.conv, every.cudnn.rnn, every.cuda.matmul
    with ExitStack() as undo:
        for setting in settings if device.type == "cuda" else ():
            if (before := setting.fp32_precision) != "ieee":
                setting.fp32_precision = "ieee"
                undo.callback(setattr, setting, "fp32_precision", before)
        yield


def training_dtype(precision: str, device: torch.device) -> torch.dtype:
    native = computes_natively(device, torch.bfloat16)
    if precision == "bf16" and not native:
        warn(f"{device} has no bf16 arithmetic, so --precision fp32 would be faster")
    return torch.bfloat16 if precision == "bf16" or (precision == "auto" and native) else torch.float32


def _cpu_has(feature: str) -> bool:
    """torch 2.9 answers only through private functions, which later releases are free to drop."""
    if capabilities := getattr(torch.cpu, "get_capabilities", None):
        return bool(capabilities().get(feature))
    return getattr(torch.cpu, f"_is_{feature}_supported")()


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
