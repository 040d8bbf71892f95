"""Choosing a device, and what it can do."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch

from seg_uncertainty.core.errors import InputError, warn

PRECISIONS = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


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
