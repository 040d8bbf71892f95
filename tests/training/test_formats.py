"""Training on rasters and volumes."""

import nibabel
import numpy as np
import pytest
import rasterio
import torch

import seg_uncertainty as su
from seg_uncertainty.core.classes import VOID
from seg_uncertainty.training import examples
from seg_uncertainty.training.train import train_network
from tests.training import toy


def write_raster(path, bands, nodata=None):
    path.parent.mkdir(parents=True, exist_ok=True)
    count, height, width = bands.shape
    place = {"crs": "EPSG:32633", "transform": rasterio.Affine(10, 0, 500000, 0, -10, 4000000)}
    with rasterio.open(
        path, "w", "GTiff", width, height, count, dtype=bands.dtype, nodata=nodata, **place
    ) as f:
        f.write(bands)


def write_scene(folder, dtype, hole, seed=0):
    """Five bands, with no data in the first rows. Returns the other rows."""
    rng = np.random.default_rng(seed)
    mask = toy.blocks(rng, (48, 56))
    bands = (3000 * np.eye(5)[mask].transpose(2, 0, 1) + rng.normal(0, 300, (5, 48, 56))).astype(dtype)
    bands[:, :10] = hole
    write_raster(folder / "images" / "a.tif", bands, None if np.isnan(hole) else hole)
    write_raster(folder / "masks" / "a.tif", mask[None])
    return bands[:, 10:].astype(float)


@pytest.mark.parametrize(("dtype", "hole"), [("int16", -9999), ("float32", np.nan)])
def test_no_data_affects_neither_the_scaling_nor_the_loss(tmp_path, dtype, hole):
    known = write_scene(tmp_path, dtype, hole)
    write_scene(tmp_path / "val", dtype, hole, seed=1)
    train_network(toy.validated(tmp_path, steps=30))
    assert toy.history(tmp_path / "run")["val_miou"][-1] > 0.9
    scaling = su.load_checkpoint(tmp_path / "run", toy.network(3, 5)).normalization
    assert scaling.mean == pytest.approx(known.mean(axis=(1, 2)))
    assert scaling.std == pytest.approx(known.std(axis=(1, 2)))
    whole = toy.settings(tmp_path, crop=(48, 56), scale=(1.0, 1.0))
    images, labels = toy.crops_of(whole, channels=5).batch(0)
    assert (labels[:, :10] == VOID).all() and (labels[:, 10:] != VOID).all()
    assert not images[:, :, :10].any()


def test_a_large_raster_read_by_windows_gives_the_same_crops(tmp_path, monkeypatch):
    write_scene(tmp_path, "int16", -9999)
    cached = toy.crops_of(toy.settings(tmp_path, batch_size=6), channels=5).batch(0)
    monkeypatch.setattr(examples, "_WHOLE_RASTER_BYTES", 0)
    monkeypatch.delattr(examples.Examples, "_keep")
    windowed = toy.crops_of(toy.settings(tmp_path, batch_size=6), channels=5).batch(0)
    torch.testing.assert_close(windowed, cached, rtol=0, atol=0)


@pytest.mark.parametrize("name", ["network", "network_3d"])
def test_volumes_of_any_scale_train_in_2d_and_3d(tmp_path, name):
    rng = np.random.default_rng(0)
    for folder, gain in ((tmp_path, 1), (tmp_path, 50), (tmp_path / "val", 4000)):
        mask = toy.blocks(rng, (24, 20, 18), side=6)
        image = (gain * (mask + rng.normal(0, 0.05, mask.shape))).astype(np.float32)
        for kind, voxels in (("images", image), ("masks", mask)):
            (folder / kind).mkdir(parents=True, exist_ok=True)
            nibabel.save(nibabel.Nifti1Image(voxels, np.eye(4)), folder / kind / f"{gain}.nii.gz")
    recipe = {"steps": 50, "crop": (12,), "batch_size": 4, "brightness": 0.0, "dropout": 0.0}
    train_network(toy.validated(tmp_path, model_factory=toy.factory(name), flips="all", **recipe))
    assert toy.history(tmp_path / "run")["val_miou"][-1] > 0.8
    assert su.load_checkpoint(tmp_path / "run", getattr(toy, name)(3, 1)).normalization.per_image
