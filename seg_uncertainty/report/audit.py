"""What an audit found, in plain words, for the terminal and the page."""

from collections.abc import Mapping
from typing import Any

from seg_uncertainty.core.console import counted
from seg_uncertainty.data.listing import some
from seg_uncertainty.results.reader import Results
from seg_uncertainty.results.suspicion import FEWEST_MASKS

STANDS_OUT = 5
_NAMED, _POOR_IOU = 3, 0.3
# A lesser gain often comes by chance, with an error of another kind.
_SHIFTED = 0.3


def is_audit(run: Mapping[str, Any]) -> bool:
    return "audit" in run["identity"]


def audit_verdict(results: Results) -> list[str]:
    """The first sentence is the headline."""
    if not ((metrics := results.metrics) and metrics["pixels"]):
        return ["No pixel is labelled, so there is nothing to audit.", "Check the masks and the void label."]
    first, high, shifted, count = list[str](), 0, 0, 0
    for entry in results._folder.read_index():
        if (suspicion := entry["columns"]["suspicion"]) is not None:
            first += [entry["name"]][: _NAMED - len(first)]
            count, high = count + 1, high + (suspicion >= STANDS_OUT)
            shifted += entry["columns"]["shift_gain"] >= _SHIFTED
    own = "probabilities" in results.run["identity"]
    sentences = [
        f"{high:,} of {counted(count, 'mask')} {'stands' if high == 1 else 'stand'} out from the others.",
        f"That is a suspicion of {STANDS_OUT} or more, where a typical mask has about 1. "
        f"Look first at {', '.join(first)}.",
        "The judge is the given probabilities, which must not have been fitted to these masks."
        if own
        else "The judge of each mask is a second opinion that learnt from other images of the set.",
        f"It agrees with {metrics['pixel_accuracy']:.1%} of the labelled pixels, at an mIoU of "
        f"{metrics['miou']:.3f}. Where it does not, either may be wrong.",
    ]
    if count < FEWEST_MASKS:
        sentences[:2] = (
            f"Masks are held against one another, and {counted(count, 'mask')} cannot show what is usual.",
            f"Give {FEWEST_MASKS} or more, and better dozens. The disputed places are in label_errors.csv.",
        )
    if shifted:
        sentences.insert(
            2, f"{counted(shifted, 'mask')} would fit far better if moved; images.csv says how far."
        )
    if poor := [row["name"] for row in metrics["classes"] if row["pixels"] and row["iou"] < _POOR_IOU]:
        sentences.append(
            f"It is a poor judge of {some(poor, 10)}, with an IoU under {_POOR_IOU}: there, right labels may "
            "stand out and wrong ones pass."
        )
    return sentences
