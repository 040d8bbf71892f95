"""Moved to `models.architectures`."""

from seg_uncertainty.models.architectures import *  # noqa: F403
