import json
from dataclasses import replace

import numpy as np
import pytest
import torch
from PIL import Image

import seg_uncertainty as su
from seg_uncertainty.cli import main
from seg_uncertainty.core.settings.train import DemoSettings
from seg_uncertainty.data.nuclei import outlined, write_data
from seg_uncertainty.workflows.demo import recipe
from seg_uncertainty.workflows.train import train
from tests.training.toy import history


def test_touching_nuclei_get_a_boundary_between_them():
    row = np.array([0] * 3 + [7] * 6 + [300] * 6, np.uint16)
    assert outlined(np.tile(row, (5, 1)))[2].tolist() == [0, 0, 0, 2, 2, 1, 1, 2, 2, 2, 2, 1, 1, 1, 1]


def test_the_demo_trains_and_tests_on_different_quarters(tmp_path):
    write_data(tmp_path)
    for split, side in (("train", "right"), ("test", "left")):
        paths = sorted((tmp_path / split / "masks").iterdir())
        assert [path.stem for path in paths] == [f"bottom_{side}", f"top_{side}"]
        with Image.open(paths[0]) as mask:
            assert mask.size == (256, 256) and np.unique(mask).tolist() == [0, 1, 2]


def test_the_demo_leaves_a_folder_of_other_files_alone(tmp_path, capsys):
    (tmp_path / "data").mkdir()
    assert main(["demo", "--out", tmp_path]) == 1
    assert "choose another --out" in capsys.readouterr().err
    assert [path.name for path in tmp_path.rglob("*")] == ["data"]


@pytest.mark.slow
def test_the_demo_finds_its_errors_and_ends_at_the_report(tmp_path, capsys):
    assert main(["demo", "--out", tmp_path]) == 0
    report = tmp_path.resolve() / "results" / "report.html"
    assert capsys.readouterr().out.rstrip().endswith(str(report)) and report.is_file()
    metrics = json.loads((tmp_path / "results" / "metrics.json").read_text())
    assert metrics["miou"] > 0.65 and metrics["error_detection"]["variance"]["auroc"] > 0.85
    with Image.open(tmp_path / "demo.png") as picture:
        assert np.asarray(picture).std() > 20


@pytest.mark.slow
def test_the_demo_network_trains_by_bayes_by_backprop_from_scratch(tmp_path):
    write_data(tmp_path / "data")
    train(replace(recipe(DemoSettings(out=tmp_path)), method="bayes-by-backprop", steps=70))
    checkpoint, test = su.load_checkpoint(tmp_path / "run"), tmp_path / "data" / "test"
    with Image.open(test / "images/top_left.png") as image, Image.open(test / "masks/top_left.png") as mask:
        batch = checkpoint.preprocess(image), torch.tensor(np.asarray(mask))[None].long()
    metrics = su.EpistemicEvaluator(checkpoint.model, samples=8).evaluate([batch])
    assert metrics["miou"] > 0.6 and metrics["error_detection"]["mutual_information"]["auroc"] > 0.8
    first, last = history(tmp_path / "run")["median_sigma"]
    assert last > 1.1 * first
