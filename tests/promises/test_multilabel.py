"""A checkpoint and a calibration of two overlapping classes."""

import numpy as np
from torch import nn

import seg_uncertainty as su
from tests.promises.compare import assert_same_arrays
from tests.promises.examples import STORED

FOLDER = STORED / "0.2.0.dev0-multilabel"


def network():
    return nn.Sequential(nn.Conv2d(3, 4, 3, padding=1), nn.ReLU(), nn.Dropout(0.3), nn.Conv2d(4, 2, 1))


def predict(out):
    results = su.predict(
        checkpoint=su.load_checkpoint(FOLDER / "model.safetensors", model=network()),
        calibration=FOLDER / "calibration.safetensors",
        images=STORED / "0.1.0/data/images/0.png",
        samples=4,
        full_precision=True,
        out=out,
    )
    maps = ("confidence", "variance", "error_probability")
    return {f"{name} {map}": own.map("0", map) for name, own in results.by_class.items() for map in maps}


def test_they_give_the_same_maps(tmp_path):
    with np.load(FOLDER / "expected.npz") as promised:
        assert_same_arrays(predict(tmp_path), promised)
