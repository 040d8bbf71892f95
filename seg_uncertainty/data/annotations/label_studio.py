"""Label Studio's JSON export: polygons, brushes, rectangles and ellipses, placed in percent of the image."""

import io
import re
from functools import partial
from pathlib import Path
from typing import Any, Self
from urllib.parse import parse_qs, unquote, urlsplit

import numpy as np

from seg_uncertainty.core.errors import InputError
from seg_uncertainty.data.annotations.areas import Area, as_points, bitmap, ellipse, polygon, rectangle
from seg_uncertainty.data.annotations.drawings import DrawingFile, Shape
from seg_uncertainty.data.annotations.source import Candidate
from seg_uncertainty.data.formats import extensions

# An uploaded file gets a random start to its name.
_UPLOAD = re.compile(r"^.*\bupload/(\d+/)?([0-9a-f]{8}-)?")
_PLACES = {"x", "points", "rle"}


class LabelStudio(DrawingFile):
    title, extensions = "Label Studio", (".json",)
    renames = True

    @classmethod
    def open(cls, file: Candidate) -> Self | None:
        tasks = file.json if isinstance(file.json, list) else [file.json]
        first = tasks[0] if tasks and isinstance(tasks[0], dict) else {}
        return (
            cls(file.path, tasks) if "data" in first and {"annotations", "predictions"} & {*first} else None
        )

    def __init__(self, path: Path, tasks: list[dict[str, Any]]) -> None:
        super().__init__(path)
        for task in tasks:
            # A task that nobody has submitted is not listed, whatever a model predicted for it.
            if done := [each for each in task.get("annotations") or () if not each.get("was_cancelled")]:
                done.sort(key=lambda each: (bool(each.get("ground_truth")), each.get("updated_at") or ""))
                self._add_task(self._image(task["data"]), done[-1]["result"])
        if not self.entries:
            raise InputError(f"no task in {path} has an annotation; submit them in Label Studio, then export")

    def _add_task(self, entry: str, results: list[dict[str, Any]]) -> None:
        # A region that a script added may not state the image's size.
        regions = [each for each in results if "original_width" in each or _PLACES & {*each.get("value", ())}]
        labelled = {each.get("id") for each in regions if _labels(each)}
        sizes = {
            (each["original_height"], each["original_width"]) for each in regions if "original_width" in each
        }
        if regions and (len(sizes) != 1 or not all(*sizes)):
            raise InputError(
                f"the regions of {entry} in {self.path} do not agree on its size; give each its "
                "original_width and original_height"
            )
        height, width = next(iter(sizes), (0, 0))
        shapes: list[Shape] = []
        for region in regions:
            if not (names := _labels(region)):
                # With a separate <Labels> tag, a region comes once more, with its label.
                if region.get("id") not in labelled:
                    self.remarks.add("regions without a label are passed over")
            elif region.get("image_rotation"):
                raise InputError(
                    f"{entry} in {self.path} was annotated while turned; turn it back, and update"
                )
            elif make := _maker(region["value"], height, width):
                shapes += [(name, make) for name in reversed(names)]  # the first is on top
            else:
                self.pass_over(region.get("type"))
        self.add(entry, height, width, shapes)

    def _image(self, data: dict[str, Any]) -> str:
        paths = {key: _path(value) for key, value in data.items() if isinstance(value, str)}
        pictures = [path for path in paths.values() if path.lower().endswith(extensions())]
        if "image" not in paths and len(pictures) != 1:
            raise InputError(f"{self.path} does not show which field of a task is its image; name it 'image'")
        return paths["image"] if "image" in paths else pictures[0]


def _path(address: str) -> str:
    """An address is only matched with the images' paths, and never fetched."""
    parts = urlsplit(address)
    local = parse_qs(parts.query.replace("+", "%2B")).get("d")
    return local[0] if local else _UPLOAD.sub("", unquote(parts.path))


def _labels(region: dict[str, Any]) -> list[str]:
    return [str(name) for key, own in region["value"].items() if key.endswith("labels") for name in own or ()]


def _maker(value: dict[str, Any], height: int, width: int) -> partial[Area] | None:
    scale, degrees = np.array([width, height]) / 100, value.get("rotation") or 0
    if "rle" in value:
        return partial(_brush, bytes(value["rle"]), height, width)
    if "points" in value:
        return partial(polygon, as_points(value["points"]) * scale)
    if "radiusX" in value:
        centre, radii = as_points([value[key] for key in ("x", "y", "radiusX", "radiusY")]) * scale
        return partial(ellipse, centre, radii, degrees)
    if "height" in value:
        corner, sides = as_points([value[key] for key in ("x", "y", "width", "height")]) * scale
        return partial(rectangle, (*corner, *corner + sides), degrees, corner)
    return None


def _brush(packed: bytes, height: int, width: int) -> Area:
    """The RGBA bytes of the whole image, as bit-packed runs: each one byte repeated, or bytes as they are."""
    bits = io.StringIO(f"{int.from_bytes(packed):0{8 * len(packed)}b}")

    def take(count: int) -> int:
        return int(bits.read(count), 2)

    if (take(32), take(5) + 1) != (4 * height * width, 8):
        raise ValueError("a brush mask is not of its image's size")
    widths, rgba = [take(4) + 1 for _ in range(4)], bytearray()
    while len(rgba) < 4 * height * width:
        repeated, length = take(1), take(widths[take(2)]) + 1
        rgba += bytes([take(8)]) * length if repeated else take(8 * length).to_bytes(length)
    alpha = np.frombuffer(rgba, np.uint8).reshape(height, width, 4)[..., 3]
    return bitmap(alpha > alpha.max() // 2)
