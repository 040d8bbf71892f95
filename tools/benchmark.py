#!/usr/bin/env python
"""Race seg-uncertainty against the textbook loop, and against baal and torch-uncertainty if installed.

Run it on an idle machine. It prints Markdown tables; docs/performance.md gives the method.
"""

import argparse
from pathlib import Path

import torch
from benchmarks.accuracy import accuracy
from benchmarks.calibrated import calibrated
from benchmarks.contenders import MODELS, contenders
from benchmarks.distilled import distilled
from benchmarks.sampling import memory, race, sizes
from benchmarks.variance import variance

PARTS = {part.__name__: part for part in (race, memory, sizes, variance, accuracy, calibrated, distilled)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", nargs="?", default="race", choices=PARTS, help="what to measure")
    parser.add_argument("--models", nargs="+", default=["unet"], choices=MODELS, help="the networks")
    parser.add_argument("--samples", nargs="+", type=int, default=[20], help="the values of T")
    parser.add_argument("--size", nargs=2, type=int, default=[352, 480], help="multiples of 32")
    parser.add_argument("--rounds", type=int, default=5, help="the timed turns of each library")
    parser.add_argument("--device", default="cpu", help="cpu or cuda")
    parser.add_argument("--channels-last", action="store_true", help="race: give all a channels-last model")
    parser.add_argument("--budget", default="256MiB", help="memory: the budget to try")
    parser.add_argument("--checkpoint", type=Path, help="accuracy: a trained network")
    parser.add_argument("--images", nargs="+", type=Path, help="accuracy: pictures of one size")
    options = parser.parse_args()

    height, width = options.size
    print(f"torch {torch.__version__}, {options.device}, {torch.get_num_threads()} threads, {height}×{width}")
    if options.part in ("race", "memory") and len(contenders(batched=False)) < 3:
        print("To include baal and torch-uncertainty: pip install '.[peers]'")
    PARTS[options.part](options)


if __name__ == "__main__":
    main()
