import subprocess
import sys

import numpy as np
import pytest
import tifffile

from seg_uncertainty.core.errors import InputError
from seg_uncertainty.data.formats import open_image
from seg_uncertainty.data.formats import source as source_module
from tests.data.reading import mask_of, noise, read, write_raster, write_volume

rasterio = pytest.importorskip("rasterio")
nibabel = pytest.importorskip("nibabel")

TILED = {"tiled": True, "blockxsize": 16, "blockysize": 16}


@pytest.mark.parametrize("layout", [{}, TILED])
@pytest.mark.parametrize(("bands", "dtype"), [(1, "float64"), (4, "uint8"), (13, "int16")])
def test_windows_and_blocks_give_the_stored_bands(tmp_path, monkeypatch, layout, bands, dtype):
    monkeypatch.setattr(source_module, "_BLOCK_VALUES", 600)
    stored = noise(40, 50, bands, dtype=dtype)
    with open_image(write_raster(tmp_path / "a.tif", np.moveaxis(stored, -1, 0), **layout)) as source:
        assert (source.kind, source.geometry.crs, source.geometry.transform.a) == ("raster", "EPSG:32630", 10)
        seen = np.zeros((40, 50), int)
        for window in source.blocks():
            seen[window] += 1
            np.testing.assert_array_equal(source.read(window)[0], stored[window])
        assert (seen == 1).all()
        np.testing.assert_array_equal(source.reduced(50)[0], stored[..., :3])
        np.testing.assert_array_equal(source.read(np.s_[35:99, :7])[0], stored[35:, :7])


@pytest.mark.parametrize(("dtype", "nodata"), [("int16", -9999), ("float32", np.nan), ("float32", -3.4e38)])
def test_no_data_in_one_band_is_no_data(tmp_path, dtype, nodata):
    stored = np.ones((3, 20, 30), dtype)
    stored[1, :10] = nodata
    with open_image(write_raster(tmp_path / "a.tif", stored, nodata=nodata)) as source:
        np.testing.assert_array_equal(source.read()[1], stored[1] == 1)
        assert source.reduced(3)[1].tolist() == [[False] * 3, [True] * 3]
        assert source.read(np.s_[10:, :])[1] is None


def test_zero_is_no_data_only_in_all_bands(tmp_path):
    stored = np.array([[[0, 200]], [[0, 0]], [[0, 0]]], np.uint8)
    assert read(write_raster(tmp_path / "a.tif", stored, nodata=0))[1].tolist() == [[False, True]]


def test_alpha_and_mask_bands_mark_no_data(tmp_path):
    stored = noise(4, 20, 30)
    stored[3] = 255
    stored[3, :4] = 0
    with rasterio.open(write_raster(tmp_path / "mask.tif", stored[:3]), "r+") as file:
        file.write_mask(stored[3])
    for path in (write_raster(tmp_path / "alpha.tif", stored), tmp_path / "mask.tif"):
        pixels, valid = read(path)
        assert pixels.shape[-1] == 3
        np.testing.assert_array_equal(valid, stored[3] > 0)
        with open_image(path) as source:
            np.testing.assert_array_equal(source.reduced(15)[1], valid[::2, ::2])


def test_a_world_file_or_control_points_georeference_a_tiff(tmp_path):
    tifffile.imwrite(tmp_path / "a.tif", noise(8, 12))
    (tmp_path / "a.tfw").write_text("2\n0\n0\n-2\n101\n199\n")
    with open_image(tmp_path / "a.tif") as source:
        assert source.geometry.transform == rasterio.Affine(2, 0, 100, 0, -2, 200)
    points = [rasterio.control.GroundControlPoint(r, c, c, -r) for r, c in ((0, 0), (8, 0), (0, 12))]
    with open_image(write_raster(tmp_path / "b.tif", noise(1, 8, 12), transform=None, gcps=points)) as source:
        assert len(source.geometry.gcps[0]) == 3


def test_unusable_rasters_are_named(tmp_path):
    with pytest.raises(InputError, match="complex64 values"):
        read(write_raster(tmp_path / "a.tif", np.ones((1, 4, 4), np.complex64)))
    path = write_raster(tmp_path / "b.tif", noise(3, 64, 64))
    path.write_bytes(path.read_bytes()[:5000])
    with pytest.raises(InputError, match=r"b\.tif is damaged"):
        read(path)


def test_only_the_raster_limit_applies_to_a_raster(tmp_path):
    profile = {
        "crs": "EPSG:4326",
        "transform": rasterio.Affine.scale(1e-5),
        "dtype": "uint8",
        "sparse_ok": True,
    }
    profile |= {"tiled": True, "blockxsize": 1024, "blockysize": 1024, "bigtiff": "yes"}
    for name, side in (("large.tif", 100_000), ("huge.tif", 300_000)):
        rasterio.open(tmp_path / name, "w", "GTiff", side, side, 1, **profile).close()
    with open_image(tmp_path / "large.tif") as source:
        assert source.read(np.s_[-8:, -8:])[0].shape == (8, 8, 1)
    with pytest.raises(InputError, match="68,719,476,736 pixels for a raster"):
        open_image(tmp_path / "huge.tif")


@pytest.mark.parametrize(
    ("row", "dtype", "nodata", "expected"),
    [
        ([0, 1, -1], "int16", None, [0, 1, -1]),
        ([0, 1, -9999], "int16", -9999, [0, 1, -1]),
        ([0, 1, np.nan], "float32", np.nan, [0, 1, -1]),
        ([0, 1, 1], "uint8", 0, [0, 1, 1]),
        ([0, 0, 255], "uint8", 255, [0, 0, -1]),
        ([0, 0, 255], "uint8", 0, [0, 0, 1]),
    ],
)
def test_a_raster_masks_no_data_is_void_unless_it_is_a_class(tmp_path, row, dtype, nodata, expected):
    image = write_raster(tmp_path / "a.tif", noise(1, 1, 3))
    mask = write_raster(tmp_path / "b.tif", np.array([[row]], dtype), nodata=nodata)
    assert mask_of(image, mask).tolist() == [expected]


def test_a_colour_table_gives_an_image_colours_and_a_mask_indices(tmp_path):
    path = write_raster(tmp_path / "a.tif", np.array([[[0, 2, 1]]], np.uint8))
    with rasterio.open(path, "r+") as file:
        file.write_colormap(1, {0: (0, 0, 0), 1: (255, 0, 0), 2: (0, 0, 255)})
    assert read(path)[0].tolist() == [[[0, 0, 0], [0, 0, 255], [255, 0, 0]]]
    assert mask_of(path, path, "3").tolist() == [[0, 2, 1]]


@pytest.mark.parametrize(("position", "expected"), [("auto", [-1, 1, 0]), ("ignore", [1, 0, 0])])
def test_a_raster_mask_lies_where_its_header_says(tmp_path, position, expected):
    moved, stored = rasterio.Affine(10, 0, 5e5 + 10, 0, -10, 4e6), np.array([[[1, 0, 0]]], np.uint8)
    image, mask = write_raster(tmp_path / "a.tif", stored), tmp_path / "b.tif"
    write_raster(mask, stored, transform=moved)
    assert mask_of(image, mask, mask_position=position).tolist() == [expected]


def test_a_volume_whose_header_may_be_careless_is_refused(tmp_path):
    labels = noise(3, 4, 5) % 2
    image = write_volume(tmp_path / "a.nii", labels)
    mask = write_volume(tmp_path / "b.nii", labels, np.diag([-1, 1, 1, 1]))
    with pytest.raises(InputError, match=r"places it elsewhere.*--mask-position"):
        mask_of(image, mask)
    np.testing.assert_array_equal(mask_of(image, mask, mask_position="ignore"), labels)


@pytest.mark.parametrize(
    ("stored", "expected"),
    [
        ((4, 5), (4, 5, 1, 1)),
        ((4, 5, 6), (4, 5, 6, 1)),
        ((4, 5, 6, 2), (4, 5, 6, 2)),
        ((4, 5, 6, 1, 3), (4, 5, 6, 3)),
    ],
)
def test_a_volume_keeps_its_axes_and_affine(tmp_path, stored, expected):
    voxels, affine = noise(*stored, dtype=np.int16), np.diag([-2.0, 1, 3, 1])
    path = write_volume(tmp_path / "a.nii.gz", voxels, affine)
    np.testing.assert_array_equal(read(path)[0], voxels.reshape(expected))
    np.testing.assert_array_equal(open_image(path).geometry.affine, affine)


def test_a_volumes_scaling_is_applied(tmp_path):
    ids = np.arange(60).reshape(3, 4, 5) % 4
    nibabel.Nifti1Image(ids.astype(float), np.eye(4), dtype=np.int16).to_filename(path := tmp_path / "a.nii")
    assert nibabel.load(path).dataobj.slope != 1
    np.testing.assert_allclose(read(path)[0][..., 0], ids, atol=1e-3)
    np.testing.assert_array_equal(mask_of(path, path, "4"), ids)


def test_a_colour_volume_has_three_channels(tmp_path):
    voxels = noise(3, 4, 5, 3)
    records = voxels.view([("R", "u1"), ("G", "u1"), ("B", "u1")])[..., 0]
    np.testing.assert_array_equal(read(write_volume(tmp_path / "a.nii", records))[0], voxels)


@pytest.mark.parametrize("name", ["a.nii", "a.nii.gz"])
def test_a_truncated_volume_is_named(tmp_path, name):
    path = write_volume(tmp_path / name, noise(20, 20, 20))
    path.write_bytes(path.read_bytes()[:4000])
    with pytest.raises(InputError, match=rf"{name} is damaged"):
        read(path)


def test_a_missing_extra_is_named(tmp_path, monkeypatch):
    files = {
        "geo": write_raster(tmp_path / "a.tif", noise(1, 4, 4)),
        "medical": write_volume(tmp_path / "a.nii", noise(2, 2, 2)),
    }
    monkeypatch.setitem(sys.modules, "rasterio", None)
    monkeypatch.setitem(sys.modules, "nibabel", None)
    for extra, path in files.items():
        with pytest.raises(InputError, match=rf"{path.name} is a .*extra '{extra}'"):
            open_image(path)


READ_ALL = """
import re, sys
from pathlib import Path
from seg_uncertainty.core.normalization import Normalization
from seg_uncertainty.core.options.data import MaskOptions
from seg_uncertainty.data.formats import open_image
from seg_uncertainty.data.statistics import normalization_for
from tests.data.reading import decide
path = Path(sys.argv[1])
_, decoder = decide(MaskOptions(images=path, masks=path, classes="2"))
with open_image(path) as source, decoder.open(path, source.shape) as mask:
    normalization_for(source, Normalization(per_image=True))
    source.reduced(512)
    for window in source.blocks():
        mask.read(window)
print(re.search(r"VmHWM:\\s*(\\d+)", Path("/proc/self/status").read_text())[1])
"""


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="reads the peak memory from /proc")
def test_memory_does_not_grow_with_a_raster(tmp_path, request):
    peaks = []
    for side in (6144, 16384):
        path = write_raster(
            tmp_path / "a.tif", np.ones((1, side, side), np.uint8), tiled=True, compress="deflate"
        )
        command = [sys.executable, "-c", READ_ALL, path]
        peaks.append(int(subprocess.check_output(command, cwd=request.config.rootpath)))
    assert peaks[1] < 1.1 * peaks[0]


def test_a_volumes_extension_in_another_case_is_read_or_named(tmp_path):
    path = write_volume(tmp_path / "a.nii.gz", noise(3, 4, 5)).rename(tmp_path / "b.NII.GZ")
    assert read(path)[0].shape == (3, 4, 5, 1)
    with pytest.raises(InputError, match="mixed letter case"):
        read(path.rename(tmp_path / "c.Nii.gz"))
