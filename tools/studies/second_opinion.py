"""Measure the second opinion and the estimates on CamVid, from its validation split to its test split.

    python -m tools.studies second-opinion RUN/model.safetensors DATA WORK [--only PART ...]

DATA holds camvid/ and road_anomaly/. The runs are kept in WORK, and the same command goes on from there. Each
part's figures are printed as one line of JSON. It needs scikit-learn.
"""

import argparse
import json
import sys
from contextlib import redirect_stdout
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from scipy.stats import spearmanr
from sklearn.metrics import average_precision_score, roc_auc_score

import seg_uncertainty as su
from tools.studies.data import SHIFTS, read
from tools.studies.halvings import coverage
from tools.studies.runs import Runs, remembered_features


def scores(runs: Runs, name: str, variant: str = "test") -> dict[str, Any]:
    results = runs.scored(name, variant)
    metrics, images, estimate = results.metrics, results.images, results.estimate
    return {
        **{
            map: [round(row[key], 3) for key in ("ap", "auroc")]
            for map, row in metrics["error_detection"].items()
        },
        "mean_error_probability": np.mean([row["mean_error_probability"] for row in images]),
        "error_rate": 1 - metrics["pixel_accuracy"],
        "order": spearmanr([-row["rank"] for row in images], [row["error_rate"] for row in images]).statistic,
        "unfamiliar": f"{estimate['unfamiliar']} of {len(images)}",
        "miou": metrics["miou"],
        "suggestions_miou": metrics.get("suggestions", {}).get("miou"),
        "estimate": {key: estimate[key] for key in ("trusted", "pixel_accuracy", "miou")},
        "estimates": metrics["estimates"],
    }


def unknown_objects(runs: Runs, folder: Path) -> dict[str, Any]:
    options = runs.source("opinion", "test") | {"calibration": runs.calibration("opinion")}
    results = su.predict(**options, images=folder / "images", out=runs.work / "road_anomaly")
    names = [row["name"] for row in results.images]
    masks = {name: read(folder / "masks" / f"{name}.png") == 1 for name in names}
    truth, found = np.concatenate([mask.ravel() for mask in masks.values()]), {}
    for map in ("novelty", "error_probability", "confidence"):
        values = np.concatenate([results.map(name, map).ravel() for name in names]) * (
            -1 if map == "confidence" else 1
        )
        found[map] = [round(score(truth, values), 3) for score in (average_precision_score, roc_auc_score)]
    listed = {
        row["name"]
        for row in results.regions
        if row["kind"] == "unknown"
        and masks[row["name"]][row["y"] :, row["x"] :][: row["height"], : row["width"]].any()
    }
    return found | {"images_whose_object_is_in_a_listed_box": f"{len(listed)} of {len(names)}"}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("checkpoint", type=Path, help="a network trained on CamVid")
    parser.add_argument("data", type=Path, help="the folder of the data sets")
    parser.add_argument("work", type=Path, help="the folder for the runs")
    parser.add_argument("--only", nargs="+", metavar="PART", help="measure only these")
    parser.add_argument("--halvings", type=int, default=100, help="for the intervals' coverage")


def run(options: argparse.Namespace) -> None:
    runs = Runs(options.data / "camvid", options.checkpoint, options.work)
    names = ("opinion", "probabilities-opinion-12", "labels-opinion", "probabilities")
    parts = {name: partial(scores, runs, name) for name in names}
    parts["opinion-mixed"] = partial(scores, runs, "opinion", "mixed")
    parts |= {
        f"{name}-{shift}": partial(scores, runs, name, shift)
        for name in ("opinion", "alone")
        for shift in SHIFTS
    }
    parts["road_anomaly"] = partial(unknown_objects, runs, options.data / "road_anomaly")
    for name in ("opinion", "alone"):
        parts[f"{name}-halvings"] = partial(coverage, runs, options.halvings, opinion=name == "opinion")
    if unknown := set(options.only or ()) - parts.keys():
        raise SystemExit(f"--only takes {', '.join(parts)}; not {', '.join(unknown)}")
    for name in options.only or parts:
        with remembered_features(options.work / "features"), redirect_stdout(sys.stderr):
            figures = parts[name]()
        print(json.dumps({name: figures}), flush=True)
