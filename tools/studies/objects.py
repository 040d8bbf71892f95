"""The scoreboard of objects: how well `doubt` finds the false ones, and how good the counts are.

    python -m tools.studies objects DATA WORK [--sets SET ...] [--parts PART ...]

DATA and WORK are those of `scoreboard`, whose encoded pictures it shares. The settings were chosen on the
first halves, by name.
"""

import argparse
from collections.abc import Callable, Collection, Iterator
from pathlib import Path

import numpy as np
from scipy import stats

import seg_uncertainty as su
from tools.studies.runs import remembered_features
from tools.studies.scoreboard import Row, kept, show
from tools.studies.sets import DataSet, load_set, name_of

SETS = ("wounds", "cells")


def figures(results: su.Results, names: Collection[str]) -> Row:
    """Of these images. The errors are mean absolute errors of an image's count."""
    objects = [row for row in results.objects if row["name"] in names and row["kind"] == "predicted"]
    false, real = ([row["doubt"] for row in objects if row["false"] is kind] for kind in (True, False))
    counts = [row for row in results.counts if row["name"] in names]
    true = np.array([row["true_count"] for row in counts])
    answers = {
        "plain": [row["count"] for row in counts],
        "estimate": [row["estimate"] for row in counts],
        "always 1": 1,
    }
    row = {"AUROC": stats.mannwhitneyu(false, real).statistic / (len(false) * len(real))}
    row |= {name: np.abs(true - answer).mean() for name, answer in answers.items()}
    if "low" in counts[0]:
        given = [each for each in counts if each["low"] is not None]
        row["intervals"] = len(given)
        row["covered"] = np.mean([each["low"] <= each["true_count"] <= each["high"] for each in given])
        row["width"] = np.mean([each["high"] - each["low"] for each in given])
        row["mean doubt"], row["false"] = np.mean(false + real), len(false) / len(objects)
    return row


def _uncalibrated(data: DataSet, *, opinion: bool) -> Iterator[Row]:
    name = "objects-opinion" if opinion else "objects-alone"
    results = data.evaluate(name, data.images, objects=True, second_opinion=opinion)
    for part, images in zip(("first half", "second half", "whole"), (*data.halves, data.images), strict=True):
        yield {"images": part, **figures(results, set(map(name_of, images)))}


def _calibrated(data: DataSet, *, opinion: bool) -> Iterator[Row]:
    halves = dict(zip(("first", "second"), data.halves, strict=True))
    for fitted, scored in (("first", "second"), ("second", "first")):
        path = data.work / f"objects-{fitted}-{'opinion' if opinion else 'alone'}.safetensors"
        if not path.exists():
            su.calibrate(**data.options(fitted, halves[fitted]), second_opinion=opinion, out=path)
        results = data.evaluate(path.stem, halves[scored], objects=True, calibration=path)
        yield {"images": f"{scored} half", **figures(results, set(map(name_of, halves[scored])))}


PARTS: dict[str, tuple[str, Callable[..., Iterator[Row]], bool]] = {
    "opinion": ("With a second opinion, and no masks", _uncalibrated, True),
    "alone": ("From the network's confidence alone", _uncalibrated, False),
    "calibrate": ("With a calibration on the other half", _calibrated, False),
    "calibrate-opinion": ("With such a calibration and its second opinion", _calibrated, True),
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("data", type=Path, help="the folder of the data sets")
    parser.add_argument("work", type=Path, help="the folder for the runs")
    parser.add_argument("--sets", nargs="+", choices=SETS, default=SETS, help="default: both")
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=list(PARTS), help="default: all")


def run(options: argparse.Namespace) -> None:
    sets = {name: load_set(name, options) for name in options.sets}
    with remembered_features(options.work / "features"):
        for part in options.parts:
            title, measure, opinion = PARTS[part]
            rows = {
                name: kept(data.work / f"objects-{part}.json", measure(data, opinion=opinion))
                for name, data in sets.items()
            }
            show(title, rows)
