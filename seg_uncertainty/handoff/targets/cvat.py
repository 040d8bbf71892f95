"""CVAT's archive in the format "CVAT 1.1", with a mask for each class, and the labels of its task."""

import json
from collections.abc import Iterable
from pathlib import Path
from xml.etree.ElementTree import Element, SubElement, indent, tostring
from zipfile import ZIP_DEFLATED, ZipFile

import numpy as np

from seg_uncertainty.core.atomic import write_text
from seg_uncertainty.core.classes import ClassTable
from seg_uncertainty.data.annotations.source import DOUBTFUL
from seg_uncertainty.handoff.pictures import IMAGES, write_picture
from seg_uncertainty.handoff.runs import bounds, run_lengths
from seg_uncertainty.handoff.task import MARK_COLOR, Task, palette

ARCHIVE, LABELS = "cvat.zip", "cvat-labels.json"


def write(tasks: Iterable[Task], classes: ClassTable, out: Path) -> None:
    colors = palette(classes) | {DOUBTFUL: MARK_COLOR}
    labels = [{"name": name, "color": color, "type": "any"} for name, color in colors.items()]
    write_text(out / LABELS, json.dumps([label | {"attributes": []} for label in labels], indent=2))
    root = Element("annotations")
    SubElement(root, "version").text = "1.1"
    listing = SubElement(SubElement(SubElement(root, "meta"), "task"), "labels")
    for label in labels:
        element = SubElement(listing, "label")
        for key, value in label.items():
            SubElement(element, key).text = value
    images = {(name := write_picture(task, out)): _image(task, name) for task in tasks}
    with ZipFile(out / ARCHIVE, "w") as archive:
        # Where a name does not match, CVAT goes by the number, and it numbers a task's frames by name.
        for number, name in enumerate(sorted(images)):
            images[name].set("id", str(number))
            root.append(images[name])
            archive.write(out / IMAGES / name, f"{IMAGES}/{name}")
        indent(root)
        archive.writestr("annotations.xml", tostring(root, "utf-8", xml_declaration=True), ZIP_DEFLATED)


def _image(task: Task, name: str) -> Element:
    height, width = task.labels.shape
    image = Element("image", name=name, width=str(width), height=str(height))
    image.extend(_mask(task.classes[channel], inside, 0) for channel, inside in task.drawn())
    image.extend(_mask(DOUBTFUL, mark.pixels(task.labels.shape), 1) for mark in task.marks)
    return image


def _mask(label: str, inside: np.ndarray, layer: int) -> Element:
    left, top, width, height = bounds(inside)
    runs = run_lengths(inside[top : top + height, left : left + width])
    numbers = {"left": left, "top": top, "width": width, "height": height, "z_order": layer, "occluded": 0}
    text = {key: str(number) for key, number in numbers.items()}
    return Element("mask", text, label=label, source="auto", rle=", ".join(map(str, runs)))
