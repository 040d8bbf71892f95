"""Moved to `sampling.plan.nodes`."""

from seg_uncertainty.sampling.plan.nodes import *  # noqa: F403
