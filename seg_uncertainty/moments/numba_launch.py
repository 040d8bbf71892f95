"""Running a Numba kernel on as many threads as torch uses."""

import os
import threading
from collections.abc import Callable
from typing import Any

import numba
import torch

# Numba's fallback thread pool aborts the process if two threads enter it at once.
_LOCK = threading.Lock()
_PROCESS = os.getpid()


def launch(share: Callable[..., None], parallel: Callable[..., None], *arguments: Any) -> None:
    """Call `share(*arguments, worker, workers)` for each worker, as `parallel(*arguments, workers)` does.

    Both libraries' thread counts are left as they were.
    """
    threads = torch.get_num_threads()
    # GNU OpenMP ends a forked process, such as a DataLoader's worker, that enters its parent's pool.
    if threads == 1 or os.getpid() != _PROCESS:
        share(*arguments, 0, 1)
        return
    with _LOCK:
        # The first call starts Numba's pool, which resets the OpenMP thread count that torch reads.
        before = numba.get_num_threads()
        if torch.get_num_threads() != threads:
            torch.set_num_threads(threads)
        workers = min(threads, before)
        numba.set_num_threads(workers)
        try:
            parallel(*arguments, workers)
        finally:
            numba.set_num_threads(before)
