"""The pictures of a result folder: each input's overlay, and the layers that the page stacks."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

import numpy as np

from seg_uncertainty.core.classes import VOID, ClassTable
from seg_uncertainty.core.console import note, progress_bar
from seg_uncertainty.core.errors import InputError
from seg_uncertainty.core.job import Fingerprint
from seg_uncertainty.core.maps import LABELS
from seg_uncertainty.core.options.results import StyleOptions
from seg_uncertainty.data.formats.picture import write_image, write_paletted
from seg_uncertainty.data.formats.source import ImageSource, shown_bands
from seg_uncertainty.drawing.flat_view import THUMBNAIL_SIDE, FlatView, SliceStack, fit, resize
from seg_uncertainty.drawing.overlay import backdrop, paint
from seg_uncertainty.drawing.scales import Scale, color_bar, color_table, fitted_scale
from seg_uncertainty.report.grids import write_class_grids, write_unit_grids
from seg_uncertainty.results.fields import Fields, flat_backdrop
from seg_uncertainty.results.folder import ResultFolder, content_of
from seg_uncertainty.results.reader import Results
from seg_uncertainty.results.records import RunRecord, StyleRecord

_WRONG = np.array([[0, 0, 0, 0], [255, 32, 32, 255]], np.uint8)
_COLOR_BAR_WIDTH = 480
# Of the JPEG previews.
_IMAGE_QUALITY, _MAP_QUALITY = 75, 70


def with_style(run: RunRecord, options: StyleOptions, earlier: RunRecord | None = None) -> RunRecord:
    """The run with this style and its scales. Limits of `auto` are fitted later, by `redraw`.

    A folder keeps the fixed scales of its `earlier` run, so that its pictures still compare.
    """
    maps = run.maps
    shown = options.shown_map(maps) if maps else LABELS
    scales = {name: Scale.of_kind(run.map_kind(name), len(run.classes)) for name in maps}
    if earlier is not None:
        with_own_limits = earlier.style.map if earlier.style.limits else None
        for name in (scales.keys() & earlier.scales.keys()) - {with_own_limits}:
            scales[name] = earlier.scales[name]
    if maps and isinstance(options.limits, tuple):
        scales[shown] = scales[shown].with_limits(options.limits)
    style = StyleRecord.model_validate(
        {"map": shown, "colormap": options.colormap, "limits": options.limits, "opacity": options.opacity}
    )
    return run.replace(style=style, scales=scales)


def draw_color_bars(folder: ResultFolder, run: RunRecord) -> None:
    for map in run.maps:
        write_image(folder.color_bar(map), color_bar(run.scales[map], run.style.colormap, _COLOR_BAR_WIDTH))


def draw_input(
    folder: ResultFolder, name: str, view: FlatView, source: ImageSource, fields: Fields, run: RunRecord
) -> Fingerprint:
    """Draw all the pictures of one input. Returns the overlay's content."""
    picture = flat_backdrop(source, view)
    preview = view.number(resize(picture, view.preview_size).copy())
    write_image(folder.preview(name, "image"), preview, _IMAGE_QUALITY)
    _draw_classes(folder, name, view, fields, run.class_table)
    if view.slices:
        _draw_slices(folder, name, view, source)
    return _draw_maps(folder, name, view, picture, fields, run)


@dataclass
class Redrawn:
    """The run with its final scales, each new overlay by its input's name, and those that were not drawn."""

    run: RunRecord
    overlays: dict[str, Fingerprint] = field(default_factory=dict)
    stale: list[str] = field(default_factory=list)


def redraw(results: Results, run: RunRecord) -> Redrawn:
    """Draw every stored input again from its saved maps, in the style of `run`.

    The pictures of one that cannot be drawn stay, since they may be all that is left of it.
    """
    folder, shown = results.folder, run.style.map
    if run.maps and run.style.limits == "auto":
        scale = fitted_scale(run.scales[shown], _all_values(results, shown))
        run = run.replace(scales=run.scales | {shown: scale})
    redrawn = Redrawn(run)
    for name in progress_bar(results.stored_names(), desc="overlays"):
        try:
            record = results.record(name)
            fields = results.fields(record, record.maps, labels=not record.maps)
            picture = results.backdrop(record)
        except InputError as error:
            note(f"error: {error}")
            redrawn.stale.append(name)
            continue
        redrawn.overlays[name] = _draw_maps(
            folder, name, record.view, picture, fields, run.replace(maps=record.maps)
        )
        if folder.read_record(name):
            folder.update_record(record.replace(overlay=redrawn.overlays[name]))
    return redrawn


def _all_values(results: Results, map: str) -> Iterator[np.ndarray]:
    for name in results.stored_names():
        with suppress(InputError):  # reported when its turn comes to be drawn
            for _, block in results.map_blocks(results.record(name), [map]):
                yield block[map]


def _draw_maps(
    folder: ResultFolder,
    name: str,
    view: FlatView,
    picture: np.ndarray,
    fields: Fields,
    run: RunRecord,
) -> Fingerprint:
    """Everything that depends on the style. `picture` is the flattened backdrop."""
    style = run.overlay_style()
    colors = color_table(style.colormap)
    has_slices = bool(view.slices) and folder.class_grids(name).is_file()
    for map in run.maps:
        scale, values = style.scales[map], fields.maps[map]
        painted = paint(scale.levels(view.flatten(values, np.nan)), colors)
        write_image(folder.preview(name, map), view.number(resize(painted, view.preview_size)), _MAP_QUALITY)
        if has_slices:
            stack = SliceStack(view)
            for number, strip in enumerate(stack.strips(stack.slices(values))):
                write_paletted(folder.strip(name, number, map), scale.levels(np.concatenate(strip)), colors)
    blended = style.blend(picture, view, fields.maps[style.map] if run.maps else fields.labels)
    thumbnail = resize(blended, fit(view.overlay_size, THUMBNAIL_SIDE))
    write_image(folder.preview(name, "thumbnail"), thumbnail, _MAP_QUALITY)
    write_image(folder.overlay(name), style.above_color_bar(view.number(blended)))
    return content_of(folder.overlay(name))


def _draw_slices(folder: ResultFolder, name: str, view: FlatView, source: ImageSource) -> None:
    """A volume's own slices, all on one grey scale. A CT also keeps its values, for other windows."""
    voxels, valid = source.read()
    stack = SliceStack(view)
    shown = stack.slices(voxels)[..., shown_bands(source)]
    known = None if valid is None else stack.slices(valid)
    picture = backdrop(shown, known, stretch=True, limits=view.limits)
    for number, strip in enumerate(stack.strips(picture if shown.shape[-1] > 1 else picture[..., 0])):
        write_image(folder.strip(name, number, "image"), np.concatenate(strip))
    if view.window:
        for number, strip in enumerate(stack.strips(shown[..., 0])):
            write_unit_grids(folder.strip_units(name, number), strip)


def _draw_classes(
    folder: ResultFolder, name: str, view: FlatView, fields: Fields, classes: ClassTable
) -> None:
    """The labels, any suggestions, and with a mask the truth and the errors."""
    present = {"labels": fields.labels, "truth": fields.target, "suggestions": fields.suggested}
    layers = {layer: labels for layer, labels in present.items() if labels is not None}
    flat = {
        layer: resize(view.flatten(labels, VOID), view.preview_size, average=False)
        for layer, labels in layers.items()
    }
    _write_class_pictures(flat, classes, partial(folder.preview, name))
    if view.slices:
        stack = SliceStack(view)
        grids = {layer: stack.slices(labels) for layer, labels in layers.items()}
        for number, strips in enumerate(zip(*map(stack.strips, grids.values()), strict=True)):
            tall = dict(zip(grids, map(np.concatenate, strips), strict=True))
            _write_class_pictures(tall, classes, partial(folder.strip, name, number))
    else:
        grids = {layer: labels[None] for layer, labels in flat.items()}
    write_class_grids(folder.class_grids(name), grids, classes)


def _write_class_pictures(
    layers: Mapping[str, np.ndarray], classes: ClassTable, path_of: Callable[[str], Path]
) -> None:
    """Each `(height, width)` layer, and with the truth among them the errors."""
    # The first entry is for VOID, and is transparent.
    palette = np.array([(0, 0, 0, 0), *((*color, 255) for color in classes.palette)], np.uint8)
    for layer, labels in layers.items():
        if len(palette) <= 256:
            write_paletted(path_of(layer), (labels - VOID).astype(np.uint8), palette)
        else:
            write_image(path_of(layer), palette[labels - VOID])
    if "truth" in layers:
        labels, truth = layers["labels"], layers["truth"]
        wrong = (labels != truth) & (labels != VOID) & (truth != VOID)
        write_paletted(path_of("errors"), wrong.view(np.uint8), _WRONG)
