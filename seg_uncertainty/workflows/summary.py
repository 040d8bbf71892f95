"""The few lines that end `predict` and `evaluate`."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from seg_uncertainty.report.verdict import verdict
from seg_uncertainty.workflows.console import counted, note, say

_FIGURES = {"miou": "mIoU", "mean_dice": "Dice", "pixel_accuracy": "pixel accuracy", "nll": "NLL", "ece": "ECE"}


def print_summary(out: Path, done: int, failed: int, metrics: dict[str, Any] | None) -> None:
    say(f"{counted(done, 'image')} mapped into {out}")
    if metrics is not None:
        say(", ".join(f"{label} {_figure(metrics[key])}" for key, label in _FIGURES.items()))
        _print_detection(metrics["error_detection"])
        for sentence in verdict(metrics):
            say(sentence)
    if done:
        say(f"Review them in {out / 'report.html'}")
    if failed:
        note(f"error: {failed:,} of {counted(done + failed, 'image')} failed; {out / 'run.json'} lists them")


def _print_detection(scores: Mapping[str, Mapping[str, Any]]) -> None:
    """The maps as finders of wrong pixels, best first."""
    judged = {name: figures for name, figures in scores.items() if figures["ap"] is not None}
    if judged:
        say(f"  {'finding errors':<20}{'AP':>7}{'AUROC':>7}")
    for name, figures in sorted(judged.items(), key=lambda entry: -entry[1]["ap"]):
        say(f"  {name:<20}{_figure(figures['ap']):>7}{_figure(figures['auroc']):>7}")


def _figure(value: float | None) -> str:
    return "n/a" if value is None else f"{value:.3f}"
