"""What a slide's header says: which of its pictures are levels, and how large a pixel is.

Nothing else is taken from it, since its text and its label may name the patient.
"""

import math
import re
from contextlib import suppress
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

import tifffile

from seg_uncertainty.core.errors import InputError
from seg_uncertainty.data.resampling import is_reduction

_OTHER_PICTURE = re.compile(r"^(label|macro|overview|thumbnail)\b", re.IGNORECASE | re.MULTILINE)
_APERIO_MPP = re.compile(r"\|\s*MPP\s*=\s*([^|]+)")
_MICRONS = {"nm": 1e-3, "mm": 1e3, "cm": 1e4, "m": 1e6}
_MICRONS |= dict.fromkeys(("um", "µm", "μm", "micron", "microns", r"\u00B5m"), 1.0)  # the last is ImageJ's
_TAG_MICRONS = {2: 25_400, 3: 10_000}  # inches and centimetres
# Programs write 72 to 600 dots per inch where they know nothing.
_COARSEST_TAG = 40


def plane_of(series: Any) -> tuple[int, int]:
    return series.keyframe.imagelength, series.keyframe.imagewidth


def largest_series(file: Any) -> Any:
    return max(file.series, key=lambda series: math.prod(plane_of(series)))


def levels_of(path: Path, file: Any) -> list[Any]:
    """tifffile's series for each level, the finest first. A level that was padded is passed over."""
    main = largest_series(file)
    full = plane_of(main)
    scans = [
        series
        for series in file.series
        if series is main or (not _is_other(series) and (series.is_pyramidal or plane_of(series) == full))
    ]
    planes = math.prod(size for size, axis in zip(main.shape, main.axes, strict=True) if axis not in "YXSC")
    if len(scans) * planes > 1:
        raise InputError(
            f"{path} holds {len(scans) * planes} scans or focal planes; export each as a file of its own"
        )
    smaller = (level for level in main.levels[1:] if is_reduction(plane_of(level), full))
    return [main, *(level for level in smaller if not _is_other(level))]


def stated_mpp(file: Any, series: Any) -> tuple[float, float] | None:
    """The height and width of a pixel at full resolution, in µm."""
    page, sides = series.keyframe, []
    with suppress(ValueError, KeyError, IndexError, ZeroDivisionError, ElementTree.ParseError):
        if file.is_svs and (found := _APERIO_MPP.search(page.description)):
            sides = [float(found[1].replace(",", "."))] * 2
        elif series.kind == "ome":
            sides = _ome_sides(file.ome_metadata, plane_of(series))
        elif file.is_imagej:
            sides = [_MICRONS[file.imagej_metadata["unit"]] / dots for dots in page.resolution[::-1]]
    with suppress(KeyError, ZeroDivisionError):
        if not sides:
            sides = [_TAG_MICRONS[page.resolutionunit] / dots for dots in page.resolution[::-1]]
            sides = sides if max(sides) < _COARSEST_TAG else []
    return (sides[0], sides[1]) if sides and all(0 < side < math.inf for side in sides) else None


def check_layout(path: Path, file: Any, series: Any, *, mask: bool) -> None:
    page, kinds = series.keyframe, tifffile.PHOTOMETRIC
    plain = page.photometric in (kinds.MINISBLACK, kinds.RGB)
    decoded_to_rgb = page.photometric == kinds.YCBCR and page.compression == tifffile.COMPRESSION.JPEG
    labels = mask and page.photometric in (kinds.PALETTE, kinds.MINISWHITE)
    faults = {
        "colours that are not RGB or grey": not (plain or decoded_to_rgb or labels),
        "a tag that turns it": page.tags.valueof("Orientation", 1) != 1,
        "channels in other files": any(each.parent is not file for each in series),
    }
    for fault in filter(faults.get, faults):
        raise InputError(f"{path} is a slide with {fault}; export it as one upright, plain OME-TIFF")


def _is_other(series: Any) -> bool:
    return bool(_OTHER_PICTURE.search(f"{series.name}\n{series.keyframe.description}"))


def _ome_sides(xml: str, plane: tuple[int, int]) -> list[float]:
    images = ElementTree.fromstring(xml).findall(".//{*}Pixels")
    stated = [
        each.attrib for each in images if (int(each.attrib["SizeY"]), int(each.attrib["SizeX"])) == plane
    ]
    return [
        float(stated[0][f"PhysicalSize{axis}"]) * _MICRONS[stated[0].get(f"PhysicalSize{axis}Unit", "µm")]
        for axis in "YX"
    ]
