"""--save-probabilities: what it writes, and that it removes only what it wrote."""

import shutil

import numpy as np
import pytest
import torch

from seg_uncertainty.inference import tiled
from tests.commands.runs import Scene, pointwise
from tests.commands.test_large_inputs import AFFINE, nibabel, rasterio, write_raster

SAVE = "--one-pass", "--save-probabilities"


@pytest.fixture
def scene(tmp_path):
    return Scene.make(tmp_path, count=2, factory="pointwise")


@torch.no_grad()
def softmax(bands):
    return pointwise()(torch.as_tensor(bands).flatten(2)[None]).softmax(dim=1).view(bands.shape).numpy()


@pytest.mark.parametrize(("flags", "error"), [((), 1e-6), (("--compact",), 5e-4)])
def test_each_input_gets_them_in_its_geometry(scene, flags, error, monkeypatch):
    monkeypatch.setattr(tiled, "_BLOCK_VALUES", 1)  # so that a picture comes in blocks narrower than itself
    random, saved = np.random.default_rng(0), scene.root / "out" / "probabilities"
    bands, voxels = random.random((3, 40, 50), np.float32), random.random((6, 5, 4, 3), np.float32)
    bands[:, :5] = np.nan
    transform = write_raster(scene.root / "images" / "map.tif", bands)
    nibabel.save(nibabel.Nifti1Image(voxels, AFFINE), scene.root / "images" / "scan.nii")
    assert scene.run("predict", "out", *SAVE, "--tile", 32, *flags) == 0
    np.testing.assert_allclose(np.load(saved / "im0.npy"), softmax(scene.tensor("im0")[0]), atol=error)
    with rasterio.open(saved / "map.tif") as file:
        assert (file.transform, file.crs.to_epsg()) == (transform, 32633)
        np.testing.assert_allclose(file.read(), softmax(bands), atol=error)
    volume = nibabel.load(saved / "scan.nii.gz")
    np.testing.assert_array_equal(volume.affine, AFFINE)
    expected = np.moveaxis(softmax(np.moveaxis(voxels, -1, 0)), 0, -1)
    np.testing.assert_allclose(volume.get_fdata(), expected, atol=error)


def test_they_are_resumed_and_overwritten_like_the_maps(scene, capsys):
    saved = scene.root / "out" / "probabilities"
    assert scene.run("predict", "out", *SAVE) == 0
    (saved / "im1.npy").unlink()
    assert scene.run("predict", "out", *SAVE) == 0
    assert "1 of 2 images already done" in capsys.readouterr().err and (saved / "im1.npy").exists()
    assert scene.run("predict", "out", "--one-pass") == 1
    assert "save_probabilities was true" in capsys.readouterr().err
    shutil.rmtree(scene.root / "out" / ".state")
    assert scene.run("predict", "out", "--one-pass", "--overwrite") == 0 and not saved.exists()


def test_the_users_own_folder_of_that_name_loses_nothing(scene, capsys):
    own = scene.root / "out" / "probabilities"
    (own / "empty").mkdir(parents=True)
    (own / "im0.npy").write_text("mine")
    for flags, status in ((SAVE, 1), (SAVE[:1], 0), (SAVE, 1), (SAVE[:1], 0)):
        assert scene.run("predict", "out", *flags, "--overwrite") == status
        assert (f"{own} exists" in capsys.readouterr().err) == bool(status)
        assert (own / "im0.npy").read_text() == "mine" and (own / "empty").is_dir()


def test_they_are_not_taken_for_images(scene):
    write_raster(scene.root / "images" / "map.tif", np.ones((3, 8, 8), np.float32))
    assert scene.run("predict", "images/out", *SAVE) == scene.run("predict", "images/out", *SAVE) == 0
    assert scene.finished("images/out") == ["im0", "im1", "map"]
    assert scene.json("images/out/run.json")["images"] == 3
