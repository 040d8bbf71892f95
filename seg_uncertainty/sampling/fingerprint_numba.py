"""The checksum of `fingerprint` on a CPU, at the speed of memory."""

import numpy as np
from numba import njit

_ODD = np.uint64(0x9E3779B97F4A7C15)


@njit(cache=True, nogil=True)
def checksum(words: np.ndarray, keys: np.ndarray) -> np.uint64:
    """Both are uint32. Each row's dot product with the keys is mixed into the total, so order matters."""
    total = np.uint64(0)
    for start in range(0, len(words), len(keys)):
        row, product = words[start : start + len(keys)], np.uint64(0)
        for i in range(len(row)):
            product += np.uint64(row[i]) * np.uint64(keys[i])
        total = (total ^ (total >> np.uint64(32))) * _ODD + product
    return total
