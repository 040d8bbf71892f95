"""Moved to `core.atomic`."""

from seg_uncertainty.core.atomic import *  # noqa: F403
