"""The few lines that end `predict` and `evaluate`."""

import heapq
from collections.abc import Mapping
from operator import itemgetter
from pathlib import Path
from typing import Any

from seg_uncertainty.core.console import counted, note, say
from seg_uncertainty.core.maps import BY_DICE, BY_ERRORS
from seg_uncertainty.report.estimate import estimate_sentence
from seg_uncertainty.report.figures import FIGURES
from seg_uncertainty.report.verdict import better_ranking, labels_verdict, ranked_scores, verdict
from seg_uncertainty.results.folder import ResultFolder
from seg_uncertainty.results.reader import Results

_NAMED = 3
_ORDERS = {BY_DICE: "Lowest predicted Dice", BY_ERRORS: "Most errors"}
_FIGURES = ("miou", "mean_dice", "foreground_dice", "pixel_accuracy", "nll", "ece")


def print_summary(results: Results, out: Path) -> None:
    run, metrics = results.run_record, results.metrics
    say(f"Results for {counted(run.images, 'image')} are in {out}")
    if distilled := (run.sampling or {}).get("distilled"):
        say(str(distilled))
    if metrics is not None:
        _print_figures(metrics)
    if sentence := estimate_sentence(results.estimate):
        say(
            sentence
            if metrics is None
            else f"For comparison, here is the estimate that uses no masks. {sentence}"
        )
    if metrics is not None:
        _print_detection(metrics)
        for sentence in verdict(metrics) if run.maps else labels_verdict(metrics):
            say(sentence)
        if advice := better_ranking(metrics, run.ranked_by):
            note(advice)
    if run.counts_objects:
        _print_objects(results)
    first, unfamiliar = list[str](), 0
    for record in results.records():
        if len(first) < _NAMED:
            first.append(record.name)
        unfamiliar += record.columns.unfamiliar
    if len(first) > 1 and (run.maps or metrics):
        say(f"{_ORDERS.get(run.ranked_by, 'Most uncertain')}: {', '.join(first)}")
    if unfamiliar:
        say(f"Unlike the calibration's images: {counted(unfamiliar, 'image')}, flagged in images.csv")
    for video in list(run.videos)[:_NAMED]:
        say(f"Watch the overlays in {ResultFolder(out).overlay_video(video)}")
    if first:
        say(f"Review them in {out / 'report.html'}")


def _print_figures(metrics: Mapping[str, Any]) -> None:
    shown = [key for key in _FIGURES if key in metrics]
    if metrics["reliability"] is None:
        shown = [key for key in shown if key not in ("nll", "ece")]
    say(", ".join(f"{FIGURES[key].title} {FIGURES[key].written(metrics[key])}" for key in shown))
    if confusions := _largest_confusions(metrics):
        say(f"Largest confusions, as shares of all scored pixels: {'; '.join(confusions)}")
    if "suggestions" in metrics:
        say(f"The labels in suggestions/ have an mIoU of {_figure(metrics['suggestions']['miou'])}")
    if "single_pass" in metrics:
        say(f"One ordinary pass has an mIoU of {_figure(metrics['single_pass']['miou'])}")


def _print_objects(results: Results) -> None:
    predicted, estimated, with_intervals = 0, 0, False
    for count in (count for record in results.records() for count in record.counts or ()):
        predicted += count.count
        estimated += count.estimate
        with_intervals |= count.low is not None
    say(
        f"The labels hold {counted(predicted, 'object')}, and the corrected count is {estimated:,}; see "
        "counts.csv and objects.csv. Objects that touch count as one"
    )
    if figures := (results.metrics or {}).get("objects"):
        shares = ", ".join(
            f"{name} {_figure(figures[name.lower()])}" for name in ("precision", "recall", "F1")
        )
        say(f"The masks hold {counted(figures['true'], 'object')}: {shares}")
    if results.run_record.identity.get("calibration") and not with_intervals:
        note("the counts have no intervals; calibrate again, on 20 or more images that are like these")


def _largest_confusions(metrics: Mapping[str, Any]) -> list[str]:
    names = [row["name"] for row in metrics["classes"]]
    errors = [
        (pixels, f"{names[true]} taken for {names[predicted]}")
        for true, row in enumerate(metrics.get("confusion", ()))
        for predicted, pixels in enumerate(row)
        if pixels and predicted != true
    ]
    largest = heapq.nlargest(_NAMED, errors, key=itemgetter(0))
    return [f"{pair}, {100 * pixels / metrics['pixels']:.3g}%" for pixels, pair in largest]


def _print_detection(metrics: Mapping[str, Any]) -> None:
    """The maps as finders of wrong pixels, best first."""
    if ranked := ranked_scores(metrics):
        say(f"  {'finding errors':<20}{'AP':>7}{'AUROC':>7}")
    for name in ranked:
        figures = metrics["error_detection"][name]
        say(f"  {name:<20}{_figure(figures['ap']):>7}{_figure(figures['auroc']):>7}")


def _figure(value: float | None) -> str:
    return "n/a" if value is None else f"{value:.3f}"
