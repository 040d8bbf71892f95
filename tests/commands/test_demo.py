"""tests/test_tutorial.py runs the whole demo."""

import shlex
from collections import Counter

import numpy as np
import pytest
import torch
from PIL import Image

import seg_uncertainty as su
from seg_uncertainty.cli import COMMANDS, main
from seg_uncertainty.cli.flags import parse_options
from seg_uncertainty.commands.demo import RECIPE
from seg_uncertainty.data.cells import write_data
from tests.manual import ROOT, read_page
from tests.training.toy import history


def test_each_image_has_a_mask_and_is_in_one_split(tmp_path):
    write_data(tmp_path)
    images = list(tmp_path.glob("*/images/*"))
    assert Counter(path.parents[1].name for path in images) == {"train": 25, "val": 9, "test": 20}
    assert len({path.read_bytes() for path in images}) == len(images)
    for path in images:
        with Image.open(path) as image, Image.open(path.parents[1] / "masks" / f"{path.stem}.png") as mask:
            assert mask.size == image.size and np.unique(mask).tolist() == [0, 1]


def test_the_bundled_data_is_under_two_megabytes():
    assert sum(path.stat().st_size for path in (ROOT / "data").rglob("*") if path.is_file()) < 2_000_000


def test_the_data_can_be_written_again_beside_hidden_files(tmp_path):
    write_data(tmp_path)
    classes = (tmp_path / "classes.csv").read_bytes()
    (tmp_path / "classes.csv").write_text("changed")
    (tmp_path / "train/.DS_Store").touch()
    write_data(tmp_path)
    assert (tmp_path / "classes.csv").read_bytes() == classes


def test_the_data_is_not_mixed_with_other_images(tmp_path):
    other = tmp_path / "train/images/top_right.png"
    other.parent.mkdir(parents=True)
    other.touch()
    with pytest.raises(su.SegUncertaintyError, match=r"top_right\.png is not part of this demo's data"):
        write_data(tmp_path)
    assert [path for path in tmp_path.rglob("*") if path.is_file()] == [other]


def test_the_demo_leaves_a_folder_of_other_files_alone(tmp_path, capsys):
    (tmp_path / "data").mkdir()
    assert main(["demo", "--out", tmp_path]) == 1
    assert "choose another --out" in capsys.readouterr().err
    assert [path.name for path in tmp_path.rglob("*")] == ["data"]


def test_the_demo_trains_as_the_tutorial_of_release_0_2_does():
    """That tutorial repeats the training in the demo's folder, and must find it finished."""
    lines = read_page("tests/promises/manual_0_2/commands.txt").splitlines()
    _, *flags = shlex.split(lines[lines.index("demo") + 1])
    then = parse_options(COMMANDS["train"], "train", flags)
    now = type(then)(images=then.images, masks=then.masks, classes=then.classes, out=then.out, **RECIPE)
    assert now.identity() == then.identity()


@pytest.mark.slow
def test_the_demo_network_trains_by_bayes_by_backprop_from_scratch(tmp_path):
    write_data(tmp_path / "data")
    data = {name: tmp_path / "data/train" / name for name in ("images", "masks")}
    recipe = RECIPE | {"method": "bayes-by-backprop", "steps": 70}
    su.train(**data, **recipe, classes=tmp_path / "data/classes.csv", out=tmp_path / "run")
    checkpoint, test = su.load_checkpoint(tmp_path / "run"), tmp_path / "data" / "test"
    with Image.open(test / "images/2246874c.jpg") as image, Image.open(test / "masks/2246874c.png") as mask:
        batch = checkpoint.preprocess(image), torch.tensor(np.asarray(mask))[None].long()
    metrics = su.EpistemicEvaluator(checkpoint.model, samples=8).evaluate([batch])
    assert metrics["miou"] > 0.6 and metrics["error_detection"]["mutual_information"]["auroc"] > 0.7
    first, last = history(tmp_path / "run")["median_sigma"]
    assert last > 1.1 * first
