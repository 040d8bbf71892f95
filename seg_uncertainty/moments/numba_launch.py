"""Moved to `moments.numba_kernels`."""

from seg_uncertainty.moments.numba_kernels import *  # noqa: F403
