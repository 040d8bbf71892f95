"""The pictures of one input: its overlay, and the layers that the report stacks."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from seg_uncertainty.core.classes import VOID, ClassTable
from seg_uncertainty.drawing.color_bar import MIN_WIDTH, color_bar
from seg_uncertainty.drawing.flat_view import THUMBNAIL_SIDE, FlatView, fit, resize
from seg_uncertainty.drawing.overlay import blend, paint
from seg_uncertainty.drawing.scales import DEFAULT_SCALES, Scale, color_table
from seg_uncertainty.results.fields import Fields
from seg_uncertainty.results.folder import ResultFolder
from seg_uncertainty.results.picture import write_image, write_paletted

_WRONG = np.array([[0, 0, 0, 0], [255, 32, 32, 255]], np.uint8)


@dataclass(frozen=True)
class Look:
    """The map that overlays show, its scale, and the colormap of every map."""

    map: str
    scale: Scale
    colormap: str

    def scale_of(self, map: str) -> Scale:
        return self.scale if map == self.map else DEFAULT_SCALES[map]


def draw_heatmaps(
    folder: ResultFolder,
    name: str,
    sheet: FlatView,
    picture: np.ndarray,
    maps: Mapping[str, np.ndarray],
    look: Look,
) -> None:
    """Everything that depends on the look. `picture` is the flattened backdrop."""
    for map, values in maps.items():
        levels = look.scale_of(map).levels(sheet.flatten(values, np.nan))
        colors = resize(paint(levels, color_table(look.colormap)), sheet.preview_size)
        write_image(folder.preview(name, map), sheet.number(colors))
        if map == look.map:
            blended = resize(blend(picture, levels, look.colormap), sheet.overlay_size)
            thumbnail = resize(blended, fit(sheet.overlay_size, THUMBNAIL_SIDE))
            write_image(folder.preview(name, "thumbnail"), thumbnail)
            write_image(folder.overlay(name), _with_bar(sheet.number(blended), look))


def draw_layers(
    folder: ResultFolder, name: str, sheet: FlatView, picture: np.ndarray, fields: Fields, classes: ClassTable
) -> None:
    """The image, the labels, and with a mask the truth and the errors."""
    write_image(folder.preview(name, "image"), sheet.number(resize(picture, sheet.preview_size).copy()))
    # The first entry is for VOID, and is transparent.
    palette = np.array([(0, 0, 0, 0), *((*color, 255) for color in classes.palette)], np.uint8)
    layers = {"labels": fields.labels} | ({} if fields.target is None else {"truth": fields.target})
    for layer, labels in layers.items():
        layers[layer] = resize(sheet.flatten(labels, VOID), sheet.preview_size, average=False)
        indices = layers[layer] - VOID
        if len(palette) <= 256:
            write_paletted(folder.preview(name, layer), indices.astype(np.uint8), palette)
        else:
            write_image(folder.preview(name, layer), palette[indices])
    if "truth" in layers:
        labels, truth = layers.values()
        wrong = (labels != truth) & (labels != VOID) & (truth != VOID)
        write_paletted(folder.preview(name, "errors"), wrong.view(np.uint8), _WRONG)


def _with_bar(picture: np.ndarray, look: Look) -> np.ndarray:
    height, width = picture.shape[:2]
    # A bar as wide as a long, thin image would dwarf it.
    bar = color_bar(look.scale, look.colormap, max(MIN_WIDTH, min(width, 4 * height)))
    result = np.full((height + len(bar), max(width, bar.shape[1]), 3), 255, np.uint8)
    result[:height, :width] = picture
    result[height:, : bar.shape[1]] = bar
    return result
