"""Moved to `sampling.network`."""

from seg_uncertainty.sampling.network import *  # noqa: F403
