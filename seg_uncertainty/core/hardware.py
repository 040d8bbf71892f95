"""Choosing a device, and what it can do."""

import torch

from seg_uncertainty.core.errors import InputError


def resolve_device(device: str | torch.device) -> torch.device:
    """`"auto"` is CUDA where present. A CUDA device comes back with its index."""
    if device == "auto":
        device = "cuda" if torch.cuda.is_available() else "cpu"
    try:
        chosen = torch.device(device)
    except RuntimeError as error:
        raise InputError(f"{device!r} is not a device; use auto, cpu, cuda or cuda:N") from error
    if chosen.type == "cpu":
        return torch.device("cpu")
    if chosen.type != "cuda":
        raise InputError(f"the device {device} is not supported; use auto, cpu, cuda or cuda:N")
    if (chosen.index or 0) >= torch.cuda.device_count():
        raise InputError(f"there is no device {device}: torch sees {torch.cuda.device_count()} GPUs; use cpu")
    return torch.device("cuda", torch.cuda.current_device() if chosen.index is None else chosen.index)


def computes_natively(device: torch.device, dtype: torch.dtype) -> bool:
    """Whether the hardware has bf16 or fp16 arithmetic. Emulating either is slower than float32."""
    if device.type == "cuda":
        return dtype != torch.bfloat16 or torch.cuda.get_device_capability(device) >= (8, 0)
    if dtype == torch.bfloat16:
        return torch.cpu._is_avx512_bf16_supported() or torch.cpu._is_amx_tile_supported()
    return dtype != torch.float16 or torch.cpu._is_amx_fp16_supported()
