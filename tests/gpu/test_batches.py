"""Tiles, slices and files share a GPU's launches, and a run says which device it is on."""

import shutil

import numpy as np
import pytest
import torch
from PIL import Image

import seg_uncertainty as su
from seg_uncertainty.inference.sampled import SampledPredictor
from tests.commands.runs import Scene, assert_maps_close, network
from tests.gpu.test_costs import cost
from tests.sampling.support import images


@pytest.fixture
def batches(monkeypatch):
    """The number of images in each call of the predictor."""
    sizes, predict = [], SampledPredictor.predict
    monkeypatch.setattr(SampledPredictor, "predict", lambda self, x: sizes.append(len(x)) or predict(self, x))
    return sizes


def alike(root, count=5):
    scene = Scene.make(root, count=1)
    for index in range(1, count):
        scene.add(f"im{index}", 0)
        for folder in ("images", "masks"):
            path = root / folder / f"im{index}.png"
            Image.fromarray(np.roll(np.asarray(Image.open(path)), index, axis=1)).save(path)
    return scene


@pytest.mark.slow
def test_sixteen_tiles_take_at_most_twice_the_launches_of_one(gpu):
    evaluator = su.EpistemicEvaluator(su.create_model("unet", num_classes=3), device="cuda", tile=32)
    one, sixteen = (cost(gpu, evaluator.predict, images(1, (side, side))) for side in (32, 116))
    assert sixteen.launches <= 2 * one.launches
    assert sixteen.uploads < 182 / 2  # none is a weight


def test_files_of_one_size_share_a_batch(gpu, tmp_path, batches, capsys):
    scene = alike(tmp_path)
    scene.add("im9", 3)
    assert scene.run("evaluate", "gpu", "--device", "cuda") == 0
    assert batches == [5, 1] and f"running on {torch.cuda.get_device_name()}" in capsys.readouterr().err
    assert scene.run("evaluate", "cpu") == 0
    assert batches[2:] == [1] * 6 and "running on the CPU" in capsys.readouterr().err
    for name in scene.finished("cpu"):
        assert_maps_close(scene.maps(name, "gpu"), scene.maps(name, "cpu"))
    assert scene.json("gpu/metrics.json")["nll"] == pytest.approx(scene.json("cpu/metrics.json")["nll"])


def test_a_file_that_spoils_its_batch_fails_alone(gpu, tmp_path, monkeypatch):
    scene, predict = alike(tmp_path), SampledPredictor.predict
    spoilt = scene.tensor("im2")

    def picky(self, batch):
        if (batch == spoilt).flatten(1).all(dim=1).any():
            raise su.SegUncertaintyError("not this one")
        return predict(self, batch)

    monkeypatch.setattr(SampledPredictor, "predict", picky)
    assert scene.run("predict", "out", "--device", "cuda") == 3
    assert scene.finished() == ["im0", "im1", "im3", "im4"]


def test_a_volumes_slices_share_a_batch(gpu, tmp_path, batches):
    voxels = np.random.default_rng(0).random((12, 10, 7), np.float32)
    pytest.importorskip("nibabel").Nifti1Image(voxels, np.eye(4)).to_filename(tmp_path / "scan.nii")
    options = {"model": network(channels=1), "images": tmp_path / "scan.nii", "samples": 3}
    results = su.predict(**options, device="cuda", out=tmp_path / "out")
    assert batches == [7]
    expected = su.EpistemicEvaluator(options["model"], samples=3).predict(
        torch.tensor(voxels)[None, None, ..., 4]
    )
    np.testing.assert_allclose(
        results.map("scan", "variance")[..., 4], expected.variance[0], rtol=1e-3, atol=1e-6
    )


def test_a_run_resumed_on_another_kind_of_device_says_so(gpu, tmp_path, capsys):
    scene = Scene.make(tmp_path, count=2)
    assert scene.run("predict") == scene.run("predict") == 0
    assert "warning" not in capsys.readouterr().err
    shutil.rmtree(tmp_path / "out" / "overlays")
    assert scene.run("predict", "out", "--device", "cuda") == 0
    assert "was begun on cpu and resumes on cuda" in capsys.readouterr().err
