"""The sweep over the number of samples as a picture. Bands are the middle 95% of the resamples."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from camvid.groups import COUNTS, DRAWS
from camvid.tables import Results, interval


def _curve(axes: Axes, x: Sequence[float], values: Sequence[Sequence[float]], **style: object) -> None:
    (line,) = axes.plot(x, [value[0] for value in values], marker="o", markersize=3, **style)
    axes.fill_between(x, *zip(*map(interval, values), strict=True), color=line.get_color(), alpha=0.15, lw=0)
    axes.set_xticks(x, map(str, x))
    axes.minorticks_off()
    axes.grid(alpha=0.3)


def plot_counts(results: Results, path: Path) -> None:
    titles = {"miou": "mIoU, of 1", "nll": "NLL", "auroc mutual_information": "AUROC of mutual information"}
    figure = Figure((10, 3), layout="constrained")
    for axes, (key, title) in zip(figure.subplots(1, 3), titles.items(), strict=True):
        axes.set(title=title, xlabel="samples T", xscale="log")
        base = results[f"independent-{COUNTS[-1]}"][key]
        for draws in DRAWS:
            _curve(
                axes, COUNTS, [np.subtract(results[f"{draws}-{t}"][key], base) for t in COUNTS], label=draws
            )
    figure.axes[0].set_ylabel(f"change from {COUNTS[-1]} independent draws")
    figure.axes[-1].legend()
    figure.savefig(path, dpi=90)
