"""The figures of every step, as a table and a loss curve."""

from pathlib import Path

import numpy as np

from seg_uncertainty.core.atomic import atomic_path, write_text

# `likelihood` is the negative log-likelihood for each pixel; `loss` adds the KL term to it.
COLUMNS = ("learning_rate", "loss", "likelihood", "kl", "median_sigma", "val_loss", "val_miou")


class History:
    """The figures of every step: `values` is `(steps, len(COLUMNS))`, NaN where one was not taken."""

    def __init__(self, steps: int) -> None:
        self.values = np.full((steps, len(COLUMNS)), np.nan)

    def record(self, step: int, figures: dict[str, float]) -> None:
        for name, value in figures.items():
            self.values[step, COLUMNS.index(name)] = value

    def summary(self, start: int, stop: int) -> str:
        """The mean losses of the steps `start:stop`, and the latest of every other figure."""
        phrases = []
        for name, values in list(self._taken(stop).items())[1:]:
            value = values[start:].mean() if name in ("loss", "likelihood") else values[-1]
            if not np.isnan(value):
                phrases.append(f"{name} {value:.4g}")
        return ", ".join(phrases)

    def write_table(self, path: Path, steps: int) -> None:
        columns = self._taken(steps)
        lines = [",".join(["step", *columns])]
        for step, row in enumerate(zip(*columns.values(), strict=True), start=1):
            lines.append(",".join([str(step), *("" if np.isnan(value) else f"{value:.6g}" for value in row)]))
        write_text(path, "\n".join([*lines, ""]))

    def write_curve(self, path: Path, steps: int) -> None:
        from matplotlib.figure import Figure

        columns = self._taken(steps)
        # The KL term can be a thousand times the likelihood, so it gets a panel of its own.
        panels = {"loss, nats per pixel": ["likelihood" if "kl" in columns else "loss", "val_loss"]}
        panels |= {name: [name] for name in ("kl", "val_miou") if name in columns}
        figure = Figure(figsize=(7, 1.5 + 2 * len(panels)), layout="constrained")
        stack = figure.subplots(len(panels), sharex=True, squeeze=False)[:, 0]
        for axes, (label, names) in zip(stack, panels.items(), strict=True):
            for name in filter(columns.__contains__, names):
                taken = np.flatnonzero(~np.isnan(columns[name]))
                marker = "o" if name.startswith("val_") else None
                axes.plot(taken + 1, columns[name][taken], label=name, marker=marker, linewidth=1)
            axes.set_ylabel(label)
            axes.grid(alpha=0.3)
        stack[0].legend(loc="upper right")
        stack[-1].set_xlabel("step")
        with atomic_path(path) as partial:
            figure.savefig(partial, dpi=100)

    def _taken(self, steps: int) -> dict[str, np.ndarray]:
        columns = zip(COLUMNS, self.values[:steps].T, strict=True)
        return {name: values for name, values in columns if not np.isnan(values).all()}
