"""Moved to `sampling.switch`."""

from seg_uncertainty.sampling.switch import *  # noqa: F403
