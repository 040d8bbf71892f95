"""Moved to `metrics.counts`."""

from seg_uncertainty.metrics.counts import *  # noqa: F403
