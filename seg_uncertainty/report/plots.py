"""The review page's two plots, as SVG. Loading Matplotlib for them would take longer than a small run."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from seg_uncertainty.report.templating import template
from seg_uncertainty.report.verdict import BASELINE, best_map, ranked_scores, score_title

# Okabe and Ito's colours, which colour-blind readers can tell apart.
_COLORS = ("#0072b2", "#e69f00", "#009e73", "#cc79a7", "#56b4e9", "#d55e00", "#f0e442")
_GREY, _INK = "#8b93a1", "#1c2330"
_DASHED, _DOTTED = "7 4", "2 3"


@dataclass(frozen=True)
class Curve:
    """A line through points, whose coordinates are shares. The legend lists those with a `label`."""

    x: Sequence[float]
    y: Sequence[float]
    color: str
    label: str = ""
    width: float = 1.8
    dashes: str = "none"
    dots: bool = False
    filled: bool = False


@dataclass(frozen=True)
class Panel:
    """Curves on one vertical axis, which is `height` pixels long. The first is drawn on top."""

    title: str
    height: int
    curves: Sequence[Curve]
    most_ticks: int = 6

    @property
    def ticks(self) -> list[float]:
        """Round values, from 0 to the first that no curve exceeds."""
        highest = max(max(curve.y) for curve in self.curves) or 1
        unit = 10.0 ** math.floor(math.log10(highest / self.most_ticks))
        step = next(unit * factor for factor in (1, 2, 5, 10) if highest / (unit * factor) <= self.most_ticks)
        return [step * index for index in range(math.ceil(highest / step - 1e-9) + 1)]


def risk_coverage_plot(metrics: Mapping[str, Any]) -> bytes:
    """The error rate among the pixels that each map doubts least."""
    figures, best = metrics["error_detection"], best_map(metrics)
    curves = []
    for score in ranked_scores(metrics):
        points = figures[score]["risk_coverage"]
        color = _INK if score == BASELINE else _COLORS[list(figures).index(score) % len(_COLORS)]
        dashes = _DASHED if score == BASELINE else "none"
        width = 3.2 if score == best else 1.8
        curves.append(Curve(points["coverage"], points["risk"], color, score_title(score), width, dashes))
    accuracy = metrics["pixel_accuracy"]
    kept = np.linspace(accuracy, 1, 30)
    curves.append(Curve([0, *kept], [0, *(1 - accuracy / kept)], _GREY, "a perfect map", dashes=_DOTTED))
    return _svg("Share of pixels kept, least doubtful first", [Panel("Error rate among them", 290, curves)])


def reliability_plot(metrics: Mapping[str, Any]) -> bytes:
    """Accuracy against confidence, above the share of the pixels in each bin."""
    accuracies, shares = [], []
    series = {"as predicted": metrics, "after calibration": metrics.get("calibrated")}
    for color, (name, figures) in zip(_COLORS, series.items(), strict=False):
        if figures is None:
            continue
        bins = figures["reliability"]
        pixels = np.array(bins["pixels"])
        confidence, accuracy = (
            np.array(bins[key])[pixels > 0].tolist() for key in ("confidence", "accuracy")
        )
        accuracies.append(Curve(confidence, accuracy, color, f"{name}, ECE {figures['ece']:.3f}", dots=True))
        steps = [0, *np.repeat(pixels / pixels.sum(), 2), 0]
        shares.append(Curve(np.repeat(bins["edges"], 2).tolist(), steps, color, width=0, filled=True))
    accuracies.append(Curve([0, 1], [0, 1], _GREY, "honest confidence", dashes=_DOTTED))
    return _svg("Confidence", [Panel("Accuracy", 212, accuracies), Panel("Pixels", 60, shares, most_ticks=2)])


def _svg(x_title: str, panels: Sequence[Panel]) -> bytes:
    legend = [curve for panel in panels for curve in panel.curves if curve.label]
    return template("plot.svg").render(x_title=x_title, panels=panels, legend=legend).encode()
