"""Label Studio's tasks, with our labels as a prediction in brush strokes, and their labelling config."""

import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any
from urllib.parse import quote
from xml.etree.ElementTree import Element, SubElement, indent, tostring

import numpy as np

from seg_uncertainty.core.atomic import write_text
from seg_uncertainty.core.classes import ClassTable
from seg_uncertainty.data.annotations.source import DOUBTFUL
from seg_uncertainty.handoff.pictures import IMAGES, write_picture
from seg_uncertainty.handoff.runs import run_lengths
from seg_uncertainty.handoff.task import MARK_COLOR, Task, palette

TASKS, CONFIG = "tasks.json", "config.xml"
_LONGEST_RUN = 2**16


def write(tasks: Iterable[Task], classes: ClassTable, out: Path) -> None:
    view = Element("View")
    SubElement(view, "Image", name="image", value="$image", zoom="true", zoomControl="true")
    brush = SubElement(view, "BrushLabels", name="labels", toName="image")
    for name, color in (palette(classes) | {DOUBTFUL: MARK_COLOR}).items():
        SubElement(brush, "Label", value=name, background=color)
    indent(view)
    write_text(out / CONFIG, tostring(view, "unicode") + "\n")
    with (out / TASKS).open("w", encoding="ascii") as file:
        for number, task in enumerate(tasks):
            file.write((",\n" if number else "[") + json.dumps(_task(task, out), separators=(",", ":")))
        file.write("]\n")


def _task(task: Task, out: Path) -> dict[str, Any]:
    url = "/data/local-files/?d=" + quote(f"{IMAGES}/{write_picture(task, out)}")
    regions = [_region(task.classes[channel], inside) for channel, inside in task.drawn()]
    regions += [
        _region(DOUBTFUL, mark.pixels(task.labels.shape)) | {"score": mark.score} for mark in task.marks
    ]
    result = [{"id": f"region{number}", **region} for number, region in enumerate(regions)]
    prediction = {"model_version": "seg-uncertainty", "result": result}
    return {"data": {"image": url, "reason": task.chosen.reason}, "predictions": [prediction]}


def _region(label: str, inside: np.ndarray) -> dict[str, Any]:
    return {
        "type": "brushlabels",
        "from_name": "labels",
        "to_name": "image",
        "original_height": inside.shape[0],
        "original_width": inside.shape[1],
        "image_rotation": 0,
        "value": {"format": "rle", "rle": brush_rle(inside), "brushlabels": [label]},
    }


def brush_rle(inside: np.ndarray) -> list[int]:
    """The bytes of a stream of bits that codes an RGBA picture."""
    runs = 4 * run_lengths(inside)
    pieces = -(-runs // _LONGEST_RUN)
    lengths = np.full(pieces.sum(), _LONGEST_RUN)
    lengths[pieces.cumsum()[runs > 0] - 1] = (runs[runs > 0] - 1) % _LONGEST_RUN + 1
    values = np.repeat(np.arange(len(runs)) % 2 * 255, pieces)
    # Each run is a 1, the choice of the fourth width, its length less one, and its value.
    words = (0b111 << 24 | (lengths - 1) << 8 | values).astype(">u4")
    bits = np.unpackbits(words.view(np.uint8)).reshape(-1, 32)[:, 5:]
    # The count of values; and, each less one, the width of a value and the four widths of a length.
    header = f"{4 * inside.size:032b}{7:05b}{2:04b}{3:04b}{7:04b}{15:04b}"
    return np.packbits(np.concatenate([list(map(int, header)), bits.ravel()])).tolist()
