"""tests/test_tutorial.py runs the whole demo."""

from collections import Counter
from itertools import product

import numpy as np
import pytest
import tifffile
import torch
from PIL import Image

import seg_uncertainty as su
from seg_uncertainty.cli import main
from seg_uncertainty.commands.demo import RECIPE
from seg_uncertainty.data.nuclei import COLUMNS, ROWS, by_brightness, write_data
from tests.manual import ROOT
from tests.training.toy import history


def test_a_nucleus_takes_its_class_from_its_mean():
    instances = np.array([[0, 7, 7, 300, 300, 9, 9, 4]], np.uint16)
    image = np.array([[999, 0, 50, 40, 42, 10, 90, 30]], np.uint16)
    assert by_brightness(image, instances).tolist() == [[0, 1, 1, 2, 2, 2, 2, 1]]


def test_the_splits_share_no_pixel_and_keep_the_names_of_release_0_1(tmp_path):
    write_data(tmp_path)
    tiles = {path.stem: path for path in tmp_path.glob("*/images/*.png")}
    whole = np.block([[np.asarray(Image.open(tiles[f"{y}_{x}"])) for x in COLUMNS] for y in ROWS])
    assert np.array_equal(
        whole, np.minimum(2 * tifffile.imread(ROOT / "data/nuclei/image.tif")[:510, :510], 255)
    )
    splits = Counter(path.parents[1].name for path in tmp_path.glob("*/images/*.png"))
    assert splits == {"train": 5, "val": 10, "test": 10}
    for split, side in (("train", "right"), ("test", "left")):
        for kind, height in product(("images", "masks"), ("top", "bottom")):
            assert (tmp_path / split / kind / f"{height}_{side}.png").is_file()


def test_the_demo_leaves_a_folder_of_other_files_alone(tmp_path, capsys):
    (tmp_path / "data").mkdir()
    assert main(["demo", "--out", tmp_path]) == 1
    assert "choose another --out" in capsys.readouterr().err
    assert [path.name for path in tmp_path.rglob("*")] == ["data"]


@pytest.mark.slow
def test_the_demo_network_trains_by_bayes_by_backprop_from_scratch(tmp_path):
    write_data(tmp_path / "data")
    data = {name: tmp_path / "data/train" / name for name in ("images", "masks")}
    recipe = RECIPE | {"method": "bayes-by-backprop", "steps": 70}
    su.train(**data, **recipe, classes=tmp_path / "data/classes.csv", out=tmp_path / "run")
    checkpoint, test = su.load_checkpoint(tmp_path / "run"), tmp_path / "data" / "test"
    with Image.open(test / "images/top_left.png") as image, Image.open(test / "masks/top_left.png") as mask:
        batch = checkpoint.preprocess(image), torch.tensor(np.asarray(mask))[None].long()
    metrics = su.EpistemicEvaluator(checkpoint.model, samples=8).evaluate([batch])
    assert metrics["miou"] > 0.6 and metrics["error_detection"]["mutual_information"]["auroc"] > 0.8
    first, last = history(tmp_path / "run")["median_sigma"]
    assert last > 1.1 * first
