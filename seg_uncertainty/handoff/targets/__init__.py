"""The table of annotation tools. Each has a file of its own, and a word in the setting `to`."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path

from seg_uncertainty.core.classes import ClassTable
from seg_uncertainty.handoff.pictures import IMAGES, TILES
from seg_uncertainty.handoff.targets import coco, cvat, geojson, label_studio, slicer
from seg_uncertainty.handoff.task import Task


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


TARGETS = {
    "cvat": Target(cvat.write, (cvat.ARCHIVE, cvat.LABELS, IMAGES, TILES)),
    "label-studio": Target(label_studio.write, (label_studio.TASKS, label_studio.CONFIG, IMAGES, TILES)),
    "coco": Target(coco.write, (coco.FILE, IMAGES, TILES)),
    "geojson": Target(geojson.write, (geojson.FOLDER,)),
    "slicer": Target(slicer.write, (slicer.FOLDER,), axes=3),
}
