import os

import numpy as np
import pytest
import tifffile
from PIL import Image

from seg_uncertainty.core.errors import InputError
from seg_uncertainty.data.formats import open_image
from tests.data.reading import mask_of, noise, read, with_palette, write_raster

IDS = (noise(8, 12) > 180).astype(np.uint8)


@pytest.mark.parametrize("compression", [None, "lzw", "packbits", "zlib", "jpeg"])
@pytest.mark.parametrize("layout", [{}, {"rowsperstrip": 8}, {"tile": (16, 16)}])
@pytest.mark.parametrize("share", [0.5, 0.99])
def test_a_truncated_tiff_is_never_filled_in(tmp_path, compression, layout, share):
    tifffile.imwrite(path := tmp_path / "a.tif", noise(64, 64, 3), compression=compression, **layout)
    assert read(path)[0].shape == (64, 64, 3)
    os.truncate(path, int(share * path.stat().st_size))
    with pytest.raises(InputError, match=r"a\.tif is damaged or cut short"):
        read(path)


@pytest.mark.parametrize("options", [{"imagej": True}, {"ome": True}, {}])
@pytest.mark.parametrize("share", [0.4, 0.7])
def test_channels_are_not_lost_with_the_end_of_the_file(tmp_path, options, share):
    path, stored = tmp_path / "a.tif", noise(3, 64, 64)
    tifffile.imwrite(path, stored, photometric="minisblack", metadata={"axes": "CYX"}, **options)
    assert read(path)[0].shape == (64, 64, 3)
    os.truncate(path, int(share * path.stat().st_size))
    with pytest.raises(InputError, match="damaged or cut short"):
        read(path)


def test_a_strip_that_ends_early_inside_the_file_is_not_filled_in(tmp_path):
    tifffile.imwrite(path := tmp_path / "a.tif", noise(64, 64), compression="lzw", rowsperstrip=32)
    with tifffile.TiffFile(path, mode="r+") as file:
        first, second = (tag := file.pages.first.tags["StripByteCounts"]).value
        tag.overwrite((first // 2, second))
    with pytest.raises(InputError, match="damaged or cut short"):
        read(path)


def test_a_truncated_geotiff_is_refused_before_any_window(tmp_path):
    path = write_raster(tmp_path / "a.tif", noise(3, 64, 64), compress="lzw", blockysize=8)
    os.truncate(path, path.stat().st_size - 100)
    with pytest.raises(InputError, match="damaged or cut short"):
        open_image(path)


@pytest.mark.parametrize(
    "stored", [IDS > 0, IDS, IDS * 255, IDS.astype(np.uint16)], ids=["bool", "ids", "255", "16 bits"]
)
@pytest.mark.parametrize("on_the_map", [False, True])
def test_a_white_is_zero_mask_holds_its_labels_as_stored(tmp_path, stored, on_the_map):
    tifffile.imwrite(path := tmp_path / "a.tif", stored, photometric="miniswhite")
    if on_the_map:
        (tmp_path / "a.tfw").write_text("2\n0\n0\n-2\n101\n199\n")
    np.testing.assert_array_equal(mask_of(path, path), IDS)


@pytest.mark.parametrize("extension", ["png", "tif"])
def test_an_inverting_palette_does_not_swap_the_classes(tmp_path, extension):
    ramp = np.arange(255, -1, -1).repeat(3).reshape(256, 3)
    with_palette(IDS * 255, ramp).save(path := tmp_path / f"a.{extension}")
    np.testing.assert_array_equal(mask_of(path, path), IDS)


def test_a_fax_coded_mask_is_read_as_a_viewer_shows_it(tmp_path):
    Image.fromarray(IDS > 0).save(path := tmp_path / "a.tif", compression="group4", tiffinfo={262: 0})
    with tifffile.TiffFile(path) as file:
        assert file.pages.first.photometric == tifffile.PHOTOMETRIC.MINISWHITE
    np.testing.assert_array_equal(mask_of(path, path), IDS)


def behind_a_thumbnail(path, pixels, **options):
    with tifffile.TiffWriter(path) as file:
        file.write(noise(4, 6, 3), subfiletype=1, metadata=None, subifds=options.pop("subifds", None))
        file.write(pixels, metadata=None, **options)
    return path


@pytest.mark.parametrize("subifds", [None, 1])
def test_the_picture_behind_a_thumbnail_is_read(tmp_path, subifds):
    path = behind_a_thumbnail(tmp_path / "a.tif", stored := noise(16, 24, 3), subifds=subifds)
    np.testing.assert_array_equal(read(path)[0], stored)


@pytest.mark.parametrize(
    "options", [{"colormap": np.zeros((3, 256), np.uint16)}, {"extratags": [(33550, "d", 3, (1, 1, 0))]}]
)
def test_a_thumbnail_never_stands_in_for_the_picture(tmp_path, options):
    with pytest.raises(InputError, match="starts with a thumbnail"):
        read(behind_a_thumbnail(tmp_path / "a.tif", noise(16, 24), **options))


@pytest.mark.parametrize(
    ("dtype", "opaque"),
    [("int16", 32767), ("int16", 255), ("uint16", 255), ("float32", 255), ("float32", 1), ("int32", 65535)],
)
@pytest.mark.parametrize("on_the_map", [False, True])
@pytest.mark.parametrize("bands", [3, 5])
def test_alpha_of_any_type_marks_no_data(tmp_path, dtype, opaque, on_the_map, bands):
    stored = noise(20, 30, bands + 1, dtype=dtype)
    stored[..., -1] = opaque
    stored[:4, :, -1] = 0
    tags = [(33550, "d", 3, (2, 2, 0)), (33922, "d", 6, (0, 0, 0, 5, 5, 0))] * on_the_map
    options = {"photometric": "rgb", "planarconfig": "contig", "extrasamples": [0] * (bands - 3) + [2]}
    tifffile.imwrite(tmp_path / "a.tif", stored, extratags=tags, **options)
    pixels, valid = read(tmp_path / "a.tif")
    np.testing.assert_array_equal(pixels, stored[..., :-1])
    np.testing.assert_array_equal(valid, stored[..., -1] > 0)
    tifffile.imwrite(tmp_path / "b.tif", stored := noise(20, 30, bands + 1, dtype=dtype), **options)
    np.testing.assert_array_equal(read(tmp_path / "b.tif")[0], stored)
