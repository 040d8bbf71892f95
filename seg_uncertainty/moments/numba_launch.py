"""Running a Numba kernel on as many threads as torch uses."""

import threading
from collections.abc import Callable
from typing import Any

import numba
import torch

# Numba's fallback thread pool aborts the process if two threads enter it at once.
_LOCK = threading.Lock()


def launch(kernel: Callable[..., None], *arguments: Any) -> None:
    """Call `kernel(*arguments, workers)`, and leave both libraries' thread counts as they were."""
    with _LOCK:
        threads = torch.get_num_threads()
        # The first call starts Numba's pool, which resets the OpenMP thread count that torch reads.
        before = numba.get_num_threads()
        if torch.get_num_threads() != threads:
            torch.set_num_threads(threads)
        workers = min(threads, before)
        numba.set_num_threads(workers)
        try:
            kernel(*arguments, workers)
        finally:
            numba.set_num_threads(before)
