"""How often the interval of a folder's foreground Dice holds, on the sets that have a background.

    python -m tools.studies foreground-dice DATA WORK

Each set's test images are calibrated on once. Their held-out counts are then drawn at random into a
calibration and a folder, many times.
"""

import argparse
from pathlib import Path

import numpy as np

import seg_uncertainty as su
from seg_uncertainty.calibration.estimates import Estimator, FolderCounts
from seg_uncertainty.calibration.held_out import HeldOut
from seg_uncertainty.metrics.counts import mean_dice

SETS = ("wounds", "cells", "ultrasound")
SIZES, DRAWS = (20, 60), 100


def coverage(held_out: HeldOut, size: int) -> str:
    """With `size` images in the calibration, and as many others in the folder."""
    covered, widths = [], []
    for seed in range(DRAWS):
        order = np.random.default_rng(seed).permutation(len(held_out.true))
        fitted, others = np.sort(order[:size]), order[size : 2 * size]
        estimator = Estimator(HeldOut(held_out.expected[fitted], held_out.true[fitted]), background=0)
        folder = FolderCounts(2)
        for counts in held_out.expected[others].numpy():
            estimator.add(folder, counts, unfamiliar=False)
        estimate = estimator.folder(folder)
        if estimate["trusted"]:
            low, high = (estimate["foreground_dice"][end] for end in ("low", "high"))
            covered.append(low <= mean_dice(held_out.true[others].sum(dim=0).numpy(), [0]) <= high)
            widths.append(high - low)
    return f"{sum(covered)} of {len(covered)} hold, with a mean width of {np.mean(widths):.3f}"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("data", type=Path, help="the folder of the data sets")
    parser.add_argument("work", type=Path, help="the folder for the calibrations")


def run(options: argparse.Namespace) -> None:
    for name in SETS:
        test, file = options.data / name / "test", options.work / f"{name}.safetensors"
        if not file.exists():
            su.calibrate(probabilities=test / "unet", images=test / "images", masks=test / "masks", out=file)
        held_out = su.load_calibration(file).held_out
        for size in SIZES:
            print(f"{name}, {size} images: {coverage(held_out, size)}")
