"""labelme's JSON, one file for each image. Shapes are drawn as in its own export, outline included."""

import base64
import io
import math
from functools import partial
from pathlib import Path
from typing import Any, Self

import numpy as np
from PIL import Image, ImageDraw

from seg_uncertainty.core.limits import MAX_PIXELS
from seg_uncertainty.data.annotations.areas import Area, as_points, bitmap
from seg_uncertainty.data.annotations.drawings import DrawingFile, Shape
from seg_uncertainty.data.annotations.source import UnidentifiedFile

_LINE_WIDTH, _POINT_RADIUS = 10, 5
_KINDS = ("polygon", "oriented_rectangle", "rectangle", "circle", "point", "line", "linestrip")


class Labelme(DrawingFile):
    title, extensions = "labelme", (".json",)

    @classmethod
    def open(cls, file: UnidentifiedFile) -> Self | None:
        return cls(file.path, file.json) if file.has_keys("shapes", "imagePath") else None

    def __init__(self, path: Path, document: dict[str, Any]) -> None:
        super().__init__(path)
        shapes: list[Shape] = []
        for shape in document["shapes"]:
            name = str(shape["label"])
            kind = shape.get("shape_type") or "polygon"
            points = as_points(shape["points"])
            if kind == "mask":
                shapes.append(Shape(name, partial(_mask, shape["mask"], points), brushed=True))
            elif kind == "points":
                self.pass_over(kind)
            elif kind not in _KINDS:
                raise self.unread(kind)
            elif len(points) >= (1 if kind == "point" else 2):
                shapes.append(Shape(name, partial(_outlined, kind, points)))
        self.add("", document.get("imageHeight"), document.get("imageWidth"), shapes)
        # Its `imagePath` is often out of date, and labelme itself finds the file by the image's name.
        self.entries = None


def _outlined(kind: str, points: np.ndarray) -> Area:
    if kind in ("circle", "point"):
        radius = _POINT_RADIUS if kind == "point" else math.dist(*points)
        points = points[0] + [[-radius], [radius]]
    if kind == "rectangle":
        points = np.array([points.min(axis=0), points.max(axis=0)])
    points = points.astype(int)

    def holds(ys: np.ndarray, xs: np.ndarray) -> np.ndarray:
        rows, columns = ys.astype(int), xs.astype(int)
        canvas = Image.new("L", (columns[-1] - columns[0] + 1, rows[-1] - rows[0] + 1))
        draw = ImageDraw.Draw(canvas)
        flat = (points - (columns[0], rows[0])).ravel().tolist()
        if kind in ("line", "linestrip"):
            draw.line(flat, fill=1, width=_LINE_WIDTH)
        else:
            others = {"rectangle": draw.rectangle, "circle": draw.ellipse, "point": draw.ellipse}
            others.get(kind, draw.polygon)(flat, fill=1, outline=1)
        return np.asarray(canvas)[np.ix_(rows - rows[0], columns - columns[0])] > 0

    return Area((*points.min(axis=0) - _LINE_WIDTH, *points.max(axis=0) + _LINE_WIDTH), holds)


def _mask(text: str, corners: np.ndarray) -> Area:
    with Image.open(io.BytesIO(base64.b64decode(text)), formats=["PNG"]) as picture:
        if math.prod(picture.size) > MAX_PIXELS:
            raise ValueError("a mask is larger than any picture")
        return bitmap(np.asarray(picture.convert("L")), *corners[0].astype(int))
