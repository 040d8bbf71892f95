"""Time `--multilabel` against one network of one output, and see how its memory grows with a raster.

    python -m tools.benchmarks overlapping [--classes 2 8] [--sides 4096 8192]

The networks have random weights. It prints the tables in docs/multilabel.md.
"""

import argparse
import io
import resource
import statistics
import tempfile
import time
from contextlib import redirect_stderr, redirect_stdout
from pathlib import Path
from typing import Any

import numpy as np
import rasterio
import torch
from PIL import Image
from torch import nn

import seg_uncertainty as su
from tools import header, row
from tools.benchmarks.measure import in_new_process

SIZE, IMAGES, SAMPLES, ROUNDS = (256, 320), 2, 20, 3


def cpu_seconds(model: nn.Module, images: Path, classes: int, **options: Any) -> float:
    """Of a whole `predict`, over all its threads."""
    with tempfile.TemporaryDirectory() as out, redirect_stdout(io.StringIO()), redirect_stderr(io.StringIO()):
        start = time.process_time()
        su.predict(
            model=model, images=images, normalization="unit", multilabel=classes > 1, out=out, **options
        )
        return time.process_time() - start


def times(folder: Path, counts: list[int]) -> None:
    for index, pixels in enumerate(np.random.default_rng(0).integers(0, 256, (IMAGES, *SIZE, 3), np.uint8)):
        Image.fromarray(pixels).save(folder / f"{index}.png")
    models = {count: su.create_model(num_classes=count).eval() for count in (1, *counts)}
    cpu_seconds(models[1], folder, 1, samples=2)  # loads the libraries and kernels
    rounds = [
        {count: cpu_seconds(model, folder, count, samples=SAMPLES) for count, model in models.items()}
        for _ in range(ROUNDS)
    ]
    medians = {count: statistics.median(each[count] for each in rounds) for count in models}
    header("Outputs", "CPU seconds", "Against one output")
    for count, seconds in medians.items():
        row([count, f"{seconds:.1f}", f"{seconds / medians[1]:.2f}×"])


def peak_mib(raster: Path) -> float:
    torch.manual_seed(0)
    cpu_seconds(nn.Conv2d(1, 2, 1), raster, 2, one_pass=True, tile=512)
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


def memory(folder: Path, sides: list[int]) -> None:
    header("Raster of two classes", "Peak MiB")
    for side in sides:
        place = {"crs": "EPSG:32630", "transform": rasterio.Affine(1, 0, 5e5, 0, -1, 4e6), "tiled": True}
        with rasterio.open(
            path := folder / "a.tif", "w", "GTiff", side, side, 1, dtype="uint8", **place
        ) as file:
            for _, window in file.block_windows():
                file.write(
                    np.full((1, window.height, window.width), window.col_off % 251, np.uint8), window=window
                )
        row([f"{side:,}×{side:,}", f"{in_new_process(peak_mib, path):.0f}"])


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--classes", type=int, nargs="+", default=[2, 8])
    parser.add_argument("--sides", type=int, nargs="+", default=[4096, 8192])


def run(options: argparse.Namespace) -> None:
    with tempfile.TemporaryDirectory() as pictures, tempfile.TemporaryDirectory() as rasters:
        memory(Path(rasters), options.sides)  # first, since a child's peak starts from its parent's size
        times(Path(pictures), options.classes)
