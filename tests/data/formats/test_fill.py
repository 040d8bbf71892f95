import numpy as np
import pytest
import tifffile
from PIL import Image

from seg_uncertainty.core.options.data import ImageOptions
from seg_uncertainty.data.channel_files import join_channels
from seg_uncertainty.data.formats.no_data import without_usual_fills
from seg_uncertainty.data.pairing import find_items
from tests.data.reading import noise, write_raster, write_volume

LOWEST = np.finfo(np.float32).min


def valid_in(path, no_data, window=None, **options):
    (item,) = find_items(ImageOptions(images=path, no_data=no_data, **options))
    with item.open() as source:
        return source.read(window)[1]


@pytest.mark.parametrize(
    ("dtype", "stored", "typed"),
    [
        ("int16", -999, -999.0),
        ("uint16", 65535, 65535.0),
        ("float32", -99.9, -99.9),
        *(("float32", LOWEST, typed) for typed in (-3.4e38, -3.40282e38, -3.4028235e38, -3.403e38)),
    ],
)
def test_a_given_value_is_no_data_in_every_format(tmp_path, dtype, stored, typed):
    pixels = np.ones((8, 12), dtype)
    pixels[:3] = stored
    tifffile.imwrite(plain := tmp_path / "a.tif", pixels)
    others = write_raster(tmp_path / "b.tif", pixels[None]), write_volume(tmp_path / "c.nii", pixels)
    for path in (plain, *others):
        np.testing.assert_array_equal(valid_in(path, typed).squeeze(), pixels == 1)
        np.testing.assert_array_equal(valid_in(path, typed, np.s_[2:5, :4]).squeeze(), pixels[2:5, :4] == 1)
        assert valid_in(path, None, keep_fill_values=True) is None


def test_it_adds_to_what_the_file_declares_and_keeps_pure_red(tmp_path):
    pixels = np.array([[[0, 0, 0, 255], [255, 0, 0, 255], [9, 9, 9, 0]]], np.uint8)
    Image.fromarray(pixels).save(tmp_path / "a.png")
    assert valid_in(tmp_path / "a.png", 0.0).tolist() == [[False, True, False]]
    assert valid_in(tmp_path / "a.png", -9999.0).tolist() == [[True, True, False]]
    path = write_raster(tmp_path / "b.tif", np.array([[[-1, -2, 3]]], np.int16), nodata=-1)
    assert valid_in(path, -2.0).tolist() == [[False, False, True]]


@pytest.mark.parametrize(("no_data", "expected"), [(0, [False, True, True]), (7, [True, False, True])])
def test_channels_in_several_files_count_together(tmp_path, no_data, expected):
    for number, row in enumerate(([0, 0, 1], [0, 7, 1])):
        write_volume(tmp_path / f"a_{number:04}.nii", np.array([row], np.int16))
    (item,) = join_channels(find_items(ImageOptions(images=tmp_path, no_data=no_data)), 2)
    with item.open() as source:
        assert source.read()[1].ravel().tolist() == expected


@pytest.mark.parametrize(
    ("dtype", "value"),
    [("float32", -9999), ("int16", -32768), ("int32", -99999), ("float32", LOWEST), ("float32", 9.96921e36)],
)
def test_a_usual_fill_value_is_no_data_unasked(tmp_path, dtype, value):
    pixels = noise(40, 60, 2, dtype=dtype)
    pixels[:3], pixels[20, 30, 1] = value, value
    expected = (pixels != np.array(value, dtype)).all(axis=-1)
    tifffile.imwrite(plain := tmp_path / "a.tif", pixels, planarconfig="contig")
    raster = write_raster(tmp_path / "b.tif", np.moveaxis(pixels, -1, 0))
    for path in (plain, raster, write_volume(tmp_path / "c.nii", pixels[:, :, None])):
        np.testing.assert_array_equal(valid_in(path, None).squeeze(), expected)
        np.testing.assert_array_equal(valid_in(path, None, np.s_[5:, :]).squeeze(), expected[5:])


@pytest.mark.filterwarnings("error")
def test_measurements_that_reach_as_low_are_kept():
    assert without_usual_fills(np.arange(-(2**15), 2**15).astype(np.int16)[:, None], None) is None
    assert without_usual_fills(np.full((4, 4, 1), np.nan, np.float16), None) is None
    for air in (-999, -1000, -1024, -2048, -3024):
        assert without_usual_fills(np.full((4, 4, 1), air, np.int16), None) is None
