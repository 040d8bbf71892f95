"""The look of a result folder, and drawing its pictures again from the saved maps."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image
from tqdm import tqdm

from seg_uncertainty.core.console import note
from seg_uncertainty.core.errors import InputError
from seg_uncertainty.core.settings.heatmaps import StyleSettings
from seg_uncertainty.data.formats.raster_writer import read_raster_maps
from seg_uncertainty.data.images import Window, open_image
from seg_uncertainty.drawing.color_bar import color_bar
from seg_uncertainty.drawing.flat_view import FlatView, resize
from seg_uncertainty.drawing.scales import default_scale, fitted_scale
from seg_uncertainty.results.fields import FieldCollector, step_for
from seg_uncertainty.results.folder import ResultFolder
from seg_uncertainty.results.image_writer import flat_backdrop
from seg_uncertainty.results.picture import read_picture_maps, write_image
from seg_uncertainty.results.previews import Look, draw_heatmaps
from seg_uncertainty.results.state import ARCHIVE_ERRORS, Record, drawable_records, fingerprint
from seg_uncertainty.results.volume import read_volume_maps

_READERS = {"picture": read_picture_maps, "raster": read_raster_maps, "volume": read_volume_maps}


def check_map(map: str, present: list[str]) -> None:
    if map not in present:
        needs = {"aleatoric": "a network with a data-noise head", "set_size": "a calibration with a --risk"}
        raise InputError(
            f"these results have no {map} map, which needs {needs.get(map, 'a --calibration')}; "
            f"choose --map from {', '.join(present)}"
        )


def fixed_look(style: StyleSettings) -> Look:
    """The look, as far as it is known before the maps are."""
    scale = default_scale(style.map)
    if style.limits is not None and style.limits != "auto":
        scale = scale.with_limits(style.limits)
    return Look(style.map, scale, style.colormap)


def style_record(style: StyleSettings) -> dict[str, Any]:
    limits = style.limits if style.limits is None or style.limits == "auto" else list(style.limits)
    return {"map": style.map, "colormap": style.colormap, "limits": limits}


def describe_look(
    folder: ResultFolder, style: StyleSettings, look: Look, maps: Sequence[str]
) -> dict[str, Any]:
    """Draw each map's colour bar, and return what run.json says of the look."""
    for map in maps:
        write_image(folder.color_bar(map), color_bar(look.scale_of(map), look.colormap, 480))
    return {"style": style_record(style), "scales": {map: asdict(look.scale_of(map)) for map in maps}}


def redraw(folder: ResultFolder, style: StyleSettings) -> tuple[Look, int, int]:
    """Draw every finished input again. Returns the look, and how many were drawn and how many failed."""
    look, drawn, failed = fixed_look(style), 0, 0
    if style.limits == "auto":
        look = Look(style.map, fitted_scale(style.map, _all_values(folder, style.map)), style.colormap)
    total = len(folder.names(done=True)) or None
    for name, record in tqdm(drawable_records(folder), "overlays", total, leave=False, disable=None):
        try:
            if record is None:
                raise InputError(f"{folder.state(name)} is damaged; run predict again to restore it")
            collector = FieldCollector(record.shape, step_for(record.kind, record.shape))
            for window, maps in _saved_maps(folder, record):
                collector.add(window, maps)
            sheet = FlatView(**record.sheet)
            picture = _backdrop(folder, record, sheet)
        except InputError as error:
            note(f"error: {error}")
            failed += 1
            # It is on the old scale. Without it, a resumed run also does this input again.
            folder.overlay(name).unlink(missing_ok=True)
        else:
            draw_heatmaps(folder, name, sheet, picture, collector.fields().maps, look)
            drawn += 1
    return look, drawn, failed


def finished_records(folder: ResultFolder) -> Iterator[Record]:
    return (record for _, record in drawable_records(folder) if record)


def _all_values(folder: ResultFolder, map: str) -> Iterator[np.ndarray]:
    for record in finished_records(folder):
        with suppress(InputError):  # reported when its turn comes to be drawn
            yield from (maps[map] for _, maps in _saved_maps(folder, record))


def _saved_maps(folder: ResultFolder, record: Record) -> Iterator[tuple[Window, dict[str, np.ndarray]]]:
    try:
        for window, block in _READERS[record.kind](folder, record.name, record.maps):
            shape = np.broadcast_to(0, record.shape)[window].shape
            if any(values.shape != shape for values in block.values()):
                raise ValueError("not the input's size")
            yield window, block
    except InputError:
        raise
    except ARCHIVE_ERRORS as error:
        path = folder.maps(record.name, record.kind, "*")
        raise InputError(f"{path} is missing or damaged; run predict again to restore it") from error


def _backdrop(folder: ResultFolder, record: Record, sheet: FlatView) -> np.ndarray:
    """From the input while it is still there and unchanged, and otherwise from its preview."""
    if record.image and fingerprint(Path(record.image[0])) == record.image:
        with suppress(InputError, OSError), open_image(Path(record.image[0])) as source:
            return flat_backdrop(source, sheet)
    path = folder.preview(record.name, "image")
    try:
        with Image.open(path) as preview:
            return resize(np.asarray(preview.convert("RGB")), sheet.flat_size)
    except OSError as error:
        raise InputError(f"neither {record.file} nor {path} can be read; run predict again") from error
