"""Moved to `drawing.scales`."""

from seg_uncertainty.drawing.scales import *  # noqa: F403
