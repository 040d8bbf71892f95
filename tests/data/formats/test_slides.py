import math
import os
from contextlib import ExitStack

import cv2
import imagecodecs
import numpy as np
import pytest
import tifffile
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from seg_uncertainty.core.classes import VOID, ClassTable, LabelCode
from seg_uncertainty.core.errors import InputError
from seg_uncertainty.core.windows import grid, whole
from seg_uncertainty.data.formats import open_image, tiff
from seg_uncertainty.data.formats.resampling import resampled
from seg_uncertainty.data.formats.slide import SlideSource
from seg_uncertainty.data.result_formats import ResultFiles, format_of
from tests.data.reading import noise, read
from tests.data.slides import GLASS, halved, section, write_pyramid, write_svs

PIXELS = noise(200, 328, 3)
LEVELS = [PIXELS, halved(PIXELS, 2), halved(PIXELS, 4)]
KINDS = {
    "svs": lambda path: write_svs(path / "a.svs", PIXELS, 0.5),
    "svs named tif": lambda path: write_svs(path / "a.tif", PIXELS, 0.5),
    "pages": lambda path: write_pyramid(path / "a.tif", LEVELS, 0.5),
    "ome": lambda path: write_pyramid(path / "a.ome.tif", LEVELS, 0.5, ome=True),
    "strips": lambda path: write_pyramid(path / "a.tif", LEVELS[:1], 0.5, tile=None, rowsperstrip=7),
    "planes": lambda path: write_pyramid(
        path / "a.tif", [np.moveaxis(each, -1, 0) for each in LEVELS], 0.5, photometric="rgb", planarconfig=2
    ),
    "channels": lambda path: write_pyramid(
        path / "a.ome.tif",
        [np.moveaxis(each, -1, 0) for each in LEVELS],
        0.5,
        ome=True,
        photometric="minisblack",
        metadata={"axes": "CYX"},
    ),
}


def at(path, mpp):
    with open_image(path, mpp=mpp) as slide:
        return slide.read()[0]


@pytest.mark.parametrize("kind", KINDS)
def test_windows_levels_and_areas(tmp_path, kind):
    path, window = KINDS[kind](tmp_path), np.s_[30:131, 63:328]
    with open_image(path, mpp=0.5) as slide:
        assert (slide.kind, slide.shape, slide.mpp, slide.unit) == ("slide", (200, 328), 0.5, "mm²")
        np.testing.assert_array_equal(slide.read(window)[0], PIXELS[window])
    with open_image(path, mpp=2) as slide:
        np.testing.assert_allclose(slide.read()[0], LEVELS[2], atol=1)
        assert slide.pixel_size(window) * math.prod(slide.shape) == pytest.approx(0.1 * 0.164)
    # The thumbnail has this size, and is black.
    np.testing.assert_allclose(at(path, 4), halved(PIXELS, 8), atol=1)


def test_the_coarsest_level_that_is_fine_enough_is_read(tmp_path):
    path = write_pyramid(tmp_path / "a.tif", [np.full_like(x, n) for n, x in enumerate(LEVELS)], 0.5)
    found = {mpp: at(path, mpp) for mpp in (0.48, 0.9, 0.97, 1.5, 2.05, 30)}
    assert [int(pixels.mean()) for pixels in found.values()] == [0, 0, 1, 1, 2, 2]
    assert [pixels.shape[0] for pixels in found.values()] == [200, 111, 100, 67, 50, 3]


def test_a_padded_level_is_passed_over(tmp_path):
    padded = np.pad(LEVELS[1], [(0, 28), (0, 28), (0, 0)])
    np.testing.assert_allclose(
        at(write_pyramid(tmp_path / "a.tif", [PIXELS, padded], 1), 2), LEVELS[1], atol=1
    )


@given(st.integers(1, 40), st.integers(1, 60), st.integers(1, 9))
def test_resampling_is_the_mean_by_area_whatever_the_window(height, width, side):
    values, shape = noise(40, 60, 2, dtype=np.float32), (height, width)
    found = np.empty((*shape, 2), np.float32)
    for window in grid(shape, (3 * side, 4 * side)):
        found[window] = resampled(lambda part: (values[part], None), (40, 60), shape, window, average=True)[0]
    rows = values.astype(float).repeat(height, 0).reshape(height, 40, 60, 2).mean(1)
    np.testing.assert_allclose(found, rows.repeat(width, 1).reshape(*shape, 60, 2).mean(2), rtol=1e-5)


def test_a_resolution_that_is_unstated_or_too_fine_is_refused(tmp_path):
    Image.fromarray(PIXELS).save(picture := tmp_path / "a.png")
    printed = write_pyramid(tmp_path / "a.tif", LEVELS, resolution=(300, 300), resolutionunit="inch")
    for path in (picture, printed, write_svs(tmp_path / "a.svs", PIXELS, None)):
        with pytest.raises(InputError, match=r"does not state the size of its pixels.*--mpp 0"):
            at(path, 100)
    with open_image(tmp_path / "a.svs") as slide:
        assert (slide.unit, slide.mpp) == ("pixels", None)
    with pytest.raises(InputError, match=r"scanned at 0\.5 µm.*--mpp 0\.5 or more"):
        at(write_svs(tmp_path / "b.svs", PIXELS, 0.5), 0.25)


@pytest.mark.parametrize("kind", ["pages", "ome", "channels"])
def test_a_pyramid_that_fits_in_memory_stays_a_picture(tmp_path, kind, monkeypatch):
    with open_image(path := KINDS[kind](tmp_path)) as source:
        assert (source.kind, source.unit, source.glass(whole(source.shape))) == ("picture", "pixels", None)
    monkeypatch.setattr(tiff, "MAX_PIXELS", 200 * 328 - 1)
    with open_image(path) as source:
        assert source.kind == "slide"
        np.testing.assert_array_equal(source.read()[0], PIXELS)


@pytest.mark.parametrize("options", [{}, {"colormap": noise(3, 256, dtype=np.uint16)}])
def test_a_mask_reads_alike_with_levels_and_without(tmp_path, options):
    ids = PIXELS[..., 0] % 3
    with (
        open_image(write_pyramid(tmp_path / "a.tif", [ids], **options), mask=True) as flat,
        open_image(write_pyramid(tmp_path / "b.tif", [ids, halved(ids, 2)], **options), mask=True) as pyramid,
    ):
        assert pyramid.windowed and not flat.windowed
        np.testing.assert_equal((pyramid.read(), pyramid.palette), (flat.read(), flat.palette))


@pytest.mark.parametrize("second", ["label", "scene 2"])
def test_other_pictures_in_an_ome_file(tmp_path, second):
    with tifffile.TiffWriter(path := tmp_path / "a.ome.tif") as file:
        for name, levels in ((second, LEVELS[1:]), ("scan", LEVELS[:2])):
            sides = dict.fromkeys(("PhysicalSizeX", "PhysicalSizeY"), 0.25 if name == "scan" else 9)
            file.write(levels[0], tile=(32, 32), subifds=1, metadata={"Name": name, **sides})
            file.write(levels[1], tile=(32, 32), subfiletype=1)
    if second == "label":
        with open_image(path) as slide:
            assert (slide.shape, slide.mpp) == ((200, 328), 0.25)
    else:
        with pytest.raises(InputError, match="holds 2 scans"):
            read(path)


@pytest.mark.parametrize("compression", ["jpeg", "zlib"])
def test_a_damaged_tile_is_named_and_never_filled_in(tmp_path, compression):
    path = write_svs(tmp_path / "a.svs", PIXELS, compression=compression)
    with tifffile.TiffFile(path) as file:
        start, size = file.pages.first.dataoffsets[8], file.pages.first.databytecounts[8]
    with path.open("r+b") as file:
        file.seek(start + size // 2)
        file.write(bytes(size - size // 2))
    with open_image(path) as slide:
        assert slide.read(np.s_[:64, :])[0].shape == (64, 328, 3)
        with pytest.raises(InputError, match=r"a\.svs is damaged.*tile at x=128, y=64"):
            slide.read()
    os.truncate(path, start)
    with pytest.raises(InputError, match="damaged or cut short"):
        open_image(path)


def test_missing_and_transparent_tiles_are_no_data(tmp_path):
    tile = np.dstack([PIXELS[:32, :32], np.full((32, 32), 255, np.uint8)])
    tiles = iter([tile, None, tile * np.uint8([1, 1, 1, 0]), tile])
    layout = {"shape": (64, 64, 4), "dtype": "uint8", "tile": (32, 32), "compression": "zlib"}
    tifffile.imwrite(path := tmp_path / "a.tif", tiles, resolution=(1e4, 1e4), resolutionunit=3, **layout)
    with open_image(path, mpp=2) as slide:
        pixels, valid = slide.read()
    np.testing.assert_array_equal(valid, np.eye(2, dtype=bool).repeat(16, 0).repeat(16, 1))
    np.testing.assert_allclose(pixels[16:, 16:], halved(PIXELS[:32, :32], 2), atol=1)


@pytest.mark.parametrize("factors", [(), (4,)])
def test_glass_is_what_lies_far_from_any_tissue(tmp_path, factors):
    pixels, mask = section()
    pixels[150:199:24, 200:321] = pixels[150:199, 200:321:24] = 150  # the thin walls of fat cells
    with open_image(write_svs(tmp_path / "a.svs", pixels, factors=factors)) as slide:
        glass = slide.glass(whole(slide.shape))
        for window in grid(slide.shape, (70, 90)):
            part = slide.glass(window)
            np.testing.assert_array_equal(False if part is None else part, glass[window])
    distance = 2 * cv2.distanceTransform((pixels.min(axis=-1) > 230).view(np.uint8), cv2.DIST_L2, 0)
    assert glass[16:, 16:][distance[16:, 16:] > 32].all() and not glass[distance < 8].any()
    assert not glass[150:199, 200:321].any() and not glass[mask > 0].any()


@pytest.mark.parametrize(
    ("color", "is_glass"), [(GLASS, True), ((215, 210, 220), True), ((240, 205, 225), False), (0, False)]
)
def test_only_bright_and_colourless_is_glass(tmp_path, color, is_glass):
    with open_image(write_svs(tmp_path / "a.svs", np.full((64, 64, 3), color, np.uint8))) as slide:
        assert (slide.glass(whole(slide.shape)) is not None) == is_glass


@pytest.mark.parametrize("classes", [3, 300])
def test_results_are_pyramids_whatever_the_order_of_the_windows(tmp_path, classes):
    shape, code = (300, 700), LabelCode(ClassTable.of(classes), None)
    labels, values = (noise(*shape, dtype=np.uint16) % classes).astype(int), noise(*shape, dtype=np.float32)
    labels[:, 200:600], values[:, 200:600] = VOID, np.nan
    files = ResultFiles(tmp_path / "out/l.tif", {"entropy": tmp_path / "out/e.tif"}, code)
    with open_image(write_svs(tmp_path / "a.svs", noise(*shape, 3))) as slide, ExitStack() as stack:
        write = format_of(slide.kind).write_windows(slide, files, stack)
        for window in reversed(list(grid(shape, (130, 310)))):
            write(window, labels[window], {"entropy": values[window]})
    assert sorted(os.listdir(tmp_path / "out")) == ["e.tif", "l.tif"]
    for path, expected in ((files.labels, code.encode(labels)), (files.maps["entropy"], values)):
        with tifffile.TiffFile(path) as file:
            levels = file.series[0].levels
            assert file.is_ome and len(levels) == 3
            for number, level in enumerate(levels):
                assert level.keyframe.is_tiled
                np.testing.assert_array_equal(level.asarray(), expected[:: 2**number, :: 2**number])
        with SlideSource(path, mask=True) as saved:
            assert saved.mpp == 2
            np.testing.assert_array_equal(saved.read()[0][..., 0], expected)


@pytest.mark.realdata
def test_a_scanner_s_own_file(data):
    path = data / "slide" / "CMU-1-Small-Region.svs"
    with open_image(path) as slide:
        assert (slide.shape, slide.mpp) == ((2967, 2220), 0.499)
        pixels, glass = slide.read()[0], slide.glass(whole(slide.shape))
    np.testing.assert_array_equal(pixels, tifffile.imread(path))
    assert glass.mean() > 0.5 and glass[pixels.min(axis=-1) < 200].mean() < 0.001


def test_a_resolution_as_imagej_and_a_european_scanner_state_it(tmp_path):
    tifffile.imwrite(
        path := tmp_path / "a.tif", PIXELS, imagej=True, resolution=(2, 2), metadata={"unit": "um"}
    )
    for each in (path, write_svs(tmp_path / "a.svs", PIXELS, "0,5")):
        with open_image(each, mpp=0.5) as slide:
            assert slide.mpp == 0.5 and np.array_equal(slide.read()[0], PIXELS)


@pytest.mark.parametrize(("compression", "space"), [(33003, "YCbCr"), (33005, "RGB")])
def test_aperios_jpeg_2000_comes_as_rgb(tmp_path, compression, space):
    stored = np.asarray(Image.fromarray(pixels := PIXELS[:32, :32]).convert(space))
    tile = bytes(imagecodecs.jpeg2k_encode(stored, level=0, codecformat="j2k", mct=False))
    layout = {"shape": pixels.shape, "dtype": "uint8", "tile": (32, 32), "photometric": "rgb"}
    tifffile.imwrite(tmp_path / "a.svs", iter([tile]), compression=compression, **layout)
    with open_image(tmp_path / "a.svs") as slide:
        np.testing.assert_allclose(slide.read()[0].astype(int), pixels, atol=3)


def test_a_philips_slide_has_the_resolution_of_its_notes_and_not_of_its_tags(tmp_path):
    def level(rows, columns):
        spacing = f'<Attribute Name="DICOM_PIXEL_SPACING">"{rows}" "{columns}"</Attribute>'
        return f'<DataObject ObjectType="PixelDataRepresentation">{spacing}</DataObject>'

    levels = level(0.00025, 0.000252) + level(0.0005, 0.000504)
    notes = f'<DataObject ObjectType="DPUfsImport"><Array>{levels}</Array></DataObject>'
    pixels = noise(96, 160, 3)
    options = {"tile": (32, 32), "software": "Philips DP v1.0", "metadata": None}
    options |= {"resolution": (1e4, 1e4), "resolutionunit": "centimeter"}
    with tifffile.TiffWriter(path := tmp_path / "a.tiff") as file:
        file.write(pixels, description=notes, **options)
        padded = np.pad(pixels[::2, ::2], [(0, 16), (0, 16), (0, 0)])
        file.write(padded, description="level=1", subfiletype=1, **options)
    with open_image(path, mpp=0.5) as slide:
        assert slide.sides == pytest.approx((0.5, 0.504))
        np.testing.assert_array_equal(slide.read()[0], pixels[::2, ::2])
