import struct
import zlib

import cv2
import numpy as np
import pytest
import tifffile
from PIL import Image, ImageOps

from seg_uncertainty.core.errors import InputError
from seg_uncertainty.core.normalization import Normalization, match_channels
from seg_uncertainty.data.formats import open_image
from seg_uncertainty.data.formats import source as source_module
from seg_uncertainty.data.statistics import normalization_for
from tests.data.reading import noise, read, with_palette


@pytest.mark.parametrize("extension", ["png", "jpg", "JPG", "tif", "bmp", "gif", "webp"])
def test_red_reaches_channel_0(tmp_path, extension):
    Image.new("RGB", (12, 8), (250, 0, 0)).save(path := tmp_path / f"é 图.{extension}")
    pixels, valid = read(path)
    assert pixels.shape == (8, 12, 3) and valid is None
    np.testing.assert_allclose(pixels[4, 4], [250, 0, 0], atol=4)


def test_bytes_decide_the_format(tmp_path):
    Image.new("RGB", (12, 8)).save(tmp_path / "a.png", "JPEG")
    tifffile.imwrite(tmp_path / "b.png", noise(8, 12, dtype=np.float32))
    assert read(tmp_path / "a.png")[0].shape == (8, 12, 3)
    assert read(tmp_path / "b.png")[0].dtype == np.float32


@pytest.mark.parametrize("extension", ["png", "tif"])
@pytest.mark.parametrize("channels", [1, 3, 4])
def test_16_bits_keep_their_range(tmp_path, extension, channels):
    stored = noise(8, 12, channels, dtype=np.uint16)
    stored[..., 3:] = 65535
    if channels == 4 and extension == "tif":
        tifffile.imwrite(tmp_path / "a.tif", stored[..., [2, 1, 0, 3]], compression="lzw")
    else:
        assert cv2.imwrite(str(tmp_path / f"a.{extension}"), stored)
    np.testing.assert_array_equal(read(tmp_path / f"a.{extension}")[0], stored[..., :3][..., ::-1])


@pytest.mark.parametrize("dtype", ["int8", "int16", ">u2", "uint32", "float16", "float32", "float64"])
def test_tiffs_keep_their_values(tmp_path, dtype):
    tifffile.imwrite(tmp_path / "a.tif", stored := noise(8, 12, dtype=dtype), compression="lzw")
    pixels, _ = read(tmp_path / "a.tif")
    assert pixels.dtype.isnative
    np.testing.assert_array_equal(pixels[..., 0], stored)


@pytest.mark.parametrize(
    ("mode", "extension"), [("CMYK", "jpg"), ("CMYK", "tif"), ("P", "png"), ("P", "tif"), ("YCbCr", "jpg")]
)
def test_other_colour_models_look_as_in_a_viewer(tmp_path, mode, extension):
    Image.new("RGB", (12, 8), (204, 51, 0)).convert(mode).save(path := tmp_path / f"a.{extension}")
    np.testing.assert_allclose(read(path)[0][4, 4], [204, 51, 0], atol=4)


@pytest.mark.parametrize("extension", ["png", "tif"])
@pytest.mark.parametrize("mode", ["L", "LA", "1"])
def test_grey_has_one_channel(tmp_path, mode, extension):
    Image.new("L", (12, 8), 255).convert(mode).save(path := tmp_path / f"a.{extension}")
    np.testing.assert_array_equal(read(path)[0], np.full((8, 12, 1), 255))


def test_a_tiff_whose_zero_is_white_is_inverted(tmp_path):
    for dtype in (np.uint8, np.uint16):
        tifffile.imwrite(tmp_path / "a.tif", np.zeros((8, 12), dtype), photometric="miniswhite")
        assert read(tmp_path / "a.tif")[0].min() == np.iinfo(dtype).max


@pytest.mark.parametrize("extension", ["png", "tif", "webp"])
def test_transparent_pixels_are_no_data(tmp_path, extension):
    stored = noise(8, 12, 4)
    stored[..., 3] = 255
    stored[:2, :, 3] = 0
    Image.fromarray(stored).save(path := tmp_path / f"a.{extension}", lossless=True)
    pixels, valid = read(path)
    np.testing.assert_array_equal(valid, stored[..., 3] > 0)
    np.testing.assert_array_equal(pixels[valid], stored[valid][:, :3])


@pytest.mark.parametrize("extension", ["jpg", "png", "webp", "tif"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_exif_rotation_is_applied(tmp_path, extension, orientation):
    image = Image.fromarray(noise(8, 12, 3))
    (exif := Image.Exif())[0x0112] = orientation
    image.save(path := tmp_path / f"a.{extension}", exif=exif)
    np.testing.assert_array_equal(read(path)[0], np.asarray(ImageOps.exif_transpose(Image.open(path))))


def test_a_palette_tiff_is_turned_once(tmp_path):
    indices, colors = noise(8, 12), noise(256, 3)
    with_palette(indices, colors).save(tmp_path / "a.tif", tiffinfo={0x0112: 6})
    np.testing.assert_array_equal(read(tmp_path / "a.tif")[0], np.rot90(colors[indices], -1))


@pytest.mark.parametrize("bands", [2, 4, 7])
@pytest.mark.parametrize("layout", ["contig", "separate", "pages"])
def test_every_band_of_a_tiff_is_read(tmp_path, bands, layout):
    stored, path = noise(bands, 8, 12, dtype=np.uint16), tmp_path / "a.tif"
    if layout == "pages":
        tifffile.imwrite(path, stored, imagej=True, metadata={"axes": "CYX"})
    else:
        array = np.moveaxis(stored, 0, -1) if layout == "contig" else stored
        tifffile.imwrite(path, array, photometric="minisblack", planarconfig=layout)
    np.testing.assert_array_equal(read(path)[0], np.moveaxis(stored, 0, -1))


def test_a_fourth_band_of_data_is_kept_though_tagged_as_alpha(tmp_path):
    tifffile.imwrite(tmp_path / "a.tif", stored := noise(8, 12, 4), photometric="rgb")
    np.testing.assert_array_equal(read(tmp_path / "a.tif")[0], stored)


@pytest.mark.parametrize("extension", ["tif", "gif", "png", "webp"])
def test_stacks_and_animations_are_refused(tmp_path, extension):
    first, *rest = (Image.new("L", (12, 8), grey) for grey in (0, 100, 200))
    first.save(path := tmp_path / f"a.{extension}", save_all=True, append_images=rest)
    with pytest.raises(InputError, match=rf"a\.{extension} is (a stack of 3 pages|an animation)"):
        read(path)


def test_pages_of_different_sizes_are_refused_but_a_thumbnail_is_not(tmp_path):
    for name, kind in (("pages.tif", 0), ("thumbnail.tif", 1)):
        with tifffile.TiffWriter(tmp_path / name) as file:
            file.write(noise(16, 24), metadata=None)
            file.write(noise(5, 7), subfiletype=kind, metadata=None)
    assert read(tmp_path / "thumbnail.tif")[0].shape == (16, 24, 1)
    with pytest.raises(InputError, match="2 pages"):
        read(tmp_path / "pages.tif")


def test_nan_and_a_declared_value_are_no_data(tmp_path):
    stored = noise(8, 12, dtype=np.float32)
    stored[0, :3] = np.nan, np.inf, -9999
    tifffile.imwrite(tmp_path / "a.tif", stored, extratags=[(42113, "s", 0, "-9999")])
    assert np.argwhere(~read(tmp_path / "a.tif")[1]).tolist() == [[0, 0], [0, 1], [0, 2]]


@pytest.mark.parametrize("extension", ["jpg", "png", "tif", "bmp", "gif", "webp"])
@pytest.mark.parametrize("share", [0, 0.002, 0.6])
def test_a_truncated_file_is_named(tmp_path, extension, share):
    Image.fromarray(noise(64, 64, 3)).save(path := tmp_path / f"cut.{extension}")
    path.write_bytes(path.read_bytes()[: int(share * path.stat().st_size)])
    with pytest.raises(InputError, match=rf"cut\.{extension} is .*damaged"):
        read(path)


def test_a_missing_file_is_named(tmp_path):
    with pytest.raises(InputError, match=r"cannot read .*gone\.png: No such file"):
        read(tmp_path / "gone.png")


def png_claiming(path, side):
    Image.new("L", (1, 1)).save(path)
    content = bytearray(path.read_bytes())
    content[16:24] = struct.pack(">II", side, side)
    content[29:33] = struct.pack(">I", zlib.crc32(content[12:29]))
    path.write_bytes(content)
    return path


@pytest.mark.filterwarnings("error")
def test_our_pixel_limit_replaces_pillows(tmp_path):
    assert open_image(png_claiming(tmp_path / "a.png", 16384)).shape == (16384, 16384)
    with pytest.raises(InputError, match=r"16385×16385, above the limit of 268,435,456 pixels.*GeoTIFF"):
        open_image(png_claiming(tmp_path / "a.png", 16385))


def test_a_tiff_past_the_limit_is_refused_from_its_header(tmp_path):
    tifffile.imwrite(tmp_path / "a.tif", shape=(20000, 20000), dtype="uint8")
    with pytest.raises(InputError, match="above the limit"):
        open_image(tmp_path / "a.tif")


@pytest.mark.parametrize(("channels", "dtype"), [(1, np.uint8), (3, np.uint8), (6, np.int32)])
def test_a_reduced_copy_keeps_the_picture(tmp_path, channels, dtype):
    small = noise(4, 6, channels, dtype=dtype)
    stored = small.repeat(5, 0).repeat(5, 1).squeeze()
    tifffile.imwrite(
        tmp_path / "a.tif", stored, photometric="minisblack", planarconfig="contig" * (channels > 1) or None
    )
    with open_image(tmp_path / "a.tif") as source:
        np.testing.assert_array_equal(source.reduced(6)[0], small[..., :3])
        assert source.reduced(100)[0].shape == (20, 30, min(channels, 3))


def test_only_grey_and_colour_convert():
    colour = noise(8, 12, 3)
    grey = match_channels(colour, 1, "a")
    np.testing.assert_allclose(
        grey[..., 0].astype(int), np.asarray(Image.fromarray(colour).convert("L")), atol=1
    )
    np.testing.assert_array_equal(match_channels(match_channels(grey, 3, "a"), 1, "a"), grey)
    with pytest.raises(InputError, match="a has 13 channels and the network takes 3"):
        match_channels(noise(2, 2, 13), 3, "a")


def test_per_image_statistics_span_the_blocks_and_skip_no_data(tmp_path, monkeypatch):
    monkeypatch.setattr(source_module, "_BLOCK_VALUES", 100)
    stored = noise(20, 12, 3, dtype=np.float32) + np.arange(20, dtype=np.float32)[:, None, None] * 100
    stored[:5] = np.nan
    tifffile.imwrite(tmp_path / "a.tif", stored, photometric="rgb")
    with open_image(tmp_path / "a.tif") as source:
        found = normalization_for(source, Normalization(per_image=True))
        assert len(normalization_for(source, Normalization(per_image=True), 1).mean) == 1
    np.testing.assert_allclose(found.mean, np.nanmean(stored.astype(float), (0, 1)))
    np.testing.assert_allclose(found.std, np.nanstd(stored.astype(float), (0, 1)))


def test_a_header_that_is_cut_short_is_reported_without_pythons_own_words(tmp_path):
    (path := tmp_path / "a.tif").write_bytes(b"II*\0\x08")
    with pytest.raises(InputError, match=r"a\.tif is damaged or cut short; replace"):
        open_image(path)
