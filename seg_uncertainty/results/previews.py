"""The pictures of one input: its overlay, and the layers that the report stacks."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from seg_uncertainty.core.classes import VOID, ClassTable
from seg_uncertainty.core.errors import InputError
from seg_uncertainty.core.options.results import StyleOptions
from seg_uncertainty.data.formats import open_image
from seg_uncertainty.data.formats.source import ImageSource, shown_bands
from seg_uncertainty.data.picture_files import write_image, write_paletted
from seg_uncertainty.drawing.flat_view import THUMBNAIL_SIDE, FlatView, SliceStack, fit, resize
from seg_uncertainty.drawing.overlay import backdrop, blend, paint
from seg_uncertainty.drawing.scales import MIN_WIDTH, Scale, color_bar, color_table
from seg_uncertainty.results.class_layers import write_class_grids, write_class_pictures
from seg_uncertainty.results.fields import RASTER_SIDE, Fields
from seg_uncertainty.results.folder import ResultFolder
from seg_uncertainty.results.state import Record, fingerprint


@dataclass(frozen=True)
class Look:
    """The map that overlays show, its scale, and the colormap of every map."""

    map: str
    scale: Scale
    colormap: str

    @classmethod
    def of(cls, style: StyleOptions) -> "Look":
        """As far as it is known before the maps are."""
        scale = Scale.of(style.map)
        fixed = style.limits is None or style.limits == "auto"
        return cls(style.map, scale if fixed else scale.with_limits(style.limits), style.colormap)

    def scale_of(self, map: str) -> Scale:
        return self.scale if map == self.map else Scale.of(map)

    def over(self, picture: np.ndarray, view: FlatView, values: np.ndarray) -> np.ndarray:
        """The values of its map over the flattened backdrop."""
        levels = self.scale.levels(view.flatten(values, np.nan))
        return resize(blend(picture, levels, self.colormap), view.overlay_size)


def style_record(style: StyleOptions) -> dict[str, Any]:
    limits = list(style.limits) if isinstance(style.limits, tuple) else style.limits
    return {"map": style.map, "colormap": style.colormap, "limits": limits}


def describe_look(
    folder: ResultFolder, style: StyleOptions, look: Look, maps: Sequence[str]
) -> dict[str, Any]:
    """Draw each map's colour bar, and return what run.json says of the look."""
    for map in maps:
        write_image(folder.color_bar(map), color_bar(look.scale_of(map), look.colormap, 480))
    return {"style": style_record(style), "scales": {map: asdict(look.scale_of(map)) for map in maps}}


def flat_backdrop(source: ImageSource, view: FlatView) -> np.ndarray:
    """The input as 8-bit RGB, at the view's flat size."""
    pixels, valid = source.reduced(RASTER_SIDE) if source.windowed else source.read()
    if not source.windowed and (source.bands or view.slices):
        pixels = pixels[..., shown_bands(source)]
    if not view.slices:
        return resize(backdrop(pixels, valid), view.flat_size)
    known = view.flatten(np.broadcast_to(True, source.shape) if valid is None else valid, False)
    return backdrop(view.flatten(pixels, 0), known, stretch=True)


def saved_backdrop(
    folder: ResultFolder, record: Record, view: FlatView, run: Mapping[str, Any]
) -> np.ndarray:
    """From the input while it is still there and unchanged, and otherwise from its preview."""
    if record.image and fingerprint(Path(record.image[0])) == record.image:
        with (
            suppress(InputError, OSError),
            open_image(Path(record.image[0]), mpp=run["identity"].get("mpp")) as source,
        ):
            source.fill, source.bands = (
                run["identity"].get("no_data"),
                tuple(run["identity"].get("bands") or ()),
            )
            return flat_backdrop(source, view)
    path = folder.preview(record.name, "image")
    try:
        with Image.open(path) as preview:
            return resize(np.asarray(preview.convert("RGB")), view.flat_size)
    except OSError as error:
        raise InputError(f"neither {record.file} nor {path} can be read; run predict again") from error


def draw_heatmaps(
    folder: ResultFolder,
    name: str,
    view: FlatView,
    picture: np.ndarray,
    maps: Mapping[str, np.ndarray],
    look: Look,
) -> None:
    """Everything that depends on the look. `picture` is the flattened backdrop."""
    for map, values in maps.items():
        levels = look.scale_of(map).levels(view.flatten(values, np.nan))
        colors = resize(paint(levels, color_table(look.colormap)), view.preview_size)
        write_image(folder.preview(name, map), view.number(colors))
        # Release 0.1 drew no slices to lay these over.
        if view.slices and folder.class_grids(name).is_file():
            stack = SliceStack(view)
            for number, strip in enumerate(stack.strips(stack.slices(values))):
                levels = look.scale_of(map).levels(np.concatenate(strip))
                write_paletted(folder.strip(name, number, map), levels, color_table(look.colormap))
    blended = look.over(picture, view, maps[look.map])
    write_image(folder.preview(name, "thumbnail"), resize(blended, fit(view.overlay_size, THUMBNAIL_SIDE)))
    write_image(folder.overlay(name), with_color_bar(view.number(blended), look))


def draw_layers(
    folder: ResultFolder, name: str, view: FlatView, picture: np.ndarray, fields: Fields, classes: ClassTable
) -> None:
    """The image, the labels, any suggestions, and with a mask the truth and the errors."""
    write_image(folder.preview(name, "image"), view.number(resize(picture, view.preview_size).copy()))
    present = {"labels": fields.labels, "truth": fields.target, "suggestions": fields.suggested}
    layers = {layer: labels for layer, labels in present.items() if labels is not None}
    flat = {
        layer: resize(view.flatten(labels, VOID), view.preview_size, average=False)
        for layer, labels in layers.items()
    }
    write_class_pictures(flat, classes, partial(folder.preview, name))
    if view.slices:
        stack = SliceStack(view)
        grids = {layer: stack.slices(labels) for layer, labels in layers.items()}
        for number, strips in enumerate(zip(*map(stack.strips, grids.values()), strict=True)):
            tall = dict(zip(grids, map(np.concatenate, strips), strict=True))
            write_class_pictures(tall, classes, partial(folder.strip, name, number))
    else:
        grids = {layer: labels[None] for layer, labels in flat.items()}
    write_class_grids(folder.class_grids(name), grids, classes)


def draw_slices(folder: ResultFolder, name: str, view: FlatView, source: ImageSource) -> None:
    """A volume's own slices, all on one grey scale."""
    (voxels, valid), stack = source.read(), SliceStack(view)
    shown = stack.slices(voxels)[..., shown_bands(source)]
    picture = backdrop(shown, None if valid is None else stack.slices(valid), stretch=True)
    for number, strip in enumerate(stack.strips(picture if shown.shape[-1] > 1 else picture[..., 0])):
        write_image(folder.strip(name, number, "image"), np.concatenate(strip))


def with_color_bar(picture: np.ndarray, look: Look) -> np.ndarray:
    height, width = picture.shape[:2]
    # A bar as wide as a long, thin image would dwarf it.
    bar = color_bar(look.scale, look.colormap, max(MIN_WIDTH, min(width, 4 * height)))
    result = np.full((height + len(bar), max(width, bar.shape[1]), 3), 255, np.uint8)
    result[:height, :width] = picture
    result[height:, : bar.shape[1]] = bar
    return result
