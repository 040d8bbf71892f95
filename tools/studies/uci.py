"""Reproduce the UCI regression figures of MC dropout (Gal and Ghahramani, arXiv 1506.02142).

    python -m tools.studies uci FOLDER --tau 0.25 0.5 0.75

FOLDER holds data.txt, index_features.txt, index_target.txt, and index_train_I.txt and index_test_I.txt for
each split I. For each split, the dropout rate and τ with the best log-likelihood on the last fifth of the
training rows are chosen, and a new network is fitted on all of them. The last line printed is JSON.
"""

import argparse
import itertools
import json
import math
import sys
from pathlib import Path

import numpy as np
import torch
from torch import Tensor
from tqdm import trange

from seg_uncertainty import regression
from tools.studies.data import uci_splits

HIDDEN = 50
BATCH = 128
LENGTH_SCALE = 0.01
RATES = (0.005, 0.01, 0.05, 0.1)
VALIDATION_SAMPLES = 1_000
TEST_SAMPLES = 10_000


class Networks:
    """G × S networks side by side: G settings for each of S splits. Every tensor starts with those two axes.

    `rates` is `(G, 1)` or `(1, S)`. The networks threshold one array of uniform draws, each at its own rate.
    Each still gets fresh masks for every example and step, and drawing costs no more than for one network.
    Gradients are written out because autograd would keep several copies of the hidden layer, not one.
    """

    def __init__(self, rates: Tensor, splits: int, features: int) -> None:
        self.rates = rates[..., None, None]
        self.grid = (len(rates), splits)
        self.first, self.first_bias = self._glorot(HIDDEN, features), torch.zeros(*self.grid, HIDDEN, 1)
        self.second, self.second_bias = self._glorot(1, HIDDEN), torch.zeros(*self.grid, 1, 1)
        self.parameters = [self.first, self.first_bias, self.second, self.second_bias]
        self._hidden = torch.empty(0)

    def _glorot(self, rows: int, columns: int) -> Tensor:
        bound = math.sqrt(6 / (rows + columns))
        return torch.empty(*self.grid, rows, columns).uniform_(-bound, bound)

    def mask(self, units: int, examples: int) -> Tensor:
        return (torch.rand(units, examples) >= self.rates) / (1 - self.rates)

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """For `(S, F, B)` inputs: the outputs `(G, S, 1, B)`, and what each layer saw after its dropout."""
        _, features, examples = x.shape
        dropped = torch.ones(*self.grid, features + 1, examples)  # The last row carries the bias.
        torch.mul(x.expand(*self.grid, -1, -1), self.mask(features, examples), out=dropped[:, :, :-1])
        hidden = self._hidden.resize_(*self.grid, HIDDEN, examples)
        torch.matmul(torch.cat([self.first, self.first_bias], dim=-1), dropped, out=hidden)
        hidden.relu_().mul_(self.mask(HIDDEN, examples))
        return self.second @ hidden + self.second_bias, dropped, hidden

    def set_gradients(self, x: Tensor, y: Tensor, penalty: Tensor) -> None:
        """Of the mean squared error on `(S, 1, B)` targets, plus `penalty` times the squared weights."""
        outputs, dropped, hidden = self.forward(x)
        slope = (outputs - y) * (2 / y.shape[-1])
        self.second.grad = slope @ hidden.mT + 2 * penalty * self.second
        self.second_bias.grad = slope.sum(dim=-1, keepdim=True)
        # A hidden unit passes gradient back exactly where it is positive: active, and not dropped.
        first = hidden.sign_() @ dropped.mul_(slope).mT * (self.second.mT / (1 - self.rates))
        self.first.grad = first[..., :-1] + 2 * penalty * self.first
        self.first_bias.grad = first[..., -1:].contiguous()


def fit_and_score(
    train: Tensor, test: Tensor, rates: Tensor, taus: Tensor, epochs: int, samples: int
) -> tuple[Tensor, Tensor]:
    """RMSE and mean log-likelihood `(G, S)` in the data's units. Tables are `(S, F + 1, N)`, target last."""
    splits, columns, count = train.shape
    mean, std = train.mean(dim=-1, keepdim=True), train.std(dim=-1, keepdim=True, correction=0)
    std[std == 0] = 1
    standard, queries = ((train - mean) / std).float(), ((test - mean) / std).float()[:, :-1]
    penalty = torch.tensor(
        [
            regression.weight_penalty(length_scale=LENGTH_SCALE, dropout=rate, num_examples=count, tau=tau)
            for rate, tau in zip(rates.flatten().tolist(), taus.flatten().tolist(), strict=True)
        ]
    ).view(*rates.shape, 1, 1)

    networks = Networks(rates.float(), splits, columns - 1)
    optimizer = torch.optim.Adam(networks.parameters, fused=True)
    for _ in trange(epochs, desc=f"{math.prod(networks.grid)} networks", unit="epoch", mininterval=2):
        for batch in standard[..., torch.randperm(count)].split(BATCH, dim=-1):
            networks.set_gradients(batch[:, :-1], batch[:, -1:], penalty)
            optimizer.step()

    draws = torch.empty(samples, *networks.grid, 1, test.shape[-1])
    for draw in draws:
        draw.copy_(networks.forward(queries)[0])
    rmse, log_likelihood = torch.empty(2, *networks.grid, dtype=torch.float64)
    for setting, split in np.ndindex(networks.grid):
        outputs = draws[:, setting, split].mT * std[split, -1] + mean[split, -1]
        targets, tau = test[split, -1], taus.expand(networks.grid)[setting, split].item()
        rmse[setting, split] = (outputs.mean(dim=0)[:, 0] - targets).square().mean().sqrt()
        log_likelihood[setting, split] = regression.predictive_log_likelihood(outputs, targets, tau).mean()
    return rmse, log_likelihood


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folder", type=Path, metavar="FOLDER", help="one data set with its splits")
    parser.add_argument("--tau", type=float, nargs="+", required=True, help="precisions to choose from")
    parser.add_argument("--epochs", type=int, default=4000, help="passes over the data (default 4000)")
    parser.add_argument("--splits", type=int, default=20, help="use the first N splits (default 20)")
    parser.add_argument("--seed", type=int, default=0, help="for weights, batches and masks (default 0)")


def run(options: argparse.Namespace) -> None:
    if options.splits < 2 or options.epochs < 1 or not all(0 < tau < math.inf for tau in options.tau):
        raise SystemExit("it needs at least 2 splits, at least 1 epoch, and positive values of --tau")
    try:
        train, test = uci_splits(options.folder, options.splits)
    except (OSError, ValueError, IndexError) as error:
        sys.exit(f"cannot read {options.splits} splits from {options.folder}: {error}")

    # The weights of dead units decay into the subnormal range, where arithmetic is many times slower.
    torch.set_flush_denormal(True)
    torch.manual_seed(options.seed)
    settings = torch.tensor(list(itertools.product(RATES, options.tau)), dtype=torch.float64)
    fit, validation = train.tensor_split([int(0.8 * train.shape[-1])], dim=-1)
    _, scores = fit_and_score(fit, validation, *settings.T[:, :, None], options.epochs, VALIDATION_SAMPLES)
    chosen = settings[scores.argmax(dim=0)]
    rmse, log_likelihood = fit_and_score(train, test, *chosen.T[:, None], options.epochs, TEST_SAMPLES)

    for split, (rate, tau) in enumerate(chosen.tolist()):
        print(
            f"split {split}: dropout {rate:g}, tau {tau:g}, "
            f"RMSE {rmse[0, split]:.3f}, log-likelihood {log_likelihood[0, split]:.3f}"
        )
    result = {}
    for name, values in (("rmse", rmse), ("log_likelihood", log_likelihood)):
        result[name] = values.mean().item()
        result[f"{name}_standard_error"] = values.std().item() / math.sqrt(options.splits)
    print(json.dumps(result))
