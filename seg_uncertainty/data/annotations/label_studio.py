"""Label Studio's JSON. Regions of any shape are read from an export, and tasks are written with brushes."""

import base64
import io
import json
import re
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from pathlib import Path
from typing import Any, Self
from urllib.parse import parse_qs, quote, unquote, urlsplit
from xml.etree import ElementTree

import numpy as np
from PIL import Image

from seg_uncertainty.core.atomic import write_text
from seg_uncertainty.core.errors import InputError
from seg_uncertainty.data.annotations.areas import (
    Area,
    as_points,
    bitmap,
    difference,
    ellipse,
    polygon,
    rectangle,
    run_lengths,
)
from seg_uncertainty.data.annotations.drawings import DrawingFile, ExportedImage, ExportedShape, Shape
from seg_uncertainty.data.annotations.source import IGNORE, UnidentifiedFile
from seg_uncertainty.data.formats import extensions

_Json = dict[str, Any]

# An uploaded file gets a random start to its name.
_UPLOAD = re.compile(r"^.*\bupload/(\d+/)?([0-9a-f]{8}-)?")
# The keys of a value that is a mask of pixels, and of any value that lies on the image.
_BRUSHES = {"rle", "imageDataURL"}
_PLACES = {"x", "points", "vertices", *_BRUSHES}
_LONGEST_RUN = 2**16


class LabelStudio(DrawingFile):
    title, extensions = "Label Studio", (".json",)
    renames = True

    @classmethod
    def open(cls, file: UnidentifiedFile) -> Self | None:
        tasks = file.json if isinstance(file.json, list) else [file.json]
        first = tasks[0] if tasks and isinstance(tasks[0], dict) else {}
        if "data" in first and ("annotations" in first or "predictions" in first):
            return cls(file.path, tasks)
        return None

    def __init__(self, path: Path, tasks: list[_Json]) -> None:
        super().__init__(path)
        for task in tasks:
            # A task that nobody has submitted is not listed, whatever a model predicted for it.
            submitted = [each for each in task.get("annotations") or () if not each.get("was_cancelled")]
            if submitted:
                submitted.sort(
                    key=lambda each: (bool(each.get("ground_truth")), each.get("updated_at") or "")
                )
                self._add_task(task, submitted[-1])
        if not self.entries:
            raise InputError(f"no task in {path} has an annotation; submit them in Label Studio, then export")

    def _add_task(self, task: _Json, annotation: _Json) -> None:
        entry = self._image(task["data"])
        regions = [result for result in annotation["result"] if _is_region(result)]
        size = self._size(entry, regions)
        labelled = {region.get("id") for region in regions if _labels(region)}
        predicted = _predicted_regions(task, annotation)
        shapes: list[Shape] = []
        for region in regions:
            # With a separate <Labels> tag, a region comes once more, with its label.
            if _labels(region) or region.get("id") not in labelled:
                shapes += self._shapes(region, predicted.get(region.get("id")), size)
        self.add(entry, *size, shapes)

    def _shapes(self, region: _Json, predicted: _Json | None, size: tuple[int, int]) -> list[Shape]:
        """`predicted` is the region before a person changed it, if the export has that."""
        area = self._area(region, size)
        if area is None:
            if "vertices" in region["value"]:
                self.lines.update(_labels(region))
            self.pass_over(region.get("type"))
            return []
        if not _labels(region):
            self.remarks.add("regions without a class are void")
        first, *others = _labels(region) or [IGNORE]
        brushed = bool(_BRUSHES & region["value"].keys())
        edited = region.get("origin") != "prediction"
        changed = region.get("origin") == "prediction-changed"
        # The first label lies on top.
        shapes = [Shape(name, area, edited and not changed, brushed) for name in reversed(others)]
        if changed and predicted and _labels(predicted) == _labels(region):
            # Only what the person added is their work.
            shapes.append(Shape(first, area, False, brushed))
            area = partial(_added, area, self._area(predicted, size))
        return [*shapes, Shape(first, area, edited, brushed, repainted=changed and brushed)]

    def _size(self, entry: str, regions: list[_Json]) -> tuple[int, int]:
        """A region that a script added may not state it."""
        stated = [region for region in regions if "original_width" in region]
        sizes = {(region["original_height"], region["original_width"]) for region in stated}
        if regions and (len(sizes) != 1 or not all(*sizes)):
            raise InputError(
                f"the regions of {entry} in {self.path} do not agree on its size; give each its "
                "original_width and original_height"
            )
        return next(iter(sizes), (0, 0))

    def _area(self, region: _Json, size: tuple[int, int]) -> Callable[[], Area] | None:
        """None for a point or a line. Places are in percent of the image, however the view was turned."""
        value = region["value"]
        scale = np.array(size[::-1]) / 100
        degrees = value.get("rotation") or 0
        if "rle" in value:
            return partial(_brush, bytes(value["rle"]), *size)
        if "imageDataURL" in value:
            return partial(_bitmask, value["imageDataURL"], size)
        if "points" in value:
            return partial(polygon, as_points(value["points"]) * scale)
        if "radiusX" in value:
            centre, radii = as_points([value[key] for key in ("x", "y", "radiusX", "radiusY")]) * scale
            return partial(ellipse, centre, radii, degrees)
        if "height" in value:
            corner, sides = as_points([value[key] for key in ("x", "y", "width", "height")]) * scale
            return partial(rectangle, (*corner, *corner + sides), degrees, corner)
        if "x" in value or ("vertices" in value and not value.get("closed")):
            return None
        raise self.unread(region.get("type"))

    def _image(self, data: _Json) -> str:
        paths = {key: _path(value) for key, value in data.items() if isinstance(value, str)}
        if "image" in paths:
            return paths["image"]
        pictures = [path for path in paths.values() if path.lower().endswith(extensions())]
        if len(pictures) != 1:
            raise InputError(f"{self.path} does not show which field of a task is its image; name it 'image'")
        return pictures[0]


def _path(address: str) -> str:
    """An address is only matched with the images' paths, and never fetched."""
    parts = urlsplit(address)
    local = parse_qs(parts.query.replace("+", "%2B")).get("d")
    return local[0] if local else _UPLOAD.sub("", unquote(parts.path))


def _is_region(result: _Json) -> bool:
    """Other results, such as a choice or a relation, lie nowhere."""
    value = result.get("value", {})
    return bool(_PLACES & value.keys() or ("original_width" in result and _labels(result)))


def _labels(region: _Json) -> list[str]:
    lists = (names or () for key, names in region.get("value", {}).items() if key.endswith("labels"))
    return [str(name) for names in lists for name in names]


def _predicted_regions(task: _Json, annotation: _Json) -> dict[object, _Json]:
    """By their ids, the regions of the prediction that an annotation began as."""
    source = annotation.get("prediction")
    if not source:
        # An export may give only their numbers.
        whole = [each for each in task.get("predictions") or () if isinstance(each, dict)]
        source = whole[0] if len(whole) == 1 else {}
    results = source.get("result") or ()
    return {result["id"]: result for result in results if "id" in result and _labels(result)}


def _added(now: Callable[[], Area], before: Callable[[], Area] | None) -> Area:
    return difference(now(), before()) if before else now()


def _brush(packed: bytes, height: int, width: int) -> Area:
    """The RGBA bytes of the whole image, as bit-packed runs: each one byte repeated, or bytes as they are."""
    bits = io.StringIO(f"{int.from_bytes(packed):0{8 * len(packed)}b}")

    def take(count: int) -> int:
        return int(bits.read(count), 2)

    values, bits_of_value = take(32), take(5) + 1
    if (values, bits_of_value) != (4 * height * width, 8):
        raise ValueError("a brush mask is not of its image's size")
    bits_of_length = [take(4) + 1 for _ in range(4)]
    rgba = bytearray()
    while len(rgba) < values:
        repeated = take(1)
        length = take(bits_of_length[take(2)]) + 1
        rgba += bytes([take(8)]) * length if repeated else take(8 * length).to_bytes(length)
    return _opaque(np.frombuffer(rgba, np.uint8).reshape(height, width, 4)[..., 3])


def _bitmask(address: str, size: tuple[int, int]) -> Area:
    """A PNG that is transparent outside the region. One without transparency is black there."""
    content = base64.b64decode(address.partition("base64,")[2])
    with Image.open(io.BytesIO(content), formats=["PNG"]) as picture:
        if picture.size != size[::-1]:
            raise ValueError("a bitmask is not of its image's size")
        if picture.has_transparency_data:
            return _opaque(np.asarray(picture.convert("RGBA").getchannel("A")))
        return _opaque(np.asarray(picture.convert("L")))


def _opaque(alpha: np.ndarray) -> Area:
    """The editor smooths a stroke's edge."""
    return bitmap(alpha > alpha.max() // 2)


def write_config(path: Path, colors: Mapping[str, str]) -> None:
    """The labelling interface of the tasks that `write_tasks` writes."""
    view = ElementTree.Element("View")
    ElementTree.SubElement(view, "Image", name="image", value="$image", zoom="true", zoomControl="true")
    brush = ElementTree.SubElement(view, "BrushLabels", name="labels", toName="image")
    for name, color in colors.items():
        ElementTree.SubElement(brush, "Label", value=name, background=color)
    ElementTree.indent(view)
    write_text(path, ElementTree.tostring(view, "unicode") + "\n")


def write_tasks(path: Path, images: Iterable[ExportedImage], folder: str) -> None:
    """Each task has the shapes as its prediction. Its picture is a local file in `folder`."""
    with path.open("w", encoding="ascii") as file:
        file.write("[")
        for number, image in enumerate(images):
            if number:
                file.write(",\n")
            file.write(json.dumps(_task(image, folder), separators=(",", ":")))
        file.write("]\n")


def _task(image: ExportedImage, folder: str) -> _Json:
    address = "/data/local-files/?d=" + quote(f"{folder}/{image.name}")
    regions = [_region(f"region{number}", shape) for number, shape in enumerate(image.shapes)]
    prediction = {"model_version": "seg-uncertainty", "result": regions}
    return {"data": {"image": address, "reason": image.reason}, "predictions": [prediction]}


def _region(id: str, shape: ExportedShape) -> _Json:
    region = {
        "id": id,
        "type": "brushlabels",
        "from_name": "labels",
        "to_name": "image",
        "original_height": shape.inside.shape[0],
        "original_width": shape.inside.shape[1],
        "image_rotation": 0,
        "value": {"format": "rle", "rle": _packed(shape.inside), "brushlabels": [shape.name]},
    }
    if shape.score is not None:
        region["score"] = shape.score
    return region


def _packed(inside: np.ndarray) -> list[int]:
    """The bytes that `_brush` reads."""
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
