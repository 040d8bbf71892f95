"""`TARGET FOLDER` reads an export by that program's own library, and saves its shapes in FOLDER/read.npz.

Each key is the JSON of a picture's name and a label. This runs in .venv-exports, without our package.
"""

import json
import shutil
import sys
from pathlib import Path
from urllib.parse import parse_qs, urlparse

import numpy as np


def cvat(folder):
    import datumaro

    shutil.unpack_archive(folder / "cvat.zip", folder / "unpacked")
    dataset = datumaro.Dataset.import_from(str(folder / "unpacked"), "cvat")
    names = [label.name for label in dataset.categories()[datumaro.AnnotationType.label]]
    assert names == [label["name"] for label in json.loads((folder / "cvat-labels.json").read_text())]
    for item in dataset:
        for mask in item.annotations:
            assert mask.image.shape == item.media.data.shape[:2]
            yield item.id + item.media.ext, names[mask.label], mask.image


def label_studio(folder):
    from label_studio_sdk.converter.brush import decode_rle
    from label_studio_sdk.label_interface import LabelInterface

    (interface := LabelInterface((folder / "config.xml").read_text("utf-8"))).validate()
    for task in json.loads((folder / "tasks.json").read_text()):
        (prediction,), (path,) = task["predictions"], parse_qs(urlparse(task["data"]["image"]).query)["d"]
        assert not (faults := interface.validate_prediction(prediction, return_errors=True)), faults
        for region in prediction["result"]:
            pixels = decode_rle(region["value"]["rle"])
            alpha = pixels.reshape(region["original_height"], region["original_width"], 4)[..., 3]
            yield path.removeprefix("images/"), *region["value"]["brushlabels"], alpha


if __name__ == "__main__":
    folder, shapes = Path(sys.argv[2]), {}
    for picture, label, inside in {"cvat": cvat, "label-studio": label_studio}[sys.argv[1]](folder):
        key = json.dumps([picture, label])
        shapes[key] = shapes.get(key, False) | (inside > 0)
    np.savez_compressed(folder / "read.npz", **shapes)
