"""COCO's JSON: polygons, run lengths, and boxes where an object has neither."""

import re
from functools import partial
from pathlib import Path
from typing import Any, Self

import numpy as np

from seg_uncertainty.core.errors import InputError, about, import_extra
from seg_uncertainty.data.annotations.areas import Area, as_points, bitmap, from_runs, polygon, rectangle
from seg_uncertainty.data.annotations.drawings import DrawingFile, Shape
from seg_uncertainty.data.annotations.source import Candidate

# pycocotools trusts its input, and would read past the end of any other text.
_COMPRESSED = re.compile(r"[0-o]*[0-O]")


class Coco(DrawingFile):
    title, extensions = "COCO", (".json",)

    @classmethod
    def open(cls, file: Candidate) -> Self | None:
        return cls(file.path, file.json) if file.has_keys("images", "annotations", "categories") else None

    def __init__(self, path: Path, document: dict[str, Any]) -> None:
        names: dict[str, str] = {}
        for each in sorted(document["categories"], key=lambda each: _id(each["id"]).zfill(20)):
            if names.setdefault(_id(each["id"]), str(each["name"])) != str(each["name"]):
                raise InputError(f"{path} gives the id {each['id']!r:.40} to two categories; export it again")
        super().__init__(path, names.values())
        images = {_id(image["id"]): image for image in document["images"]}
        if len(images) < len(document["images"]):
            raise InputError(f"{path} gives one id to two images; export it again")
        shapes: dict[str, list[Shape]] = {id: [] for id in images}
        for each in document["annotations"]:
            if "segments_info" in each:
                raise InputError(
                    f"{path} is COCO's panoptic format; export instances, or PNG masks of classes"
                )
            if (id := _id(each["image_id"])) not in images:
                self.remarks.add("objects of images that it does not list are passed over")
                continue
            if (name := names.get(_id(each["category_id"]))) is None:
                raise InputError(f"{path} has no category {each['category_id']!r:.40}; add it to the file")
            shapes[id] += [(name, make) for make in self._makers(each, images[id])]
        for id, image in images.items():
            self.add(image["file_name"], image.get("height"), image.get("width"), shapes[id])

    def _makers(self, annotation: dict[str, Any], image: dict[str, Any]) -> list[partial[Area]]:
        found = annotation.get("segmentation")
        if found and isinstance(found, dict):
            size, counts = (image["height"], image["width"]), found["counts"]
            if tuple(found["size"]) != size or not all(size):
                raise ValueError(f"a mask of {image['file_name']} is not of its size")
            if not isinstance(counts, str):
                return [partial(_runs, np.array(counts, np.int64), size)]
            with about(f"{self.path} holds compressed masks"):
                import_extra("pycocotools.mask", "coco")
            return [partial(_compressed, counts, size)]
        if found and any(found):
            # Scripts also write one outline without its list, flat or in pairs.
            bare = all(not isinstance(part, list) or len(part) == 2 for part in found)
            return [partial(polygon, as_points(part)) for part in ([found] if bare else found)]
        if not annotation.get("bbox"):
            self.remarks.add("objects without an outline or a box are passed over")
            return []
        self.remarks.add("objects without an outline are filled as their boxes")
        left, top, width, height = annotation["bbox"]
        return [partial(rectangle, (left, top, left + width, top + height))]


def _id(value: object) -> str:
    """Scripts that merge files leave an id as text in one place, and as a number or a float in another."""
    return str(value).removesuffix(".0")


def _runs(lengths: np.ndarray, size: tuple[int, int]) -> Area:
    return bitmap(from_runs(lengths, size[::-1]).T)


def _compressed(counts: str, size: tuple[int, int]) -> Area:
    coco, runs = import_extra("pycocotools.mask", "coco"), {"size": size, "counts": counts}
    if not _COMPRESSED.fullmatch(counts) or np.count_nonzero(inside := coco.decode(runs)) != coco.area(runs):
        raise ValueError("a mask's runs do not add up to its size")
    return bitmap(inside)
