"""nnU-Net's layout: a file for each channel."""

import os

import numpy as np
import pytest
import torch
from PIL import Image
from torch import nn

import seg_uncertainty as su
from seg_uncertainty.core.errors import InputError, SegUncertaintyWarning
from seg_uncertainty.core.options.data import ImageOptions, MaskOptions
from seg_uncertainty.data.channel_files import join_channels
from seg_uncertainty.data.pairing import find_items
from tests.training import toy


def write(path, values, shift=0):
    path.parent.mkdir(parents=True, exist_ok=True)
    if path.suffix == ".gz":
        nibabel, affine = pytest.importorskip("nibabel"), np.eye(4)
        affine[0, 3] = shift
        nibabel.save(nibabel.Nifti1Image(np.atleast_3d(values), affine), path)
    elif path.suffix == ".tif":
        rasterio = pytest.importorskip("rasterio")
        grid = {"crs": "EPSG:32633", "transform": rasterio.Affine(10, 0, 10 * shift, 0, -10, 0)}
        height, width = values.shape
        with rasterio.open(path, "w", width=width, height=height, count=1, dtype="uint8", **grid) as file:
            file.write(values, 1)
    else:
        Image.fromarray(values).save(path)


def joined(root, images, channels, masks=(), folder="i", colour=False, **options):
    """Each result's name, and the number of its files."""
    for name in images:
        write(root / folder / name, np.zeros((4, 4, 3) if colour else (4, 4), np.uint8))
    for name in masks:
        write(root / "m" / name, np.zeros((4, 4), np.uint8))
    given = {"images": root / folder, **options}
    items = find_items(MaskOptions(masks=root / "m", **given) if masks else ImageOptions(**given))
    return {item.name: len(item.files) for item in join_channels(items, channels)}


def numbered(name, count, suffix=".png"):
    return [f"{name}_{number:04}{suffix}" for number in range(count)]


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("images", "channels", "options", "expected"),
    [
        ([*numbered("x/a", 2), "b.png"], 2, {}, {"x/a": 2, "b": 1}),
        ([*numbered("a", 2), "a.png"], 2, {}, {"a": 1, "a_0000": 2}),
        (numbered("a", 3, ".nii.gz"), 3, {}, {"a": 3}),
        (numbered("a", 3), 3, {"folder": "imagesTs"}, {"a": 3}),
        (numbered("a", 3), 3, {"masks": ["a.png"]}, {"a": 3}),
        (numbered("a_0000", 2), None, {"masks": ["a_0000_mask.png"]}, {"a_0000": 2}),
        (numbered("a", 1), 1, {"masks": ["a.png"]}, {"a_0000": 1}),
        (numbered("a", 1, ".nii.gz"), 3, {}, {"a_0000": 1}),
        (numbered("a", 2), 1, {}, {"a_0000": 1, "a_0001": 1}),
        (numbered("a", 2), 3, {}, {"a_0000": 1, "a_0001": 1}),
        (numbered("a", 2), None, {}, {"a_0000": 1, "a_0001": 1}),
        (numbered("a", 3), 3, {"colour": True}, {"a_0000": 1, "a_0001": 1, "a_0002": 1}),
        (numbered("a", 2), None, {"masks": numbered("a", 2)}, {"a_0000": 1, "a_0001": 1}),
    ],
)
def test_numbered_files_are_channels_only_where_something_shows_it(
    tmp_path, images, channels, options, expected
):
    assert joined(tmp_path, images, channels, **options) == expected


@pytest.mark.parametrize(
    ("count", "channels", "masks", "expected", "message"),
    [
        (2, 1, ["a.png"], ["a_0000"], "left out.*a_0001.png"),
        (2, None, ["a_0000.png"], ["a_0000"], "left out.*a_0001.png"),
    ],
)
def test_files_that_are_not_joined_may_get_a_word(tmp_path, count, channels, masks, expected, message):
    with pytest.warns(SegUncertaintyWarning, match=message):
        assert joined(tmp_path, numbered("a", count), channels, masks) == dict.fromkeys(expected, 1)


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda path: path.unlink(), "is missing"),
        (lambda path: write(path, np.zeros((4, 5), np.uint8)), "one grid"),
        (lambda path: write(path, np.zeros((4, 4), np.uint8), shift=2), "places it elsewhere"),
    ],
)
@pytest.mark.parametrize("number", [0, 2])
def test_a_case_with_a_bad_channel_fails_alone(tmp_path, spoil, message, number):
    joined(tmp_path, [*numbered("a", 3, ".nii.gz"), *numbered("b", 3, ".nii.gz")], 3)
    spoil(tmp_path / "i" / f"a_{number:04}.nii.gz")
    bad, good = join_channels(find_items(ImageOptions(images=tmp_path / "i")), 3)
    with pytest.raises(InputError, match=message) as caught:
        bad.open()
    assert f"a_{number:04}" in str(caught.value)
    with good.open() as source:
        assert source.read()[0].shape == (4, 4, 1, 3)


def write_cases(root, suffix):
    """Channel k is bright where the class is k."""
    truth = toy.blocks(np.random.default_rng(0), (16, 24), classes=2, side=4)
    for case in "ab":
        write(root / "masks" / f"{case}{suffix}", truth)
        for number, name in enumerate(numbered(case, 2, suffix)):
            write(root / "images" / name, (truth == number) * np.uint8(200))
    return truth


@pytest.mark.parametrize("suffix", [".png", ".nii.gz", ".tif"])
def test_every_command_reads_the_channels_in_order_and_notices_a_change(tmp_path, suffix):
    truth = write_cases(tmp_path, suffix)
    model = nn.Sequential(nn.Conv2d(2, 2, 1, bias=False), nn.Dropout(0.01))
    model[0].weight.data = 5 * torch.eye(2)[..., None, None]
    common = {"model": model, "classes": 2, "normalization": "unit", "images": tmp_path / "images"}
    common["samples"] = 4
    assert su.evaluate(**common, masks=tmp_path / "masks", out=tmp_path / "scored").metrics["miou"] == 1
    su.calibrate(**common, masks=tmp_path / "masks", out=tmp_path / "calibration.safetensors")
    np.testing.assert_array_equal(su.predict(**common, out=tmp_path / "out").labels("a").squeeze(), truth)
    write(changed := tmp_path / "images" / f"a_0001{suffix}", np.full_like(truth, 255))
    os.utime(changed, (1, 1))
    results = su.predict(**common, out=tmp_path / "out")
    assert results.labels("a").all()
    np.testing.assert_array_equal(results.labels("b").squeeze(), truth)


def test_three_grey_pictures_for_a_colour_network_need_the_flag(tmp_path):
    with pytest.raises(InputError, match="--channel-files join or"):
        joined(tmp_path, numbered("a", 3), 3)
    assert joined(tmp_path, numbered("a", 3), 3, channel_files="join") == {"a": 3}
    assert [*joined(tmp_path, numbered("a", 3), 3, channel_files="separate").values()] == [1, 1, 1]
