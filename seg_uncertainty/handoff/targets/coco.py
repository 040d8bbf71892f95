"""COCO's instances, as run lengths: its polygons cannot hold a hole."""

import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np

from seg_uncertainty.core.atomic import write_text
from seg_uncertainty.core.classes import ClassTable
from seg_uncertainty.data.annotations.source import DOUBTFUL
from seg_uncertainty.handoff.pictures import write_picture
from seg_uncertainty.handoff.runs import bounds, run_lengths
from seg_uncertainty.handoff.task import Task

FILE = "coco.json"


def write(tasks: Iterable[Task], classes: ClassTable, out: Path) -> None:
    names = dict(zip(classes.ids, classes, strict=True)) | {(marks := max(classes.ids) + 1): DOUBTFUL}
    images, shapes = [], []
    for id, task in enumerate(tasks, 1):
        height, width = shape = task.labels.shape
        images.append({"id": id, "file_name": write_picture(task, out), "width": width, "height": height})
        shapes += [_shape(id, classes.ids[channel], inside) for channel, inside in task.drawn()]
        shapes += [_shape(id, marks, mark.pixels(shape)) | {"score": mark.score} for mark in task.marks]
    document = {
        "info": {"description": "Labels to correct, from seg-uncertainty"},
        "licenses": [],
        "categories": [{"id": id, "name": name, "supercategory": ""} for id, name in names.items()],
        "images": images,
        "annotations": [{"id": id, **shape} for id, shape in enumerate(shapes, 1)],
    }
    write_text(out / FILE, json.dumps(document, separators=(",", ":")) + "\n")


def _shape(image: int, category: int, inside: np.ndarray) -> dict[str, Any]:
    return {
        "image_id": image,
        "category_id": category,
        "iscrowd": 0,
        "area": int(inside.sum()),
        "bbox": bounds(inside),
        "segmentation": {"size": inside.shape, "counts": run_lengths(inside.T).tolist()},
    }
