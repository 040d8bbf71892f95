"""Moved to `models.inspection`."""

from seg_uncertainty.models.inspection import *  # noqa: F403
