"""Moved to `drawing.overlay`."""

from seg_uncertainty.drawing.overlay import *  # noqa: F403
