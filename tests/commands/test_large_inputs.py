"""Rasters and volumes through the commands."""

import numpy as np
import pytest
import torch

import seg_uncertainty as su
from tests.commands.runs import MAPS, Scene, assert_maps_close, grey, pointwise, reference, volumetric

rasterio = pytest.importorskip("rasterio")
nibabel = pytest.importorskip("nibabel")

AFFINE = np.diag([2.0, 1.5, 3.0, 1.0])


def expected(model, images):
    return reference(torch.cat(list(su.EpistemicEvaluator(model, samples=4).sample(images)))[:, 0])


def write_raster(path, bands, **options):
    transform = rasterio.Affine(10, 0, 500_000, 0, -10, 4_000_000)
    shape = dict(zip(("count", "height", "width"), bands.shape, strict=True))
    with rasterio.open(
        path, "w", dtype=bands.dtype, crs="EPSG:32633", transform=transform, **shape, **options
    ) as file:
        file.write(bands)
    return transform


def test_a_raster_is_streamed_with_its_no_data_void(tmp_path):
    scene = Scene.make(tmp_path, count=0, factory="pointwise")
    bands = np.random.default_rng(0).random((3, 70, 90), dtype=np.float32)
    labels, maps = expected(pointwise(), torch.from_numpy(bands)[None])
    truth = bands.argmax(axis=0).astype(np.uint8)
    bands[:, :40, :35] = -9999
    transform = write_raster(tmp_path / "images" / "scene.tif", bands, nodata=-9999)
    write_raster(tmp_path / "masks" / "scene.tif", truth[None])
    assert scene.run("evaluate", "out", "--tile", 32) == 0
    valid = bands[0] != -9999
    with rasterio.open(tmp_path / "out" / "maps" / "scene.tif") as file:
        assert (file.transform, file.crs.to_epsg()) == (transform, 32633)
        found = dict(zip(file.descriptions, file.read(), strict=True))
    assert_maps_close(found, {name: np.where(valid, values, np.nan) for name, values in maps.items()})
    metrics = scene.json("out/metrics.json")
    assert (metrics["images"], metrics["pixels"]) == (1, valid.sum())
    assert metrics["pixel_accuracy"] == pytest.approx((labels == truth)[valid].mean())


def test_a_raster_that_is_cut_off_part_way_leaves_nothing(tmp_path, capsys):
    scene = Scene.make(tmp_path, count=1)
    path = tmp_path / "images" / "cut.tif"
    write_raster(path, np.random.default_rng(0).random((3, 96, 64), dtype=np.float32))
    path.write_bytes(path.read_bytes()[:50_000])
    assert scene.run("predict", "out", "--tile", 32) == 3
    assert "cut.tif" in capsys.readouterr().err and scene.finished() == ["im0"]
    assert not [
        path for path in (tmp_path / "out").rglob("*") if "cut" in path.name or "partial" in path.name
    ]


@pytest.mark.parametrize("factory", ["volumetric", "grey"])
def test_a_volume_is_seen_whole_or_by_slices(tmp_path, factory):
    scene = Scene.make(tmp_path, count=0, factory=factory)
    voxels = np.random.default_rng(0).random((12, 10, 3), dtype=np.float32)
    truth = (voxels * 3).astype(np.uint8)
    nibabel.save(nibabel.Nifti1Image(voxels, AFFINE), tmp_path / "images" / "scan.nii.gz")
    nibabel.save(nibabel.Nifti1Image(truth, AFFINE), tmp_path / "masks" / "scan.nii.gz")
    assert scene.run("evaluate") == 0
    volume = torch.from_numpy(voxels)[None, None]
    if factory == "volumetric":
        maps = expected(volumetric(), volume)[1]
    else:
        slices = [expected(grey(), volume[..., index])[1] for index in range(3)]
        maps = {name: np.stack([each[name] for each in slices], axis=-1) for name in MAPS}
    files = {name: nibabel.load(tmp_path / "out" / "maps" / f"scan.{name}.nii.gz") for name in MAPS}
    assert_maps_close({name: file.get_fdata() for name, file in files.items()}, maps)
    np.testing.assert_array_equal(files["variance"].affine, AFFINE)
    assert scene.json("out/metrics.json")["pixels"] == voxels.size


def test_a_picture_is_refused_by_a_3d_network(tmp_path, capsys):
    assert Scene.make(tmp_path, count=1, factory="volumetric").run("predict") == 3
    assert "im0.png is a 2D image" in capsys.readouterr().err
