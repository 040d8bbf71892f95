"""Moved to `metrics.overlap`."""

from seg_uncertainty.metrics.overlap import *  # noqa: F403
