"""The report's two plots, as SVG."""

import io
from collections.abc import Mapping
from typing import Any

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from seg_uncertainty.report.verdict import BASELINE, best_map, ranked_scores, score_title

# Okabe and Ito's colours, which colour-blind readers can tell apart.
_COLORS = ("#0072b2", "#e69f00", "#009e73", "#cc79a7", "#56b4e9", "#d55e00", "#f0e442")
_GREY, _INK = "#8b93a1", "#1c2330"


def risk_coverage_plot(metrics: Mapping[str, Any]) -> bytes:
    """The error rate among the pixels that each map doubts least."""
    figure = Figure((5.4, 4.3), layout="constrained")
    axes, figures, best = figure.subplots(), metrics["error_detection"], best_map(metrics)
    for score in ranked_scores(metrics):
        style: dict[str, Any] = {"color": _INK, "linestyle": "--", "zorder": 4}
        if score != BASELINE:
            style = {
                "color": _COLORS[list(figures).index(score) % len(_COLORS)],
                "zorder": 2 + (score == best),
            }
        curve, width = figures[score]["risk_coverage"], 2.4 if score == best else 1.3
        axes.plot(curve["coverage"], curve["risk"], linewidth=width, label=score_title(score), **style)
    accuracy = metrics["pixel_accuracy"]
    kept = np.linspace(accuracy, 1, 30)
    axes.plot([0, *kept], [0, *(1 - accuracy / kept)], ":", color=_GREY, label="a perfect map")
    axes.set(xlabel="Share of pixels kept, least doubtful first", ylabel="Error rate among them")
    axes.set_ylim(bottom=0)
    figure.legend(loc="outside lower center", ncols=3, frameon=False, fontsize=9)
    return _svg(figure, axes)


def reliability_plot(metrics: Mapping[str, Any]) -> bytes:
    """Accuracy against confidence, above the share of the pixels in each bin."""
    figure = Figure((5.4, 4.3), layout="constrained")
    axes, shares = figure.subplots(2, sharex=True, height_ratios=(4, 1))
    axes.plot([0, 1], [0, 1], ":", color=_GREY, label="honest confidence")
    series = {"as predicted": metrics, "after calibration": metrics.get("calibrated")}
    for color, (label, figures) in zip(_COLORS, series.items(), strict=False):
        if figures is None:
            continue
        bins = figures["reliability"]
        pixels = np.array(bins["pixels"])
        points = (np.array(bins[key], dtype=float)[pixels > 0] for key in ("confidence", "accuracy"))
        axes.plot(*points, "o-", color=color, markersize=4, label=f"{label}, ECE {figures['ece']:.3f}")
        shares.stairs(pixels / pixels.sum(), bins["edges"], color=color, fill=True, alpha=0.5)
    axes.set(ylabel="Accuracy", ylim=(0, 1.02))
    shares.set(xlabel="Confidence", ylabel="Pixels")
    figure.legend(loc="outside lower center", ncols=2, frameon=False, fontsize=9)
    return _svg(figure, axes, shares)


def _svg(figure: Figure, *all_axes: Axes) -> bytes:
    for axes in all_axes:
        axes.set_xlim(0, 1.005)
        axes.spines[["top", "right"]].set_visible(False)
        axes.spines[:].set_color(_GREY)
        axes.grid(color="#e7eaef")
        axes.set_axisbelow(True)
        axes.tick_params(color=_GREY, labelsize=9)
        for axis in (axes.xaxis, axes.yaxis):
            axis.set_major_formatter(lambda share, _: f"{100 * share:g}%")
    buffer = io.BytesIO()
    # With a fixed salt and no date, the same results give the same page.
    with matplotlib.rc_context({"svg.hashsalt": "report"}):
        figure.savefig(buffer, format="svg", metadata={"Date": None})
    return buffer.getvalue()
