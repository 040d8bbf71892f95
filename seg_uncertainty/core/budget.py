"""Moved to `core.hardware`."""

from seg_uncertainty.core.hardware import *  # noqa: F403
