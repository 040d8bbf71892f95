"""Moved to `drawing.flat_view`."""

from seg_uncertainty.drawing.flat_view import *  # noqa: F403
