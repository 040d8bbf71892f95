"""Upgrading the metadata of older checkpoints and exported models, in memory, as they are opened."""

from typing import Any


def upgraded(stored: dict[str, Any]) -> dict[str, Any]:
    """The JSON object of any version, as the newest would have it."""
    if stored["format_version"] < 3:
        # These were left out where they were off, or did not exist yet. Without `spacing` nothing is
        # resampled, and scans stay as stored in each `orientation` that training saw, or if it names none.
        absent = ("resize", "mpp", "output", "output_key", "peak", "orientation", "spacing", "distilled")
        stored = dict.fromkeys(absent) | stored
        stored["trained_on"] = []
        stored["stored_values"] = True  # no scale or offset of a GeoTIFF was applied
    return stored
