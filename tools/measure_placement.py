#!/usr/bin/env python
"""Score the dropout that `place-dropout` chose against the default sites, on CamVid's test split.

    python tools/measure_placement.py CAMVID PLACED.safetensors...

CAMVID holds test/ and testannot/. It prints the table in docs/own-model.md.
"""

import argparse
from pathlib import Path

from camvid.study import labelled_pictures

import seg_uncertainty as su
from seg_uncertainty.metrics.suite import MetricSuite
from seg_uncertainty.models.dropout import added_dropout
from seg_uncertainty.training.placement.search import DEFAULT_RATE
from seg_uncertainty.training.placement.table import described
from seg_uncertainty.training.placement.trials import Site

SAMPLES, EVERY = 10, 6


def row(checkpoint: su.Checkpoint, data: Path, **options: int) -> str:
    evaluator, suite = (
        su.EpistemicEvaluator(checkpoint.model, **options),
        MetricSuite(len(checkpoint.classes)),
    )
    for pixels, target in labelled_pictures(data, "test", EVERY):
        suite.update(evaluator.predict(checkpoint.preprocess(pixels)), target)
    figures = suite.compute()
    found = figures["error_detection"].get("variance")
    return f"{100 * figures['miou']:.2f} | " + (f"{found['ap']:.3f} | {found['auroc']:.3f}" if found else "|")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data", type=Path, metavar="CAMVID")
    parser.add_argument("placed", type=Path, nargs="+", metavar="PLACED", help="what place-dropout wrote")
    options = parser.parse_args()
    print("| Network | Dropout | mIoU | AP of the variance | AUROC |\n|---|---|---|---|---|")
    for path in options.placed:
        checkpoint = su.load_checkpoint(path)
        model, name = checkpoint.model, type(checkpoint.model).__name__
        chosen = described(tuple(Site(*entry.values()) for entry in added_dropout(model)))
        print(f"| {name} | Chosen: {chosen} | {row(checkpoint, options.data, samples=SAMPLES)} |", flush=True)
        su.add_dropout(su.remove_dropout(model), DEFAULT_RATE)
        print(f"| {name} | Default | {row(checkpoint, options.data, samples=SAMPLES)} |", flush=True)
        print(f"| {name} | None: one pass | {row(checkpoint, options.data, one_pass=True)} |", flush=True)


if __name__ == "__main__":
    main()
