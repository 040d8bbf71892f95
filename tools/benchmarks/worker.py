"""Measurements in another process, so that one that fails, hangs or crashes loses no other."""

import gc
import math
import multiprocessing
import time
import traceback
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from multiprocessing.connection import Connection
from typing import Any

import torch

from seg_uncertainty.core.errors import SegUncertaintyWarning
from seg_uncertainty.core.hardware import is_out_of_memory


@dataclass(frozen=True)
class Outcome:
    value: Any = None  # None if it failed
    note: str = ""  # why it failed, or its first warning


class Worker:
    """Runs jobs until `deadline`, a `time.monotonic()`. Its process is replaced only when it must be."""

    def __init__(self, seconds_each: float) -> None:
        self.deadline, self._seconds_each = math.inf, seconds_each
        self._process: Any = None

    def __enter__(self) -> "Worker":
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def run(self, job: Callable[..., Any], *arguments: Any) -> Outcome:
        seconds = min(self._seconds_each, self.deadline - time.monotonic())
        if seconds <= 0:
            return Outcome(note="no time was left")
        if self._process is None:
            context = multiprocessing.get_context("spawn")
            self._pipe, other_end = context.Pipe()
            self._process = context.Process(target=_serve, args=(other_end,), daemon=True)
            self._process.start()
            other_end.close()
        outcome, healthy = Outcome(note=f"stopped after {seconds:.0f} s"), False
        try:
            self._pipe.send((job, arguments))
            if self._pipe.poll(seconds):
                outcome, healthy = self._pipe.recv()
        except (EOFError, OSError):
            outcome = Outcome(note="its process died")
        if not healthy:
            self.close()
        return outcome

    def close(self) -> None:
        if self._process is not None:
            self._process.kill()
            self._process.join(10)
            self._process = None


def attempt(job: Callable[..., Any], *arguments: Any) -> Outcome:
    try:
        with warnings.catch_warnings(record=True) as caught:
            value = job(*arguments)
        ours = (str(warning.message) for warning in caught if warning.category is SegUncertaintyWarning)
        return Outcome(value, next(ours, ""))
    except Exception as error:
        if is_out_of_memory(error):
            return Outcome(note="out of memory")
        traceback.print_exc()
        return Outcome(note=f"{type(error).__name__}: {error}")


def _serve(pipe: Connection) -> None:
    while True:
        job, arguments = pipe.recv()
        outcome = attempt(job, *arguments)
        pipe.send((outcome, attempt(_clean_up).value))


def _clean_up() -> bool:
    """After an illegal access, every later call into CUDA raises, and so does this."""
    gc.collect()
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
        torch.cuda.empty_cache()
    return True
