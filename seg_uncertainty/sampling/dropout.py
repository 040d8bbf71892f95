"""Moved to `sampling.draws`."""

from seg_uncertainty.sampling.draws import *  # noqa: F403
