"""What the estimate says, in plain words."""

from collections.abc import Mapping
from typing import Any


def estimate_sentence(estimate: Mapping[str, Any] | None) -> str | None:
    """From the contents of estimate.json."""
    if estimate is None:
        return None
    if not estimate["trusted"]:
        return (
            f"The quality of these labels cannot be estimated with any trust, because {estimate['reason']}."
        )
    right, miou, dice = (estimate[name] for name in ("pixel_accuracy", "miou", "mean_dice"))
    return (
        f"If these images are like the calibration's, about {spelt(right, '.1%')} of the pixels are "
        f"right, the mIoU is {spelt(miou, '.2f')} and the mean Dice {spelt(dice, '.2f')}, with "
        f"{estimate['coverage']:.0%} intervals."
    )


def spelt(figure: Mapping[str, float | None], spec: str) -> str:
    value, low, high = (
        "?" if figure[key] is None else format(figure[key], spec) for key in ("value", "low", "high")
    )
    return f"{value} ({low} to {high})"
