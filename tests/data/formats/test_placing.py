"""A mask lies where its header puts it."""

from contextlib import closing

import numpy as np
import pytest

from seg_uncertainty.core.errors import InputError
from seg_uncertainty.data.formats import open_image
from seg_uncertainty.data.formats.placing import on_grid_of
from seg_uncertainty.data.saved.arrays import open_saved
from tests.data.reading import noise, write_raster, write_volume
from tests.data.scans import OBLIQUE, read_itk, to_ras, write_itk

rasterio = pytest.importorskip("rasterio")
nibabel = pytest.importorskip("nibabel")
pytestmark = pytest.mark.filterwarnings("error::UserWarning")

PLACE = rasterio.Affine(10, 0, 5e5, 0, -10, 4e6)
FLAT, VOXELS = noise(30, 40) % 5, noise(7, 5, 4) % 3


def moved(*numbers):
    """The place of a grid whose pixels these six numbers turn into the scene's."""
    return rasterio.Affine(*(np.reshape(PLACE, (3, 3)) @ np.reshape([*numbers, 0, 0, 1], (3, 3)))[:2].ravel())


def placed(mask, image, position="auto", window=None):
    """The labels on the image's grid, with -1 where there are none."""
    with open_image(mask, mask=True) as stored, open_image(image) as source:
        values, valid = on_grid_of(stored, source, position).read(window)
    return np.where(True if valid is None else valid, values[..., 0].astype(int), -1)


@pytest.fixture
def scene(tmp_path):
    return write_raster(tmp_path / "scene.tif", FLAT[None], transform=PLACE)


@pytest.mark.parametrize(
    ("stored", "move"),
    [
        (FLAT[::-1], (1, 0, 0, 0, -1, 30)),
        (FLAT.T, (0, 1, 0, 1, 0, 0)),
        (np.pad(FLAT, 3), (1, 0, -3, 0, 1, -3)),
        (FLAT.repeat(2, 0).repeat(2, 1), (0.5, 0, 0, 0, 0.5, 0)),
        (FLAT, (1, 0, 0.5, 0, 1, 0.5)),
    ],
    ids=["south-up", "transposed", "larger", "finer", "centres for corners"],
)
def test_a_raster_mask_on_another_grid_gives_the_same_labels(tmp_path, scene, stored, move):
    mask = write_raster(tmp_path / "mask.tif", stored[None], transform=moved(*move))
    np.testing.assert_array_equal(placed(mask, scene), FLAT)
    np.testing.assert_array_equal(placed(mask, scene, window=np.s_[7:8, 3:25]), FLAT[7:8, 3:25])


def test_what_a_raster_mask_does_not_reach_is_void(tmp_path, scene, monkeypatch):
    monkeypatch.setattr("seg_uncertainty.data.formats.placing._SIDE", 7)
    mask = write_raster(tmp_path / "mask.tif", FLAT[None], transform=moved(1, 0, 0, 0, 1, 8))
    np.testing.assert_array_equal(placed(mask, scene), np.vstack([np.full((8, 40), -1), FLAT[:-8]]))
    np.testing.assert_array_equal(placed(mask, scene, "ignore"), FLAT)


def test_a_mask_in_another_crs_is_placed_as_gdal_places_it(tmp_path, scene):
    warp = pytest.importorskip("rasterio.warp")
    [west], [north] = warp.transform("EPSG:32630", "EPSG:4326", [5e5 - 50], [4e6 + 50])
    degrees = rasterio.Affine(2e-4, 0, west, 0, -2e-4, north)
    mask = write_raster(tmp_path / "mask.tif", FLAT[None], crs="EPSG:4326", transform=degrees)
    expected = np.zeros_like(FLAT)
    with rasterio.open(mask) as file:
        warp.reproject(rasterio.band(file, 1), expected, dst_transform=PLACE, dst_crs="EPSG:32630")
    assert (placed(mask, scene) == expected).mean() > 0.99


def test_a_raster_mask_of_another_place_is_refused(tmp_path, scene):
    mask = write_raster(tmp_path / "mask.tif", FLAT[None], transform=moved(1, 0, 40, 0, 1, 0))
    with pytest.raises(InputError, match=r"wholly outside.*--mask-position ignore"):
        placed(mask, scene)


def test_a_nifti_of_the_scans_size_in_another_place_needs_the_flag(tmp_path):
    scan = write_volume(tmp_path / "scan.nii", VOXELS, to_ras(OBLIQUE))
    shift = nibabel.affines.from_matvec(np.eye(3), [2, 0, 0])
    labels = np.pad(VOXELS[:5], [(0, 2), (0, 0), (0, 0)])
    mask = write_volume(tmp_path / "mask.nii", labels, to_ras(OBLIQUE) @ shift)
    with pytest.raises(InputError, match=r"places it elsewhere.*--mask-position header"):
        placed(mask, scan)
    np.testing.assert_array_equal(placed(mask, scan, "header"), np.roll(labels, 2, axis=0))
    np.testing.assert_array_equal(placed(mask, scan, "ignore"), labels)


@pytest.mark.parametrize("affine", [np.eye(4), to_ras(np.eye(4))], ids=["nibabel", "itk"])
def test_a_nifti_with_a_default_header_lines_up_as_stored(tmp_path, affine):
    scan = write_volume(tmp_path / "scan.nii", VOXELS, to_ras(OBLIQUE))
    np.testing.assert_array_equal(placed(write_volume(tmp_path / "mask.nii", VOXELS, affine), scan), VOXELS)


def test_a_flipped_mask_fits_a_scan_whose_affine_is_the_identity(tmp_path):
    flip = nibabel.affines.from_matvec(np.diag([-1, 1, 1]), [6, 0, 0])
    mask = write_volume(tmp_path / "mask.nii", VOXELS[::-1], flip)
    np.testing.assert_array_equal(placed(mask, write_volume(tmp_path / "scan.nii", VOXELS)), VOXELS)


@pytest.mark.parametrize(("unit", "scale"), [("micron", 1000), ("meter", 0.001)])
@pytest.mark.parametrize("saved", ["itk.nrrd", "itk.mha", "itk.nii", "nibabel.nii"])
@pytest.mark.parametrize("first", [0, 2], ids=["whole", "cropped"])
def test_a_mask_fits_a_scan_that_is_not_in_mm(tmp_path, unit, scale, saved, first):
    affine = np.diag([scale, scale, scale, 1]) @ to_ras(OBLIQUE)
    image = nibabel.Nifti1Image(VOXELS, affine)
    image.header.set_xyzt_units(unit)
    image.to_filename(scan := tmp_path / "scan.nii")
    crop = nibabel.affines.from_matvec(np.eye(3), [first, 0, 0])
    if saved.startswith("itk"):
        mask = write_itk(tmp_path / saved, VOXELS[first:], read_itk(scan)[1] @ crop)
    else:
        mask = write_volume(tmp_path / saved, VOXELS[first:], affine @ crop)
    expected = VOXELS.copy()
    expected[:first] = 0
    np.testing.assert_array_equal(placed(mask, scan), expected)
    with open_image(scan) as source:
        np.testing.assert_allclose(source.geometry.placement, to_ras(read_itk(scan)[1]), atol=1e-4)


def test_a_raster_with_a_band_for_each_class_is_placed_too(tmp_path, scene):
    bands = np.stack([FLAT > 1, FLAT > 3]).astype(np.uint8)
    mask = write_raster(tmp_path / "mask.tif", bands[:, ::-1], transform=moved(1, 0, 0, 0, -1, 30))
    with open_image(scene) as source, closing(open_saved(mask, source, mask_position="auto")) as array:
        np.testing.assert_array_equal(array.read(np.s_[:30, :40], source.shape, "yxk"), bands)
