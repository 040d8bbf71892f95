"""Moved to `metrics.probability`."""

from seg_uncertainty.metrics.probability import *  # noqa: F403
