"""The settings of `select`."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from seg_uncertainty.core.errors import InputError
from seg_uncertainty.core.options.option import Checked, option

TILES = range(64, 8192 + 1)


@dataclass(frozen=True, kw_only=True)
class SelectOptions(Checked):
    results: Path = option("A result folder.")
    count: int = option("How many images, or tiles of large rasters, to choose.")
    out: Path = option("The folder for selected.csv and any export. Its other files are left alone.")
    to: Literal["cvat", "label-studio", "coco", "geojson", "slicer"] | None = option(
        "Also write their labels, or the suggestions, and marks on the doubtful places, for this program.",
        None,
    )
    marks: Path | None = option(
        "The marks.csv of the review page. What is marked to fix or as a wrong label comes first, and what "
        "is marked fine is left out.",
        None,
    )
    tile: int = option("The longest side of the tiles that a larger GeoTIFF or slide is cut into.", 1024)

    def _check(self) -> None:
        if self.count < 1:
            raise InputError(f"--count must be at least 1; got {self.count}")
        if self.tile not in TILES:
            raise InputError(f"--tile must be from {TILES[0]} to {TILES[-1]}; got {self.tile}")
