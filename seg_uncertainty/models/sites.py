"""Moved to `models.dropout`."""

from seg_uncertainty.models.dropout import *  # noqa: F403
