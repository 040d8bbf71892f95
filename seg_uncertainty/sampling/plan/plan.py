"""Moved to `sampling.plan.planner`."""

from seg_uncertainty.sampling.plan.planner import *  # noqa: F403
