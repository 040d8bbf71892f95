"""Moved to `metrics.detection`."""

from seg_uncertainty.metrics.detection import *  # noqa: F403
