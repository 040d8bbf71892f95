"""Interleaved timing, and peak memory. It loads torch only on use, so that a parent process stays small."""

import multiprocessing
import re
import statistics
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, TypeVar

Key = TypeVar("Key")


def seconds(job: Callable[[], object]) -> float:
    import torch

    start = time.perf_counter()
    job()
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return time.perf_counter() - start


def interleaved(jobs: Mapping[Key, Callable[[], object]], rounds: int) -> dict[Key, float]:
    """The median seconds of each job. They take turns, so that a slow spell falls on all of them."""
    times = [{name: seconds(job) for name, job in jobs.items()} for _ in range(rounds)]
    return {name: statistics.median(turn[name] for turn in times) for name in jobs}


def added_mib(job: Callable[[], object], device: str) -> float:
    """How far `job` lifts the peak above the present use: of CUDA's allocator, or of a Linux process."""
    if device != "cpu":
        import torch

        torch.cuda.reset_peak_memory_stats(device)
        before = torch.cuda.memory_allocated(device)
        job()
        return (torch.cuda.max_memory_allocated(device) - before) / 2**20
    Path("/proc/self/clear_refs").write_text("5")
    before = _resident_peak()
    job()
    return (_resident_peak() - before) / 2**20


def _resident_peak() -> int:
    return 1024 * int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0])


def in_new_process(function: Callable[..., Any], *arguments: Any) -> Any:
    """Memory that one measurement freed would otherwise serve the next."""
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        return pool.apply(function, arguments)
