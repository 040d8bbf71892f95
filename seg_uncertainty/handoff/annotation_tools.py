"""The table of annotation tools, and the files that each gets. The formats are in `data/annotations`."""

import os
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from itertools import chain, groupby
from pathlib import Path

import numpy as np
from scipy import ndimage

from seg_uncertainty.core.classes import VOID, ClassTable, Color
from seg_uncertainty.data.annotations.coco import write_coco
from seg_uncertainty.data.annotations.cvat import write_cvat, write_cvat_labels
from seg_uncertainty.data.annotations.drawings import ExportedImage, ExportedShape
from seg_uncertainty.data.annotations.geojson import ExportedPolygon, trace, write_geojson, write_qgis_style
from seg_uncertainty.data.annotations.label_studio import write_config, write_tasks
from seg_uncertainty.data.annotations.seg_nrrd import MarkupPoint, Segment, write_markups, write_seg_nrrd
from seg_uncertainty.data.annotations.source import DOUBTFUL, LABELLED, mark_name
from seg_uncertainty.data.annotations.yolo import write_yolo
from seg_uncertainty.handoff.pictures import IMAGES, TILES, write_picture
from seg_uncertainty.handoff.task import Mark, Task

_MARK_COLOR, _LABELLED_COLOR = (255, 0, 255), (128, 128, 128)


@dataclass(frozen=True)
class AnnotationTool:
    """How to hand tasks to one program.

    Attributes:
        write: Fills an empty folder. The tasks of one input come together.
        files: All that it may put there, first what the program imports.
        axes: The spatial axes of the inputs that it takes.
    """

    write: Callable[[Iterable[Task], ClassTable, Path], None]
    files: tuple[str, ...]
    axes: int = 2


def _to_cvat(tasks: Iterable[Task], classes: ClassTable, out: Path) -> None:
    write_cvat_labels(out / "cvat-labels.json", _hex_colors(classes))
    write_cvat(out / "cvat.zip", _images(tasks, out), _hex_colors(classes), out / IMAGES)


def _to_label_studio(tasks: Iterable[Task], classes: ClassTable, out: Path) -> None:
    write_config(out / "config.xml", _hex_colors(classes))
    write_tasks(out / "tasks.json", _images(tasks, out), IMAGES)


def _to_coco(tasks: Iterable[Task], classes: ClassTable, out: Path) -> None:
    ids = dict(zip(classes.names, classes.ids, strict=True))
    ids[mark_name(classes)] = max(classes.ids) + 1
    write_coco(out / "coco.json", _images(tasks, out), ids)


def _to_yolo(tasks: Iterable[Task], classes: ClassTable, out: Path) -> None:
    """Without the marks, which YOLO would learn as a class."""
    tasks = iter(tasks)
    first = next(tasks)
    names = [name for channel, name in enumerate(classes) if channel != first.background]
    write_yolo(out, (_yolo_image(task, out) for task in chain([first], tasks)), names, IMAGES)


def _yolo_image(task: Task, out: Path) -> ExportedImage:
    """YOLO goes by a picture's name less its extension, so that must tell a.jpg from an a.png."""
    [image] = _images([task], out)
    stem, suffix = os.path.splitext(image.name)
    if os.path.splitext(task.file_stem)[0] != stem:
        return image
    name = task.file_stem + suffix
    (out / IMAGES / image.name).rename(out / IMAGES / name)
    return image._replace(name=name)


def _to_geojson(tasks: Iterable[Task], classes: ClassTable, out: Path) -> None:
    """A file for each input, with all of its tiles."""
    for stem, group in groupby(tasks, lambda task: task.file_stem):
        tiles = iter(group)
        first = next(tiles)
        polygons = chain.from_iterable(map(_polygons, chain([first], tiles)))
        write_geojson(out / "geojson" / f"{stem}.geojson", polygons, first.geometry)
        if first.geometry:
            write_qgis_style(out / "geojson" / f"{stem}.qml", _colors(classes) | {LABELLED: _LABELLED_COLOR})


def _to_slicer(tasks: Iterable[Task], classes: ClassTable, out: Path) -> None:
    """For each scan a segmentation, and a list of points that leads to the marks."""
    for task in tasks:
        # Every class is a segment, so that a missed one can be painted. The value 0 is no segment's.
        values = np.zeros(len(classes) + 1, np.uint8 if max(classes.ids) < 255 else np.uint16)
        segments = []
        for channel in range(len(classes)):
            if channel != task.background:
                values[channel] = classes.ids[channel] or max(classes.ids) + 1
                layer = channel - 1 if 1 < channel <= len(task.layers) else 0
                segments.append(
                    Segment(classes[channel], layer, int(values[channel]), classes.palette[channel])
                )
        stem, affine = out / "slicer" / task.file_stem, task.geometry.placement
        write_seg_nrrd(Path(f"{stem}.seg.nrrd"), [values[labels] for labels in task.layers], segments, affine)
        points = [_point(number, mark) for number, mark in enumerate(task.marks, 1)]
        write_markups(Path(f"{stem}.mrk.json"), points, affine)


ANNOTATION_TOOLS = {
    "cvat": AnnotationTool(_to_cvat, ("cvat.zip", "cvat-labels.json", IMAGES, TILES)),
    "label-studio": AnnotationTool(_to_label_studio, ("tasks.json", "config.xml", IMAGES, TILES)),
    "coco": AnnotationTool(_to_coco, ("coco.json", IMAGES, TILES)),
    "yolo": AnnotationTool(_to_yolo, ("data.yaml", "labels", IMAGES, TILES)),
    "geojson": AnnotationTool(_to_geojson, ("geojson",)),
    "slicer": AnnotationTool(_to_slicer, ("slicer",), axes=3),
}


def _colors(classes: ClassTable) -> dict[str, Color]:
    colors = dict(zip(classes.names, classes.palette, strict=True))
    return colors | {mark_name(classes): _MARK_COLOR}


def _hex_colors(classes: ClassTable) -> dict[str, str]:
    return {name: "#" + bytes(color).hex() for name, color in _colors(classes).items()}


def _images(tasks: Iterable[Task], out: Path) -> Iterator[ExportedImage]:
    """Each task's picture is written as its turn comes."""
    for task in tasks:
        height, width = task.shape
        yield ExportedImage(write_picture(task, out), height, width, _shapes(task), task.chosen.reason)


def _shapes(task: Task) -> Iterator[ExportedShape]:
    for channel, inside in task.drawn():
        yield ExportedShape(task.classes[channel], inside)
    for mark in task.marks:
        yield ExportedShape(mark_name(task.classes), mark.pixels(task.shape), mark.score)


def _polygons(task: Task) -> Iterator[ExportedPolygon]:
    down, across = np.divide(task.record.full_shape or task.record.shape, task.record.shape)
    transform = task.transform(task.geometry.transform if task.geometry else np.diag([across, down, 1]))
    # It tells `train` which part of the map somebody has looked at.
    if task.chosen.tile or task.geometry:
        for outline, _ in trace(task.layers[0] != VOID, transform):
            yield ExportedPolygon(outline, LABELLED, _LABELLED_COLOR)
    for channel, inside in task.drawn():
        patches, _ = ndimage.label(inside)
        totals = np.bincount(patches[inside], task.doubt[inside])
        sizes = np.bincount(patches[inside])
        for outline, patch in trace(patches, transform):
            score = float(f"{totals[patch] / sizes[patch]:.3g}")
            yield ExportedPolygon(outline, task.classes[channel], task.classes.palette[channel], score)
    for mark in task.marks:
        for outline, _ in trace(mark.pixels(task.shape), transform):
            yield ExportedPolygon(outline, mark_name(task.classes), _MARK_COLOR, mark.score, mark.note)


def _point(number: int, mark: Mark) -> MarkupPoint:
    """At the mark's voxel that is nearest to its centre, which may itself lie outside."""
    voxels = np.argwhere(mark.inside)
    distances = np.square(voxels - voxels.mean(axis=0)).sum(axis=1)
    voxel = voxels[distances.argmin()] + [part.start for part in mark.at]
    description = f"{mark.note}: {len(voxels):,} voxels, score {mark.score}"
    return MarkupPoint(voxel, f"{DOUBTFUL} {number}", description)
