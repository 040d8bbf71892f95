"""Time a warm call of `su.Segmenter` on an array against `EpistemicEvaluator.predict` on its tensor.

    python -m tools.benchmarks segmenter [--rounds 15] [--size 360 480] [--samples 10]

The network is our default U-Net, with random weights. The two take turns, and the medians are printed.
"""

import argparse
import statistics
import time
from collections.abc import Callable
from functools import partial

import numpy as np
import torch

import seg_uncertainty as su
from seg_uncertainty.core.normalization import PRESETS
from tools import header, row


def seconds(call: Callable[[], object]) -> tuple[float, float]:
    """By the wall clock, and of the CPU over all threads."""
    wall, cpu = time.perf_counter(), time.process_time()
    call()
    return time.perf_counter() - wall, time.process_time() - cpu


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--rounds", type=int, default=15)
    parser.add_argument("--size", type=int, nargs=2, default=[360, 480])
    parser.add_argument("--samples", type=int, default=10)


def run(options: argparse.Namespace) -> None:
    model = su.create_model(num_classes=11).eval()
    array = np.random.default_rng(0).integers(0, 256, (*options.size, 3), np.uint8)
    tensor = torch.from_numpy(PRESETS["imagenet"].apply(array)).movedim(-1, 0)[None].contiguous()
    rows = []
    for name, sampling in (
        ("One pass", {"one_pass": True}),
        (f"{options.samples} samples", {"samples": options.samples}),
    ):
        calls = (
            partial(su.Segmenter(model, normalization="imagenet", device="cpu", **sampling), array),
            partial(su.EpistemicEvaluator(model, **sampling).predict, tensor),
        )
        _, *rounds = ([seconds(call) for call in calls] for _ in range(options.rounds + 1))
        for clock, clock_name in enumerate(("wall", "CPU")):
            ours, base = (statistics.median(each[side][clock] for each in rounds) for side in (0, 1))
            rows.append([name, clock_name, f"{1000 * ours:.0f}", f"{1000 * base:.0f}", f"{ours / base:.2f}×"])
    header("Call", "Clock", "Segmenter, ms", "Evaluator, ms", "Ratio")
    for cells in rows:
        row(cells)
