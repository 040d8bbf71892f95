"""How local and how wrong each image's first region is: with outlines kept whole, and cut into pieces.

python -m tools.studies regions RESULTS MASKS [MAP ...]

MASKS holds class ids, with 0 for the background, in files named like the images.
"""

import argparse
from pathlib import Path
from unittest import mock

import numpy as np

import seg_uncertainty as su
from seg_uncertainty.core.maps import MAPS
from seg_uncertainty.findings import regions
from seg_uncertainty.results.full_fields import FullFields
from tools.studies.data import read


def first_region(fields: FullFields, map: str, mask: np.ndarray) -> list[float]:
    """The share of the structure that lies in its box, and the share of its box that is wrong."""
    found = regions.doubtful_regions(fields, regions.RegionSearch(map, MAPS[map], 10)).regions
    if not (found and mask.any()):
        return [np.nan] * 2
    box = found[0].window
    return [np.count_nonzero(mask[box]) / np.count_nonzero(mask), (fields.labels[box] != mask[box]).mean()]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("results", type=Path, metavar="RESULTS")
    parser.add_argument("masks", type=Path, metavar="MASKS")
    parser.add_argument("maps", nargs="*", metavar="MAP")


def run(options: argparse.Namespace) -> None:
    results = su.open_results(options.results)
    for map in options.maps or [results.run["ranked_by"]]:
        figures: dict[str, list[list[float]]] = {"whole": [], "in pieces": []}
        for row in results.images:
            mask = read(next(options.masks.glob(f"{row['name']}.*")))
            labels = results.labels(row["name"]).astype(np.int16)
            fields = FullFields(labels, {map: results.map(row["name"], map)})
            figures["in pieces"].append(first_region(fields, map, mask))
            with mock.patch.object(regions, "_BACKGROUND", np.inf):
                figures["whole"].append(first_region(fields, map, mask))
        for way, rows in figures.items():
            covered, wrong = np.nanmean(rows, axis=0)
            print(f"{map}, {way}: covers {covered:.0%}; wrong in its box {wrong:.0%}")
