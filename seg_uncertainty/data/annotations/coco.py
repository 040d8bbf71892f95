"""COCO's JSON. Polygons, run lengths and boxes are read. Run lengths are written, since they hold holes."""

import json
import re
import zlib
from collections.abc import Iterable, Mapping
from functools import partial
from pathlib import Path
from typing import Any, Self

import numpy as np

from seg_uncertainty.core.atomic import write_text
from seg_uncertainty.core.errors import InputError
from seg_uncertainty.data.annotations.areas import (
    Area,
    as_points,
    bounding_box,
    polygon,
    rectangle,
    run_lengths,
    runs,
    transposed,
)
from seg_uncertainty.data.annotations.drawings import DrawingFile, ExportedImage, ExportedShape, Shape
from seg_uncertainty.data.annotations.source import AS_EXPORTED, UnidentifiedFile, is_mark

# Each number takes at most twelve characters, of which only the last is below "P".
_COMPRESSED = re.compile(r"(?:[P-o]{0,11}+[0-O])++")


class Coco(DrawingFile):
    title, extensions = "COCO", (".json",)

    @classmethod
    def open(cls, file: UnidentifiedFile) -> Self | None:
        return cls(file.path, file.json) if file.has_keys("images", "annotations", "categories") else None

    def __init__(self, path: Path, document: dict[str, Any]) -> None:
        names = _category_names(path, document["categories"])
        super().__init__(path, names.values())
        images = {_id(image["id"]): image for image in document["images"]}
        if len(images) < len(document["images"]):
            raise InputError(f"{path} gives one id to two images; export it again")
        shapes: dict[str, list[Shape]] = {id: [] for id in images}
        for annotation in document["annotations"]:
            if "segments_info" in annotation:
                raise InputError(
                    f"{path} is COCO's panoptic format; export instances, or PNG masks of classes"
                )
            id, category = _id(annotation["image_id"]), annotation["category_id"]
            if id not in images:
                self.remarks.add("objects of images that it does not list are passed over")
                continue
            if _id(category) not in names:
                raise InputError(f"{path} has no category {category!r:.40}; add it to the file")
            shapes[id] += self._shapes(names[_id(category)], annotation, images[id])
        for id, image in images.items():
            self.add(image["file_name"], image.get("height"), image.get("width"), shapes[id])
        # CVAT lists the frames that nobody has opened. Those that came from `select` had labels.
        if any(map(_is_from_cvat, document["annotations"])) and not any(map(is_mark, names.values())):
            self.maybe_unfinished = {image["file_name"] for id, image in images.items() if not shapes[id]}

    def _shapes(self, name: str, annotation: dict[str, Any], image: dict[str, Any]) -> list[Shape]:
        segmentation = annotation.get("segmentation")
        if segmentation and isinstance(segmentation, dict):
            size = (image["height"], image["width"])
            if tuple(segmentation["size"]) != size or not all(size):
                raise ValueError(f"a mask of {image['file_name']} is not of its size")
            counts = segmentation["counts"]
            if not isinstance(counts, str):
                counts = np.array(counts, np.int64)
            edited = AS_EXPORTED not in annotation or annotation[AS_EXPORTED] != _checksum(counts)
            return [Shape(name, partial(_mask, counts, size), edited, brushed=True)]
        if segmentation and any(segmentation):
            # Scripts also write one outline without its list, flat or in pairs.
            bare = all(not isinstance(part, list) or len(part) == 2 for part in segmentation)
            outlines = [segmentation] if bare else segmentation
            # An outline that has taken the place of a mask of ours could have left out what it covers.
            brushed = AS_EXPORTED in annotation
            return [Shape(name, partial(polygon, as_points(each)), brushed=brushed) for each in outlines]
        if not annotation.get("bbox"):
            self.remarks.add("objects without an outline or a box are passed over")
            return []
        self.boxes.add(name)
        left, top, width, height = annotation["bbox"]
        return [Shape(name, partial(rectangle, (left, top, left + width, top + height)))]


def _is_from_cvat(annotation: dict[str, Any]) -> bool:
    attributes = annotation.get("attributes")
    return isinstance(attributes, dict) and "occluded" in attributes


def _category_names(path: Path, categories: list[dict[str, Any]]) -> dict[str, str]:
    """By their ids, in rising order."""
    names: dict[str, str] = {}
    for category in sorted(categories, key=lambda category: _id(category["id"]).zfill(20)):
        name = str(category["name"])
        if names.setdefault(_id(category["id"]), name) != name:
            raise InputError(f"{path} gives the id {category['id']!r:.40} to two categories; export it again")
    return names


def _id(value: object) -> str:
    """Scripts that merge files leave an id as text in one place, and as a number or a float in another."""
    return str(value).removesuffix(".0")


def _mask(counts: str | np.ndarray, size: tuple[int, int]) -> Area:
    """COCO's runs go down the columns."""
    return transposed(runs(_lengths(counts), size[::-1]))


def _lengths(counts: str | np.ndarray) -> np.ndarray:
    """In a text, each signed number comes five bits to a character, the lowest first."""
    if not isinstance(counts, str):
        return counts
    if not _COMPRESSED.fullmatch(counts):
        raise ValueError("a mask's runs cannot be read")
    digits = np.frombuffer(counts.encode("ascii"), np.uint8).astype(np.int64) - ord("0")
    lasts = np.flatnonzero(digits < 32)
    firsts = np.concatenate([[0], lasts[:-1] + 1])
    widths = lasts + 1 - firsts
    places = np.arange(len(digits)) - np.repeat(firsts, widths)
    lengths = np.add.reduceat((digits & 31) << 5 * places, firsts)
    lengths -= (digits[lasts] >> 4) << 5 * widths
    # From the fourth on, each is stored as its difference from the last but one.
    lengths[1::2] = lengths[1::2].cumsum()
    lengths[2::2] = lengths[2::2].cumsum()
    return lengths


def _checksum(counts: str | np.ndarray) -> int:
    return zlib.crc32(_lengths(counts).astype("<i8").tobytes())


def write_coco(path: Path, images: Iterable[ExportedImage], ids: Mapping[str, int]) -> None:
    """`ids` gives each name its category."""
    listed: list[dict[str, Any]] = []
    annotations: list[dict[str, Any]] = []
    for id, image in enumerate(images, 1):
        listed.append({"id": id, "file_name": image.name, "width": image.width, "height": image.height})
        for shape in image.shapes:
            owners = {"id": len(annotations) + 1, "image_id": id, "category_id": ids[shape.name]}
            annotations.append(owners | _annotation(shape))
    document = {
        "info": {"description": "Labels to correct, from seg-uncertainty"},
        "licenses": [],
        "categories": [{"id": id, "name": name, "supercategory": ""} for name, id in ids.items()],
        "images": listed,
        "annotations": annotations,
    }
    write_text(path, json.dumps(document, separators=(",", ":")) + "\n")


def _annotation(shape: ExportedShape) -> dict[str, Any]:
    counts = run_lengths(shape.inside.T)
    annotation = {
        "iscrowd": 0,
        "area": int(shape.inside.sum()),
        "bbox": bounding_box(shape.inside),
        "segmentation": {"size": shape.inside.shape, "counts": counts.tolist()},
        AS_EXPORTED: _checksum(counts),
    }
    if shape.score is not None:
        annotation["score"] = shape.score
    return annotation
