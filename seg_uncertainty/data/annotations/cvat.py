"""The XML of "CVAT for images 1.1", alone or in its zip.

Polygons, masks, boxes and ellipses are read. Masks are written.
"""

import json
import zipfile
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from pathlib import Path
from typing import Self
from xml.etree import ElementTree
from xml.etree.ElementTree import Element, SubElement

import numpy as np

from seg_uncertainty.core.atomic import write_text
from seg_uncertainty.core.errors import InputError
from seg_uncertainty.data.annotations.areas import (
    Area,
    as_points,
    bounding_box,
    ellipse,
    polygon,
    rectangle,
    run_lengths,
    runs,
)
from seg_uncertainty.data.annotations.drawings import DrawingFile, ExportedImage, ExportedShape, Shape
from seg_uncertainty.data.annotations.source import UnidentifiedFile, is_mark, read_limited

_MEMBER = "annotations.xml"
_WITHOUT_AREA = ("tag", "points", "polyline", "skeleton", "cuboid")
# The `source` of a shape that was uploaded or that a model made. An edit changes it.
_UNEDITED = ("file", "auto")
# CVAT keeps a shape's group, so this tells our masks from those that a person adds.
_OUR_GROUP = "1"


class Cvat(DrawingFile):
    title, extensions = "CVAT", (".xml", ".zip")

    @classmethod
    def open(cls, file: UnidentifiedFile) -> Self | None:
        text = _read_xml(file.path)
        if text is None or b"<annotations" not in text[: 2**12]:
            return None
        return cls(file.path, ElementTree.fromstring(text, ElementTree.XMLParser(target=_WithoutEntities())))

    def __init__(self, path: Path, root: Element) -> None:
        labels = root.findall("meta/*/labels/label")
        names = [each.findtext("name", "") for each in labels if each.findtext("type") not in _WITHOUT_AREA]
        super().__init__(path, names)
        if root.find("track") is not None:
            raise InputError(f"{path} holds a video's tracks; export it as 'CVAT for images 1.1'")
        self._from_select = any(map(is_mark, names))
        empty = set()
        for image in root.findall("image"):
            entry = "/".join(filter(None, [image.get("subset"), image.attrib["name"]]))
            self.add(entry, int(image.get("height", 0)), int(image.get("width", 0)), self._shapes(image))
            # Every frame that `select` hands out has labels, even if they are all background.
            if len(image) == 0 and not self._from_select:
                empty.add(entry)
        self.maybe_unfinished = empty

    def _shapes(self, image: Element) -> list[Shape]:
        shapes = []
        for element in sorted(image, key=_z_order):
            if element.tag == "tag":
                continue
            if element.tag == "polyline":
                self.lines.add(element.attrib["label"])
            if element.tag in _WITHOUT_AREA:
                self.pass_over(element.tag)
                continue
            edited = element.get("source") not in _UNEDITED
            brushed = element.tag == "mask"
            ours = self._from_select and brushed and element.get("group_id") == _OUR_GROUP
            # A mask that a person has moved to another layer has a chosen place.
            repainted = edited and ours and _z_order(element) == 0
            shapes.append(Shape(element.attrib["label"], self._area(element), edited, brushed, repainted))
        return shapes

    def _area(self, element: Element) -> Callable[[], Area]:
        def numbers(*keys: str) -> np.ndarray:
            return as_points([element.attrib[key] for key in keys]).ravel()

        degrees = float(element.get("rotation", 0))
        if element.tag == "polygon":
            return partial(polygon, as_points(element.attrib["points"].replace(";", ",").split(",")))
        if element.tag == "box":
            return partial(rectangle, numbers("xtl", "ytl", "xbr", "ybr").tolist(), degrees)
        if element.tag == "ellipse":
            return partial(ellipse, numbers("cx", "cy"), numbers("rx", "ry"), degrees)
        if element.tag == "mask":
            left, top, width, height = map(int, numbers("left", "top", "width", "height"))
            return partial(_mask, element.attrib["rle"], (height, width), left, top)
        raise self.unread(element.tag)


class _WithoutEntities(ElementTree.TreeBuilder):
    """Entities can make a small file unpack without bound, and need a document type."""

    def doctype(self, *declaration: object) -> None:
        raise ValueError("CVAT writes no DOCTYPE")


def _read_xml(path: Path) -> bytes | None:
    if path.suffix.lower() == ".xml":
        with path.open("rb") as file:
            return read_limited(file, path)
    with zipfile.ZipFile(path) as archive:
        members = [name for name in archive.namelist() if name.rpartition("/")[2] == _MEMBER]
        if len(members) > 1:
            raise InputError(f"{path} holds {len(members)} files named {_MEMBER}; unpack it")
        if not members:
            return None
        with archive.open(members[0]) as member:
            return read_limited(member, path)


def _z_order(element: Element) -> int:
    return int(element.get("z_order", 0))


def _mask(text: str, shape: tuple[int, int], left: int, top: int) -> Area:
    return runs(np.array(text.split(","), np.int64), shape, left, top)


def write_cvat_labels(path: Path, colors: Mapping[str, str]) -> None:
    """The labels of a task, as its Raw editor takes them."""
    labels = [{**label, "attributes": ()} for label in _labels(colors)]
    write_text(path, json.dumps(labels, indent=2))


def write_cvat(path: Path, images: Iterable[ExportedImage], colors: Mapping[str, str], folder: Path) -> None:
    """The archive that CVAT uploads as "CVAT 1.1", with the pictures from `folder`."""
    root = Element("annotations")
    SubElement(root, "version").text = "1.1"
    task = SubElement(SubElement(root, "meta"), "task")
    listing = SubElement(task, "labels")
    for label in _labels(colors):
        element = SubElement(listing, "label")
        for key, value in label.items():
            SubElement(element, key).text = value
    frames = {image.name: _frame(image) for image in images}
    with zipfile.ZipFile(path, "w") as archive:
        # Where a name does not match, CVAT goes by the number, and it numbers a task's frames by name.
        for number, name in enumerate(sorted(frames)):
            frames[name].set("id", str(number))
            root.append(frames[name])
            archive.write(folder / name, f"images/{name}")
        ElementTree.indent(root)
        archive.writestr(
            _MEMBER, ElementTree.tostring(root, "utf-8", xml_declaration=True), zipfile.ZIP_DEFLATED
        )


def _labels(colors: Mapping[str, str]) -> list[dict[str, str]]:
    return [{"name": name, "color": color, "type": "any"} for name, color in colors.items()]


def _frame(image: ExportedImage) -> Element:
    frame = Element("image", name=image.name, width=str(image.width), height=str(image.height))
    frame.extend(map(_mask_element, image.shapes))
    return frame


def _mask_element(shape: ExportedShape) -> Element:
    left, top, width, height = bounding_box(shape.inside)
    lengths = run_lengths(shape.inside[top : top + height, left : left + width])
    attributes = {
        "label": shape.name,
        "source": "auto",
        "occluded": 0,
        "rle": ", ".join(map(str, lengths)),
        "left": left,
        "top": top,
        "width": width,
        "height": height,
        "z_order": 1 if is_mark(shape.name) else 0,
        "group_id": _OUR_GROUP,
    }
    return Element("mask", {key: str(value) for key, value in attributes.items()})
