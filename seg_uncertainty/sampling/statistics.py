"""Moved to `sampling.provenance`."""

from seg_uncertainty.sampling.provenance import *  # noqa: F403
