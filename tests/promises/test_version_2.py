"""A checkpoint and a calibration of format version 2, for a network that takes small BGR images."""

import numpy as np
from PIL import Image
from torch import nn

import seg_uncertainty as su
from tests.promises.compare import assert_same_arrays
from tests.promises.examples import STORED

FOLDER = STORED / "0.2.0.dev0"


class TwoOutputs(nn.Sequential):
    def __init__(self):
        super().__init__(nn.Conv2d(3, 4, 3, padding=1), nn.ReLU(), nn.Dropout(0.3), nn.Conv2d(4, 3, 1))

    def forward(self, images):
        return images[:, :2], super().forward(images)


def predict():
    loaded = su.load_checkpoint(FOLDER / "dropout.safetensors", model=TwoOutputs())
    options = {"samples": 4, "resize": loaded.resize, "output_key": loaded.output_key}
    options["calibration"] = su.load_calibration(FOLDER / "calibration.safetensors")
    with Image.open(STORED / "0.1.0/data/images/0.png") as picture:
        image = loaded.preprocess(np.asarray(picture), resize=False)
    prediction = su.EpistemicEvaluator(loaded.model, **options).predict(image)
    return {name: getattr(prediction, name).numpy() for name in ("probs", "variance", "error_probability")}


def test_they_give_the_same_maps():
    with np.load(FOLDER / "expected.npz") as promised:
        assert_same_arrays(predict(), promised)
