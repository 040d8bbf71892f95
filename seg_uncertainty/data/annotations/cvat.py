"""The XML of "CVAT for images 1.1", alone or in its zip: polygons, masks, boxes and ellipses."""

import zipfile
from functools import partial
from pathlib import Path
from typing import Self
from xml.etree import ElementTree

import numpy as np

from seg_uncertainty.core.errors import InputError
from seg_uncertainty.core.limits import MAX_PIXELS
from seg_uncertainty.data.annotations.areas import (
    Area,
    as_points,
    bitmap,
    ellipse,
    from_runs,
    polygon,
    rectangle,
)
from seg_uncertainty.data.annotations.drawings import DrawingFile, Shape
from seg_uncertainty.data.annotations.source import Candidate, read_limited

_MEMBER = "annotations.xml"
_WITHOUT_AREA = ("tag", "points", "polyline", "skeleton", "cuboid")


class Cvat(DrawingFile):
    title, extensions = "CVAT", (".xml", ".zip")

    @classmethod
    def open(cls, file: Candidate) -> Self | None:
        if (data := _xml(file.path)) is None or b"<annotations" not in data[: 2**12]:
            return None
        return cls(file.path, ElementTree.fromstring(data, ElementTree.XMLParser(target=_WithoutEntities())))

    def __init__(self, path: Path, root: ElementTree.Element) -> None:
        labels = root.findall("meta/*/labels/label")
        names = (each.findtext("name", "") for each in labels if each.findtext("type") not in _WITHOUT_AREA)
        super().__init__(path, names)
        if root.find("track") is not None:
            raise InputError(f"{path} holds a video's tracks; export it as 'CVAT for images 1.1'")
        for image in root.findall("image"):
            shapes: list[Shape] = []
            for shape in sorted(image, key=lambda shape: int(shape.get("z_order", 0))):
                if make := _maker(shape):
                    shapes.append((shape.attrib["label"], make))
                elif shape.tag != "tag":
                    self.pass_over(shape.tag)
            entry = "/".join(filter(None, [image.get("subset"), image.attrib["name"]]))
            self.add(entry, int(image.get("height", 0)), int(image.get("width", 0)), shapes)


class _WithoutEntities(ElementTree.TreeBuilder):
    """Entities can make a small file unpack without bound, and need a document type."""

    def doctype(self, *declaration: object) -> None:
        raise ValueError("CVAT writes no DOCTYPE")


def _xml(path: Path) -> bytes | None:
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


def _maker(shape: ElementTree.Element) -> partial[Area] | None:
    def numbers(*keys: str) -> list[float]:
        return [float(shape.attrib[key]) for key in keys]

    degrees = float(shape.get("rotation", 0))
    if shape.tag == "polygon":
        return partial(polygon, as_points(shape.attrib["points"].replace(";", ",").split(",")))
    if shape.tag == "box":
        return partial(rectangle, numbers("xtl", "ytl", "xbr", "ybr"), degrees)
    if shape.tag == "ellipse":
        return partial(ellipse, numbers("cx", "cy"), numbers("rx", "ry"), degrees)
    if shape.tag == "mask":
        return partial(_mask, shape.attrib["rle"], *map(int, numbers("left", "top", "width", "height")))
    return None


def _mask(runs: str, left: int, top: int, width: int, height: int) -> Area:
    if width * height > MAX_PIXELS:
        raise ValueError("a mask is larger than any picture")
    return bitmap(from_runs(np.array(runs.split(","), np.int64), (height, width)), left, top)
