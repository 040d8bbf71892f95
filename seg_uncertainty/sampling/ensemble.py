"""Moved to `sampling.sampler`."""

from seg_uncertainty.sampling.sampler import *  # noqa: F403
