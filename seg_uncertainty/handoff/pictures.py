"""The images for the programs that show them in a browser, and the tiles to train on afterwards."""

import io
import re
from pathlib import Path
from typing import Any

import numpy as np
import tifffile

from seg_uncertainty.core.atomic import write_bytes
from seg_uncertainty.core.errors import InputError, import_extra
from seg_uncertainty.data.formats.picture import write_image
from seg_uncertainty.data.formats.source import ImageSource, shown_bands
from seg_uncertainty.drawing.overlay import backdrop
from seg_uncertainty.handoff.task import Task

IMAGES, TILES = "images", "tiles"
_NOT_IN_XML = re.compile(r"[\x00-\x1f\ud800-\udfff\ufffe\uffff]")


def write_picture(task: Task, out: Path) -> str:
    """As upright 8-bit RGB, which every program shows alike. Returns its path below IMAGES."""
    stem = task.record.name
    if _NOT_IN_XML.search(stem):
        raise InputError(f"{task.record.file!r} has a character that no export can hold; rename the input")
    with task.image() as source:
        pixels, valid = source.read(task.window)
        # A small slide is one tile, since shapes on its picture do not fit it at full resolution.
        if task.chosen.tile or task.record.full_shape:
            stem += f"_x{task.window[1].start}_y{task.window[0].start}"
            write_bytes(out / TILES / f"{stem}.tif", _tiff(task, source, pixels, valid))
        suffix = ".jpg" if source.lossy else ".png"
        shown = pixels[..., shown_bands(source)] if source.bands else pixels
    # A name keeps its extension where another input differs only in that.
    whole = Path(stem).name == Path(task.record.file).name
    name = stem if whole and stem.lower().endswith(suffix) else stem + suffix
    if (out / IMAGES / name).exists():
        raise InputError(f"{task.record.file} and another input would both be exported as {name}; rename one")
    write_image(out / IMAGES / name, backdrop(shown, valid))
    return name


def _tiff(task: Task, source: ImageSource, pixels: np.ndarray, valid: np.ndarray | None) -> bytes:
    """All bands as they are stored, with a slide's resolution, or a GeoTIFF's place, gaps and scale."""
    height, width, count = pixels.shape
    rgb = count == 3 and pixels.dtype == np.uint8
    layout: dict[str, Any] = {"photometric": "rgb" if rgb else "minisblack"}
    if task.geometry is None:
        if sides := source.sides:
            layout |= {"resolution": (1e4 / sides[1], 1e4 / sides[0]), "resolutionunit": "centimeter"}
        if count > 1:
            layout["planarconfig"] = "contig"
        content = io.BytesIO()
        tifffile.imwrite(content, pixels if count > 1 else pixels[..., 0], **layout)
        return content.getvalue()
    rasterio = import_extra("rasterio", "geo")
    transform = rasterio.Affine(*task.transform(task.geometry.transform))
    layout |= {"crs": task.geometry.crs, "transform": transform, "compress": "deflate"}
    with rasterio.Env(GDAL_TIFF_INTERNAL_MASK=True), rasterio.MemoryFile() as memory:
        with memory.open("GTiff", width, height, count, dtype=pixels.dtype, **layout) as tiff:
            tiff.write(np.moveaxis(pixels, -1, 0))
            if source.scaling:
                tiff.scales, tiff.offsets = source.scaling.scale.tolist(), source.scaling.offset.tolist()
            if valid is not None:
                tiff.write_mask(valid)
        return memory.read()
