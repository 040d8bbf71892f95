"""Annotations through `train`, `calibrate` and `evaluate`."""

import json

import numpy as np
import pytest
from PIL import Image
from torch import nn

import seg_uncertainty as su


def write_coco(side):
    square = [[0, 0, side, 0, side, side, 0, side]]
    with open("all.json", "w") as file:
        document = {
            "images": [{"id": id, "file_name": f"{id}.png"} for id in range(2)],
            "categories": [{"id": 1, "name": "<i>roof"}],
            "annotations": [{"image_id": id, "category_id": 1, "segmentation": square} for id in range(2)],
        }
        json.dump(document, file)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::seg_uncertainty.SegUncertaintyWarning")
def test_every_command_takes_them_and_notices_a_change(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "images").mkdir()
    for id in range(2):
        Image.fromarray(np.random.default_rng(id).integers(0, 255, (32, 32, 3), np.uint8)).save(
            f"images/{id}.png"
        )
    write_coco(8)
    network = nn.Sequential(nn.Conv2d(3, 4, 1), nn.Dropout(), nn.Conv2d(4, 2, 1))
    data = {"images": "images", "masks": "all.json", "model": network}
    assert su.train(**data, steps=1, out="run").classes.names == ("background", "<i>roof")
    sampling = data | {"checkpoint": "run", "samples": 2, "plan": False}
    for path in (tmp_path / "images").iterdir():  # new pictures, which did not train it
        Image.fromarray(255 - np.asarray(Image.open(path))).save(path)
    su.calibrate(**sampling, out="fit.safetensors")
    for side in (8, 12):
        write_coco(side)
        results = su.evaluate(**sampling, calibration="fit.safetensors", out="out")
        assert results.metrics["classes"][1]["pixels"] == 2 * side**2
    assert "<i>roof" not in (tmp_path / "out/report.html").read_text("utf-8")
    with pytest.raises(su.SegUncertaintyError, match="--overwrite"):
        su.train(**data, steps=1, out="run")
