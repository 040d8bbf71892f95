"""Writing a `(K, H, W)` .npy file window by window."""

from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path

import numpy as np

from seg_uncertainty.core.atomic import atomic_path
from seg_uncertainty.core.windows import Window


def npy_writer(
    path: Path, shape: tuple[int, ...], dtype: np.dtype, stack: ExitStack
) -> Callable[[Window, np.ndarray], None]:
    """The file appears if `stack` closes with no error. Mapped, it would kill the process on a full disk."""
    file = stack.enter_context(stack.enter_context(atomic_path(path)).open("wb"))
    np.lib.format.write_array_header_1_0(file, {"descr": dtype.str, "fortran_order": False, "shape": shape})
    start, (_, height, width) = file.tell(), shape

    def write(window: Window, values: np.ndarray) -> None:
        rows, columns = window
        for band, plane in enumerate(values):
            for row, run in enumerate([plane] if plane.shape[1] == width else plane, rows.start):
                file.seek(start + ((band * height + row) * width + columns.start) * dtype.itemsize)
                file.write(np.ascontiguousarray(run, dtype).data)

    return write
