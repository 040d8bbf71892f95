"""Moved to `moments.streaming`."""

from seg_uncertainty.moments.streaming import *  # noqa: F403
