"""Moved to `core.classes`."""

from seg_uncertainty.core.classes import *  # noqa: F403
