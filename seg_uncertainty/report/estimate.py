"""What the estimate says, in plain words."""

from collections.abc import Mapping
from typing import Any

from seg_uncertainty.report.figures import FIGURES

_SAID = ("foreground_dice", "miou", "mean_dice", "pixel_accuracy")


def estimate_sentence(estimate: Mapping[str, Any] | None) -> str | None:
    """From the contents of estimate.json."""
    if estimate is None:
        return None
    if not estimate["trusted"]:
        return (
            f"The quality of these labels cannot be estimated with any trust, because {estimate['reason']}."
        )
    known = [key for key in _SAID if estimate.get(key, {}).get("value") is not None]
    figures = ", ".join(f"{FIGURES[key].title} {spelt(estimate[key], key)}" for key in known)
    return (
        f"If these images are like the calibration's: {figures}, with {estimate['coverage']:.0%} intervals."
    )


def spelt(figure: Mapping[str, float | None], key: str) -> str:
    value, low, high = (FIGURES[key].written(figure[end]) for end in ("value", "low", "high"))
    return f"{value} ({low} to {high})"
