"""The files beside a picture that put it on the map."""

import os
from pathlib import Path

from seg_uncertainty.core.errors import warn
from seg_uncertainty.data.formats.source import ImageSource

# GIS programs also keep mere statistics in an .aux.xml file. A position comes before those.
_POSITIONS = (b"<GeoTransform", b"<GCPList", b"<GeodataXform")
_XML_START = 2**16


def position_file(path: Path) -> Path | None:
    """The world file (a.pgw, a.pngw or a.wld for a.png), or the a.png.aux.xml that holds a position."""
    extension = path.suffix[1:]
    for ending in (f"{extension[:1]}{extension[-1:]}w", f"{extension}w", "wld"):
        for world in (path.with_suffix(f".{ending.lower()}"), path.with_suffix(f".{ending.upper()}")):
            if os.path.isfile(world):
                return world
    if os.path.isfile(xml := Path(f"{path}.aux.xml")):
        with xml.open("rb") as file:
            start = file.read(_XML_START)
        if any(tag in start for tag in _POSITIONS):
            return xml
    return None


def warn_of_lost_position(source: ImageSource) -> None:
    """The words are the same for a whole folder, so that it is said once."""
    if source.geometry is None and (found := position_file(source.path)):
        warn(
            f"pictures in {source.path.parent} are put on the map by {found.suffix} files, and their results "
            "have no position; convert them to GeoTIFF to keep it: gdal_translate IN OUT.tif"
        )
