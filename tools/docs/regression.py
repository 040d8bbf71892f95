"""Draw the regression picture of docs/methods.md: the band widens away from the data.

python -m tools.docs regression docs/images/regression.png
"""

import argparse
from pathlib import Path

import torch
from matplotlib.figure import Figure
from torch import Tensor, nn

import seg_uncertainty as su

NOISE, DROPOUT, HIDDEN = 0.1, 0.1, 256
TAU = NOISE**-2


def truth(x: Tensor) -> Tensor:
    return x + torch.sin(3 * x) / 2


def fit(x: Tensor, y: Tensor, steps: int = 1500) -> nn.Module:
    model = nn.Sequential(
        *(nn.Linear(1, HIDDEN), nn.ReLU(), nn.Dropout(DROPOUT)),
        *(nn.Linear(HIDDEN, HIDDEN), nn.ReLU(), nn.Dropout(DROPOUT)),
        nn.Linear(HIDDEN, 1),
    )
    optimizer = torch.optim.Adam(model.parameters(), lr=2e-3, fused=True)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)
    for _ in range(steps):
        optimizer.zero_grad()
        su.regression.objective(
            model, model(x), y, length_scale=0.1, dropout=DROPOUT, num_examples=len(x), tau=TAU
        ).backward()
        optimizer.step()
        schedule.step()
    return model


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("out", type=Path, metavar="FILE", help="the picture to write")


def run(options: argparse.Namespace) -> None:
    torch.set_flush_denormal(True)
    torch.manual_seed(0)
    x = torch.rand(60, 1) * 4 - 2
    y = truth(x) + NOISE * torch.randn_like(x)
    grid = torch.linspace(-5, 5, 400)
    samples = su.regression.sample(fit(x, y), grid[:, None], samples=500)
    mean, covariance = su.regression.predictive_moments(samples, TAU)
    mean, width = mean[:, 0], 2 * covariance[:, 0, 0].sqrt()

    figure = Figure(figsize=(8, 3.6), layout="constrained")
    axes = figure.add_subplot(xlabel="x", ylabel="y", xlim=(-5, 5))
    axes.fill_between(grid, mean - width, mean + width, alpha=0.2, label="± 2 standard deviations")
    axes.plot(grid, samples[:5, :, 0].T, color="C0", linewidth=0.5, label=["Five samples", *["_"] * 4])
    axes.plot(grid, mean, color="C0", linewidth=2, label="Predictive mean")
    axes.plot(grid, truth(grid), color="0.4", linestyle="--", linewidth=1, label="True function")
    axes.scatter(x, y, s=9, color="black", zorder=3, label="Training data")
    axes.legend(loc="upper left", frameon=False, fontsize=9)
    axes.spines[["top", "right"]].set_visible(False)
    options.out.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(options.out, dpi=110)
