"""How local and how wrong each image's first region is: with outlines kept whole, and cut into pieces.

python -m tools.studies regions RESULTS MASKS [MAP ...]

MASKS holds class ids, with 0 for the background, in files named like the images.
"""

import argparse
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import numpy as np

import seg_uncertainty as su
from seg_uncertainty.core.maps import MAPS
from seg_uncertainty.findings import regions
from seg_uncertainty.results.fields import Fields
from tools.studies.data import read


def first_region(fields: Fields, map: str, mask: np.ndarray) -> list[float]:
    """The share of the structure in its box, and the wrong share of its own pixels and of its box."""
    with mock.patch.object(
        regions, "region_in", lambda _, box, inside, total: SimpleNamespace(score=total, at=(box, inside))
    ):
        found = regions.doubtful_regions(fields, regions.RegionSearch(map, MAPS[map], 10))
    if not found:
        return [np.nan] * 3
    (box, inside), wrong = found[0].at, fields.labels != mask
    return [
        np.count_nonzero(mask[box]) / np.count_nonzero(mask),
        wrong[box][inside].mean(),
        wrong[box].mean(),
    ]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("results", type=Path, metavar="RESULTS")
    parser.add_argument("masks", type=Path, metavar="MASKS")
    parser.add_argument("maps", nargs="*", metavar="MAP")


def run(options: argparse.Namespace) -> None:
    results = su.open_results(options.results)
    for map in options.maps or [results.run["ranked_by"]]:
        figures: dict[str, list[list[float]]] = {"whole": [], "in pieces": []}
        for row in results.images:
            mask = read(options.masks / Path(row["file"]).name)
            labels = results.labels(row["name"]).astype(np.int16)
            fields = Fields(labels.shape, 1, {map: results.map(row["name"], map)}, labels, None)
            figures["in pieces"].append(first_region(fields, map, mask))
            with mock.patch.object(regions, "_BACKGROUND", np.inf):
                figures["whole"].append(first_region(fields, map, mask))
        for way, rows in figures.items():
            covered, own, boxed = np.nanmean(rows, axis=0)
            print(f"{map}, {way}: covers {covered:.0%}; wrong {own:.0%}, in its box {boxed:.0%}")
