"""The few lines that end `predict`, `evaluate` and `audit`."""

import heapq
from collections.abc import Mapping
from operator import itemgetter
from pathlib import Path
from typing import Any

from seg_uncertainty.core.console import counted, note, say
from seg_uncertainty.core.maps import BY_DICE
from seg_uncertainty.report.audit import audit_verdict, is_audit
from seg_uncertainty.report.estimate import estimate_sentence
from seg_uncertainty.report.verdict import better_ranking, ranked_scores, verdict
from seg_uncertainty.results.reader import Results

_NAMED = 3
_FIGURES = {
    "miou": "mIoU",
    "mean_dice": "Dice",
    "foreground_dice": "foreground Dice",
    "pixel_accuracy": "pixel accuracy",
    "nll": "NLL",
    "ece": "ECE",
}


def print_summary(results: Results, out: Path) -> None:
    metrics = results.metrics
    if is_audit(results.run):
        for line in (*audit_verdict(results), f"Review them in {out / 'report.html'}"):
            say(line)
        return
    say(f"{counted(results.run['images'], 'image')} mapped into {out}")
    if distilled := (results.run.get("sampling") or {}).get("distilled"):
        say(str(distilled))
    if sentence := estimate_sentence(results.estimate):
        say(sentence)
    if metrics is not None:
        say(
            ", ".join(f"{label} {_figure(metrics[key])}" for key, label in _FIGURES.items() if key in metrics)
        )
        if "suggestions" in metrics:
            say(f"The labels in suggestions/ have an mIoU of {_figure(metrics['suggestions']['miou'])}")
        if "single_pass" in metrics:
            say(f"One ordinary pass has an mIoU of {_figure(metrics['single_pass']['miou'])}")
        _print_detection(metrics)
        for sentence in verdict(metrics):
            say(sentence)
        if advice := better_ranking(metrics, results.run["ranked_by"]):
            note(advice)
    doubtful: list[str] = []
    unfamiliar = 0
    for entry in results._folder.read_index():
        doubtful += [entry["name"]][: _NAMED - len(doubtful)]
        unfamiliar += bool(entry["columns"].get("unfamiliar"))
    if len(doubtful) > 1:
        say(f"Most uncertain: {', '.join(doubtful)}")
    if results.run.get("best_order") == BY_DICE != results.run["ranked_by"] and len(doubtful) > 1:
        known = (row for row in results.images if row[BY_DICE] is not None)
        lowest = ", ".join(row["name"] for row in heapq.nsmallest(_NAMED, known, key=itemgetter(BY_DICE)))
        say(f"Lowest predicted Dice, which ordered the calibration's images better: {lowest}")
    if unfamiliar:
        say(f"Unlike the calibration's images: {counted(unfamiliar, 'image')}, flagged in images.csv")
    if doubtful:
        say(f"Review them in {out / 'report.html'}")


def _print_detection(metrics: Mapping[str, Any]) -> None:
    """The maps as finders of wrong pixels, best first."""
    if ranked := ranked_scores(metrics):
        say(f"  {'finding errors':<20}{'AP':>7}{'AUROC':>7}")
    for name in ranked:
        figures = metrics["error_detection"][name]
        say(f"  {name:<20}{_figure(figures['ap']):>7}{_figure(figures['auroc']):>7}")


def _figure(value: float | None) -> str:
    return "n/a" if value is None else f"{value:.3f}"
