"""The table of annotation tools, and the files that each gets. The formats are in `data/annotations`."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from itertools import chain, groupby
from pathlib import Path

import numpy as np
from scipy import ndimage

from seg_uncertainty.core.classes import VOID, ClassTable
from seg_uncertainty.data.annotations.coco import write_coco
from seg_uncertainty.data.annotations.cvat import write_cvat, write_cvat_labels
from seg_uncertainty.data.annotations.drawings import ExportedImage, ExportedShape
from seg_uncertainty.data.annotations.geojson import ExportedPolygon, trace, write_geojson
from seg_uncertainty.data.annotations.label_studio import write_config, write_tasks
from seg_uncertainty.data.annotations.source import LABELLED, mark_name
from seg_uncertainty.handoff.pictures import IMAGES, TILES, write_picture
from seg_uncertainty.handoff.slicer import write_slicer
from seg_uncertainty.handoff.task import Task

_MARK_COLOR, _LABELLED_COLOR = (255, 0, 255), (128, 128, 128)


@dataclass(frozen=True)
class Target:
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
    write_cvat_labels(out / "cvat-labels.json", _colors(classes))
    write_cvat(out / "cvat.zip", _images(tasks, out), _colors(classes), out / IMAGES)


def _to_label_studio(tasks: Iterable[Task], classes: ClassTable, out: Path) -> None:
    write_config(out / "config.xml", _colors(classes))
    write_tasks(out / "tasks.json", _images(tasks, out), IMAGES)


def _to_coco(tasks: Iterable[Task], classes: ClassTable, out: Path) -> None:
    ids = dict(zip(classes.names, classes.ids, strict=True))
    ids[mark_name(classes)] = max(classes.ids) + 1
    write_coco(out / "coco.json", _images(tasks, out), ids)


def _to_geojson(tasks: Iterable[Task], classes: ClassTable, out: Path) -> None:
    """A file for each input, with all of its tiles."""
    for stem, tiles in groupby(tasks, lambda task: task.file_stem):
        first = next(tiles)
        polygons = chain(_polygons(first), chain.from_iterable(map(_polygons, tiles)))  # noqa: B031
        write_geojson(out / "geojson" / f"{stem}.geojson", polygons, first.geometry)


TARGETS = {
    "cvat": Target(_to_cvat, ("cvat.zip", "cvat-labels.json", IMAGES, TILES)),
    "label-studio": Target(_to_label_studio, ("tasks.json", "config.xml", IMAGES, TILES)),
    "coco": Target(_to_coco, ("coco.json", IMAGES, TILES)),
    "geojson": Target(_to_geojson, ("geojson",)),
    "slicer": Target(write_slicer, ("slicer",), axes=3),
}


def _colors(classes: ClassTable) -> dict[str, str]:
    colors = dict(zip(classes.names, classes.palette, strict=True))
    colors[mark_name(classes)] = _MARK_COLOR
    return {name: "#" + bytes(color).hex() for name, color in colors.items()}


def _images(tasks: Iterable[Task], out: Path) -> Iterator[ExportedImage]:
    """Each task's picture is written as its turn comes."""
    for task in tasks:
        height, width = task.labels.shape
        yield ExportedImage(write_picture(task, out), height, width, _shapes(task), task.chosen.reason)


def _shapes(task: Task) -> Iterator[ExportedShape]:
    for channel, inside in task.drawn():
        yield ExportedShape(task.classes[channel], inside)
    for mark in task.marks:
        yield ExportedShape(mark_name(task.classes), mark.pixels(task.labels.shape), mark.score)


def _polygons(task: Task) -> Iterator[ExportedPolygon]:
    down, across = np.divide(task.record.full_shape or task.record.shape, task.record.shape)
    transform = task.transform(task.geometry.transform if task.geometry else np.diag([across, down, 1]))
    # It tells `train` which part of the map somebody has looked at.
    if task.chosen.tile or task.geometry:
        for outline, _ in trace(task.labels != VOID, transform):
            yield ExportedPolygon(outline, LABELLED, _LABELLED_COLOR)
    for channel, inside in task.drawn():
        patches, _ = ndimage.label(inside)
        totals = np.bincount(patches[inside], task.doubt[inside])
        sizes = np.bincount(patches[inside])
        for outline, patch in trace(patches, transform):
            score = float(f"{totals[patch] / sizes[patch]:.3g}")
            yield ExportedPolygon(outline, task.classes[channel], task.classes.palette[channel], score)
    for mark in task.marks:
        for outline, _ in trace(mark.pixels(task.labels.shape), transform):
            yield ExportedPolygon(outline, mark_name(task.classes), _MARK_COLOR, mark.score, mark.note)
