import shlex

import numpy as np
import pytest
import safetensors.torch
import torch

import seg_uncertainty as su
from tests.commands.runs import Scene, network
from tests.results.folders import contents


@pytest.fixture(scope="module")
def scene(tmp_path_factory):
    scene = Scene.make(tmp_path_factory.mktemp("calibrate"), count=4)
    assert scene.run("calibrate", "new/calibration.safetensors", "--risk", 0.4) == 0
    return scene


@pytest.fixture
def file(scene):
    return scene.root / "new" / "calibration.safetensors"


def test_the_file_is_that_of_the_python_interface(scene, file):
    batches = [(scene.tensor(f"im{i}"), torch.from_numpy(scene.mask(f"im{i}"))[None]) for i in range(4)]
    fitted = su.EpistemicEvaluator(network(), samples=4).calibrate(batches, risk=0.4)
    stored = su.load_calibration(file)
    assert (stored.temperature, stored.risk) == (pytest.approx(fitted.temperature, rel=1e-3), 0.4)


def test_a_calibration_adds_maps_columns_and_metrics(scene, file):
    assert scene.run("evaluate", "out", "--calibration", file, "--map", "error_probability") == 0
    evaluator = su.EpistemicEvaluator(network(), samples=4, calibration=su.load_calibration(file))
    prediction, maps = evaluator.predict(scene.tensor("im2")), scene.maps("im2")
    np.testing.assert_allclose(maps["error_probability"], prediction.error_probability[0], atol=1e-3)
    np.testing.assert_array_equal(maps["set_size"], prediction.label_sets[0].sum(dim=0))
    assert "error_probability" in scene.json("out/metrics.json")["error_detection"]
    rows = scene.rows("out/images.csv")
    assert len({float(row["image_score"]) for row in rows}) == 4
    assert {row["unfamiliar"].lower() for row in rows} <= {"true", "false"}


def test_a_mismatch_is_refused_before_any_file_is_touched(scene, file, capsys):
    assert scene.run("predict", "other", "--calibration", file, "--samples", 5) == 1
    message = capsys.readouterr().err.splitlines()[-1]
    assert file.name in message and "samples=4" in message and not (scene.root / "other").exists()


@pytest.mark.parametrize(
    ("out", "more", "cause"),
    [("weights.pt", (), "not a calibration"), ("images", (), "is a folder"), ("c", ("--risk", 0.05), "20")],
)
def test_what_cannot_work_is_refused_at_once(scene, out, more, cause, capsys):
    weights = (scene.root / "weights.pt").read_bytes()
    assert scene.run("calibrate", out, *more) == 1
    assert cause in capsys.readouterr().err and (scene.root / "weights.pt").read_bytes() == weights


@pytest.mark.parametrize("overwrite", ["--overwrite", "--no-overwrite"])
def test_a_map_that_the_run_lacks_is_refused_before_any_file_is_touched(tmp_path, overwrite, capsys):
    scene = Scene.make(tmp_path, count=1)
    assert scene.run("calibrate", "fitted") == 0
    flags = ("--calibration", tmp_path / "fitted")
    assert scene.run("predict", "out", *flags) == 0
    before = contents(tmp_path / "out")
    for map, needs in (("set_size", "--risk"), ("aleatoric", "noise head")):
        assert scene.run("predict", "out", *flags, "--map", map, overwrite) == 1
        assert needs in capsys.readouterr().err
    assert contents(tmp_path / "out") == before


def test_the_printed_flags_use_the_calibration(scene, capsys):
    assert scene.run("calibrate", "it's mine; 2", "--samples", 3, "--flips", "--draws", "stratified") == 0
    advice = capsys.readouterr().out.splitlines()[-1]
    assert scene.run("predict", "advised", *shlex.split(advice[advice.index("--calibration") :])) == 0


def test_a_newer_calibration_is_not_replaced(scene, capsys):
    metadata = {"seg_uncertainty_calibration": '{"format_version": 99}'}
    (scene.root / "newer").write_bytes(content := safetensors.torch.save({}, metadata))
    assert scene.run("calibrate", "newer") == 1
    assert "upgrade" in capsys.readouterr().err and (scene.root / "newer").read_bytes() == content


def test_a_bad_file_is_left_out(tmp_path, capsys):
    scene = Scene.make(tmp_path, count=2)
    (tmp_path / "images" / "im0.png").write_bytes(b"junk")
    assert scene.run("calibrate", "calibration") == 3
    printed = capsys.readouterr()
    assert "im0.png" in printed.err and "Calibrated on 1 image\n" in printed.out
    (tmp_path / "images" / "im1.png").write_bytes(b"junk")
    assert scene.run("calibrate", "calibration") == 1
    assert su.load_calibration(tmp_path / "calibration").temperature > 0
