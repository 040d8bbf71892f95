"""The error of the variance against CPU time: for three kinds of draws, and for tiles that stop early.

    python -m tools.studies draws IMAGES U-Net=unet.safetensors SegNet-Basic=segnet.safetensors

It prints the table in docs/performance.md, and draws its picture. The package offers neither antithetic draws
nor early stopping, so both are made here.
"""

import argparse
import time
from collections.abc import Iterator
from contextlib import nullcontext
from pathlib import Path
from unittest.mock import patch

import numpy as np
import torch
from matplotlib.figure import Figure
from torch import Tensor
from torch.nn import functional as F

import seg_uncertainty as su
from seg_uncertainty.sampling.masks import ORDERS, DropoutMasks
from tools import header, row
from tools.studies.data import read

COUNTS, REFERENCE = (4, 10, 20, 40), 200
DRAWS = ("independent", "stratified", "antithetic")
# Their errors come from samples of the whole image. Their times are worked out, for this much context.
STOPPING = {"tiles stop early, no context": 0, "tiles stop early, 16 px of context": 16}
CROP, TILE, LEAST, MOST = (320, 128), 64, 4, 80
TOLERANCES = np.geomspace(1e-7, 1e-1, 61)
_draw = DropoutMasks.draw


def antithetic(call: tuple[object, ...], p: float, samples: range, strata: None) -> DropoutMasks:
    """The samples of a pair share their hashes, half a turn apart. Up to p = ½, they drop no unit twice."""
    pairs = _draw(call, p, [t // 2 for t in samples], strata)
    return DropoutMasks(
        pairs.keys, np.array([[t % 2 << 31] * ORDERS for t in samples], np.uint32), pairs.threshold
    )


def crops(checkpoint: su.Checkpoint, folder: Path, count: int) -> Iterator[Tensor]:
    """The central strip of evenly spaced frames. In a road scene it has sky, clutter and road."""
    files = sorted(folder.iterdir())
    for path in files[:: len(files) // count][:count]:
        image = checkpoint.preprocess(read(path))
        top, left = ((size - side) // 2 for size, side in zip(image.shape[2:], CROP, strict=True))
        yield image[..., top : top + CROP[0], left : left + CROP[1]]


def stopped_early(samples: Iterator[Tensor], reference: Tensor) -> np.ndarray:
    """For each tolerance: the mean samples of a tile, and the sums of the error and of the variance.

    A tile's error is about v / √n, so it stops once a further sample, which gains v / n^1.5, gains little.
    """
    total, squares, levels, errors = 0, 0, [], []
    for count, sample in enumerate((sample.double() for chunk in samples for sample in chunk), 1):
        total, squares = total + sample, squares + sample.square()
        variance = (squares / count - (total / count).square()).sum(dim=1)
        levels.append(F.avg_pool2d(variance, TILE).flatten())
        errors.append(F.avg_pool2d((variance - reference).abs(), TILE).flatten())
    level, error, counts = np.stack(levels), np.stack(errors), np.arange(1, len(levels) + 1)[:, None]
    settled = (level / counts**1.5 < TOLERANCES[:, None, None]) & (counts >= LEAST) | (counts == len(levels))
    last = settled.argmax(axis=1)
    kept = (np.take_along_axis(values, last, 0).sum(axis=1) * TILE**2 for values in (error, level))
    return np.stack([last.mean(axis=1) + 1, *kept], axis=1)


def measure(checkpoint: su.Checkpoint, folder: Path, count: int) -> dict[str, np.ndarray]:
    """For each way and each of COUNTS: seconds, error, error without the bias, and the bias as a ratio."""
    sums, stops, total = {way: np.zeros((len(COUNTS), 4)) for way in DRAWS}, 0, 0.0
    for seed, image in enumerate(crops(checkpoint, folder, count)):
        truth = su.EpistemicEvaluator(checkpoint.model, samples=REFERENCE, seed=-1 - seed).predict(image)
        reference, total = truth.variance, total + float(truth.variance.sum())
        for index, samples in enumerate(COUNTS):
            for way in DRAWS:
                draws = "stratified" if way == "stratified" else "independent"
                evaluator = su.EpistemicEvaluator(checkpoint.model, samples=samples, draws=draws, seed=seed)
                evaluator.sample(image)  # captures the graph, and draws nothing
                with patch.object(DropoutMasks, "draw", antithetic) if way == "antithetic" else nullcontext():
                    start = time.process_time()
                    found = evaluator.predict(image).variance
                    seconds = time.process_time() - start
                errors = ((f - reference).abs().sum() for f in (found, found * reference.sum() / found.sum()))
                sums[way][index] += [seconds, *map(float, errors), float(found.sum())]
        stream = su.EpistemicEvaluator(checkpoint.model, samples=MOST, seed=seed).sample(image)
        stops = stops + stopped_early(stream, reference)
    curves = {way: values / [count, total, total, total] for way, values in sums.items()}
    used, *columns = (stops / [count, total, total])[::-1].T
    error, ratio = (np.interp(COUNTS, used, column) for column in columns)
    cost = np.polyfit(COUNTS, curves["independent"][:, 0], 1)
    for way, context in STOPPING.items():
        seconds = np.polyval(cost, np.multiply(COUNTS, (1 + 2 * context / TILE) ** 2))
        curves[way] = np.stack([seconds, error, error * np.nan, ratio], axis=1)
    return curves


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("images", type=Path, help="a folder of pictures")
    parser.add_argument("networks", nargs="+", metavar="NAME=CHECKPOINT")
    parser.add_argument("--frames", nargs="+", type=int, default=[8, 3], help="how many, for each network")
    parser.add_argument("--picture", type=Path, default=Path("docs/images/draws.png"))


def run(options: argparse.Namespace) -> None:
    torch.set_num_threads(1)
    figure = Figure((8, 3.5), layout="constrained")
    panels = figure.subplots(1, len(options.networks), sharey=True, squeeze=False)[0]
    header("Network", "Way", *(f"T = {t}" for t in COUNTS), "Seconds", "Bias", "Without it")
    for axes, network, count in zip(panels, options.networks, options.frames, strict=False):
        name, path = network.split("=", 1)
        for way, curve in measure(su.load_checkpoint(path), options.images, count).items():
            seconds, _, unbiased, ratio = curve[COUNTS.index(10)]
            errors = (f"{error:.0%}" for error in curve[:, 1])
            row(
                [
                    name,
                    way,
                    *errors,
                    f"{seconds:.2f}",
                    f"{ratio - 1:+.0%}",
                    f"{unbiased:.0%}" * (way in DRAWS),
                ]
            )
            axes.plot(curve[:, 0], 100 * curve[:, 1], "--" if way in STOPPING else "-", marker=".", label=way)
        axes.set(title=name, xlabel="CPU seconds", xlim=0, ylim=(0, 70))
        axes.grid(alpha=0.3)
    panels[0].set_ylabel("error of the variance, %")
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside upper center", ncols=3)
    figure.savefig(options.picture, dpi=90)
