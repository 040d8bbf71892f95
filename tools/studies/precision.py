"""How far reduced precision and the kind of draws move the maps of a trained network."""

import argparse
import warnings
from pathlib import Path

import torch

import seg_uncertainty as su
from tools import header, row
from tools.studies.data import read


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--checkpoint", type=Path, required=True, help="a trained network")
    parser.add_argument("--images", nargs="+", type=Path, required=True, help="pictures of one size")
    parser.add_argument("--device", default="cpu", help="cpu or cuda")


def run(options: argparse.Namespace) -> None:
    checkpoint = su.load_checkpoint(options.checkpoint)
    pictures = [checkpoint.preprocess(read(path)) for path in options.images]
    images = torch.cat(pictures)

    def predict(**changes: object) -> su.Prediction:
        with warnings.catch_warnings(action="ignore"):
            return su.EpistemicEvaluator(checkpoint.model, device=options.device, **changes).predict(images)

    exact = predict()
    header("Against fp32, seed 0", "Labels changed", "Probability: mean", "Greatest", "Variance: relative L1")
    for name, changes in {
        "bf16": {"precision": "bf16"},
        "fp16": {"precision": "fp16"},
        "seed 1": {"seed": 1},
    }.items():
        other = predict(**changes)
        gap = (other.probs - exact.probs).abs()
        changed = (other.labels != exact.labels).float().mean()
        relative = (other.variance - exact.variance).abs().sum() / exact.variance.sum()
        row([name, f"{changed:.2%}", f"{gap.mean():.1e}", f"{gap.max():.3f}", f"{relative:.1%}"])

    header("Draws, T = 20", "Monte Carlo error of the mean (RMS)", "Mean variance")
    for draws in ("independent", "stratified"):
        first, second = (predict(draws=draws, seed=seed) for seed in (0, 1))
        error = ((first.probs - second.probs).square().mean() / 2).sqrt()
        row([draws, f"{error:.2e}", f"{(first.variance + second.variance).mean() / 2:.3e}"])
