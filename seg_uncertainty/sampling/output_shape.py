"""Moved to `sampling.boundary`."""

from seg_uncertainty.sampling.boundary import *  # noqa: F403
