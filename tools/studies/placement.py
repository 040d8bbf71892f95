"""Score the dropout that `place-dropout` chose against the default sites, on CamVid's test split.

    python -m tools.studies placement CAMVID PLACED.safetensors...

CAMVID holds test/ and testannot/. It prints the table in docs/own-model.md.
"""

import argparse
from pathlib import Path

import seg_uncertainty as su
from seg_uncertainty.models.dropout import added_dropout
from seg_uncertainty.training.placement.search import DEFAULT_RATE, described
from seg_uncertainty.training.placement.trials import Site
from tools import header, row
from tools.studies.data import labelled_frames

SAMPLES, EVERY = 10, 6


def scores(checkpoint: su.Checkpoint, camvid: Path, **options: int) -> list[str]:
    batches = (
        (checkpoint.preprocess(pixels), mask) for pixels, mask in labelled_frames(camvid, "test", EVERY)
    )
    figures = su.EpistemicEvaluator(checkpoint.model, **options).evaluate(batches, ignore_index=-1)
    found = figures["error_detection"].get("variance")
    return [
        f"{100 * figures['miou']:.2f}",
        *(f"{found[key]:.3f}" if found else "" for key in ("ap", "auroc")),
    ]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("data", type=Path, metavar="CAMVID")
    parser.add_argument("placed", type=Path, nargs="+", metavar="PLACED", help="what place-dropout wrote")


def run(options: argparse.Namespace) -> None:
    header("Network", "Dropout", "mIoU", "AP of the variance", "AUROC")
    for path in options.placed:
        checkpoint = su.load_checkpoint(path)
        model, name = checkpoint.model, type(checkpoint.model).__name__
        chosen = described(tuple(Site(*entry.values()) for entry in added_dropout(model)))
        row([name, f"Chosen: {chosen}", *scores(checkpoint, options.data, samples=SAMPLES)])
        su.add_dropout(su.remove_dropout(model), DEFAULT_RATE)
        row([name, "Default", *scores(checkpoint, options.data, samples=SAMPLES)])
        row([name, "None: one pass", *scores(checkpoint, options.data, one_pass=True)])
