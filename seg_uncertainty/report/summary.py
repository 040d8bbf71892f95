"""The few lines that end `predict` and `evaluate`."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from seg_uncertainty.core.console import counted, note, say
from seg_uncertainty.report.verdict import ranked_scores, verdict
from seg_uncertainty.results.folder import ResultFolder

_NAMED = 3
_FIGURES = {
    "miou": "mIoU",
    "mean_dice": "Dice",
    "pixel_accuracy": "pixel accuracy",
    "nll": "NLL",
    "ece": "ECE",
}


def print_summary(out: Path, done: int, failed: int, metrics: dict[str, Any] | None) -> None:
    say(f"{counted(done, 'image')} mapped into {out}")
    if metrics is not None:
        say(", ".join(f"{label} {_figure(metrics[key])}" for key, label in _FIGURES.items()))
        _print_detection(metrics)
        for sentence in verdict(metrics):
            say(sentence)
    if done:
        _print_first(ResultFolder(out))
        say(f"Review them in {out / 'report.html'}")
    if failed:
        note(f"error: {failed:,} of {counted(done + failed, 'image')} failed; {out / 'run.json'} lists them")


def _print_detection(metrics: Mapping[str, Any]) -> None:
    """The maps as finders of wrong pixels, best first."""
    if ranked := ranked_scores(metrics):
        say(f"  {'finding errors':<20}{'AP':>7}{'AUROC':>7}")
    for name in ranked:
        figures = metrics["error_detection"][name]
        say(f"  {name:<20}{_figure(figures['ap']):>7}{_figure(figures['auroc']):>7}")


def _print_first(folder: ResultFolder) -> None:
    doubtful: list[str] = []
    unfamiliar = 0
    for entry in folder.read_index():
        doubtful += [entry["name"]][: _NAMED - len(doubtful)]
        unfamiliar += bool(entry["columns"].get("unfamiliar"))
    if len(doubtful) > 1:
        say(f"Most uncertain: {', '.join(doubtful)}")
    if unfamiliar:
        say(f"Unlike the calibration's images: {counted(unfamiliar, 'image')}, flagged in images.csv")


def _figure(value: float | None) -> str:
    return "n/a" if value is None else f"{value:.3f}"
