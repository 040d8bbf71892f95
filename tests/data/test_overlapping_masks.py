"""Masks of classes that overlap, whose labels have a bit for each class."""

import json
from pathlib import Path

import numpy as np
import pytest
import tifffile
from PIL import Image

from seg_uncertainty.core.classes import VOID, ClassTable, labels_of_class
from seg_uncertainty.core.errors import InputError
from seg_uncertainty.core.limits import MAX_OVERLAPPING
from seg_uncertainty.core.options.run import EvaluateOptions
from seg_uncertainty.core.options.training import AugmentOptions
from seg_uncertainty.data.classes import read_classes
from seg_uncertainty.data.masks import decide_masks
from seg_uncertainty.data.pairing import find_items
from seg_uncertainty.training.augment import Augmenter
from tests.data.reading import noise, write_volume
from tests.data.scans import AXIAL, to_ras, write_itk, write_seg_nrrd, write_series
from tests.data.slides import section, write_svs

SHAPE = (9, 14)


@pytest.fixture(autouse=True)
def picture(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Image.fromarray(noise(*SHAPE)).save("a.png")


def layers(count, shape=SHAPE):
    return np.random.default_rng(count).integers(0, 2, (count, *shape), dtype=np.uint8)


def read(mask, classes, image="a.png", **options):
    """The classes' names, and their `(K, *spatial)` labels."""
    settings = EvaluateOptions(images=Path(image), masks=Path(mask), out=Path(), multilabel=True, **options)
    table, void = read_classes(str(classes), ignore=settings.ignore) if classes else (None, None)
    [item] = items = find_items(settings)
    decoder = decide_masks(items, settings, table and table.overlapping(), void)
    with item.open() as source, decoder.open_for(item, source) as opened:
        labels, count = opened.read(), len(decoder.classes.problems)
    return decoder.classes.names, np.stack([labels_of_class(labels, index) for index in range(count)])


@pytest.mark.parametrize("count", [2, 3, 4, MAX_OVERLAPPING])
@pytest.mark.parametrize("axis", [0, -1])
@pytest.mark.parametrize("inside", [1, 255])
def test_a_tiff_as_tifffile_writes_it(count, axis, inside):
    """It tags three channels as colours, and a fourth as transparency."""
    stored = np.moveaxis(layers(count) * inside, 0, axis)
    colours = {"photometric": "rgb", "planarconfig": "contig" if axis else "separate"}
    tifffile.imwrite("m.tif", stored, **colours if count in (3, 4) else {})
    assert np.array_equal(read("m.tif", count)[1], layers(count))


def test_a_nifti_with_void():
    stored = layers(2, (5, 6, 7))
    stored[1, 0], stored[0, 1] = 255, 9
    write_volume("a.nii", noise(5, 6, 7))
    write_volume("m.nii", np.moveaxis(stored, 0, -1))
    _, found = read("m.nii", 2, "a.nii", ignore=9)
    assert (found[:, :2] == VOID).all() and np.array_equal(found[:, 2:], stored[:, 2:])
    with pytest.raises(InputError, match=r"m\.nii holds 9.*--ignore"):
        read("m.nii", 2, "a.nii")


def test_a_picture_is_channels_only_on_request():
    Image.fromarray(np.moveaxis(255 * layers(3), 0, -1)).save("m.png")
    with pytest.raises(InputError, match="--mask-encoding binary"):
        read("m.png", 3)
    assert np.array_equal(read("m.png", 3, mask_encoding="binary")[1], layers(3))
    Image.new("RGB", SHAPE[::-1]).save("m.png")
    assert not read("m.png", 3, mask_encoding="binary")[1].any()


def test_a_label_map_needs_its_regions():
    ids = np.random.default_rng(0).integers(0, 5, SHAPE, dtype=np.uint8)
    tifffile.imwrite("m.tif", ids)
    with pytest.raises(InputError, match=r"is not 2 channels.*mask values of each"):
        read("m.tif", "background,whole,core")
    table = {"background": 0, "whole": [1, 2, 3], "rim": 3, "core": [2, 3], "ignore": 4}
    Path("dataset.json").write_text(json.dumps({"labels": table}))
    names, found = read("m.tif", "dataset.json")
    assert names == ("whole", "rim", "core")
    assert np.array_equal(found, np.where(ids == 4, VOID, [ids > 0, ids == 3, ids > 1]))
    tifffile.imwrite("m.tif", layers(3), photometric="minisblack")
    assert np.array_equal(read("m.tif", "dataset.json")[1], layers(3))
    with pytest.raises(InputError, match="--label-map works on ids"):
        read("m.tif", 3, label_map="1=2")


def test_segments_go_by_their_names():
    pytest.importorskip("SimpleITK")
    stored = layers(2, (5, 6, 7))
    write_itk(Path("a.nrrd"), noise(5, 6, 7))
    write_seg_nrrd(Path("a.seg.nrrd"), np.moveaxis(stored, 0, -1), [("liver", 0, 1), ("tumour", 1, 1)])
    for classes, order in ((None, 1), ("tumour,liver", -1)):
        names, found = read("a.seg.nrrd", classes, "a.nrrd")
        assert names[::order] == ("liver", "tumour") and np.array_equal(found[::order], stored)


@pytest.mark.realdata
def test_the_chest_keeps_its_voxels_of_two_classes(data):
    folder = data / "overlapping"
    names, found = read(folder / "SegmentationOverlapping.seg.nrrd", None, folder / "CTChest4.nrrd")
    assert len(names) == 8 and (found.sum(axis=0) == 2).sum() == 15_514


@pytest.mark.parametrize("shape", [(20, 20), (20, 20, 6)])
def test_augmentation_makes_no_new_label(shape):
    rng, known = np.random.default_rng(0), np.array([0, 2**30 + 1, 2**MAX_OVERLAPPING - 1, VOID], np.int32)
    augmenter = Augmenter(AugmentOptions(rotate=40, flips="all"), shape, rng)
    extent = augmenter.draw_extent()
    _, labels = augmenter.warp(np.zeros((*extent, 1), np.float32), rng.choice(known, extent))
    assert {*labels.flat} == {*known}


@pytest.mark.parametrize("classes", [["background", "a"], MAX_OVERLAPPING + 1])
def test_the_limits(classes):
    with pytest.raises(InputError, match="--multilabel takes 2 to 31 classes"):
        ClassTable.of(classes).overlapping()


@pytest.mark.filterwarnings("error::seg_uncertainty.SegUncertaintyWarning")
def test_channels_are_placed_on_a_series():
    expected = np.pad(layers(2, (4, 6, 3)), [(0, 0), (2, 0), (0, 0), (0, 0)])
    write_series(Path("ct"), noise(6, 6, 3, dtype=np.int16))
    # Cropped, and with its rows reversed as dcm2niix stores them.
    grid = AXIAL @ [[1, 0, 0, 2], [0, -1, 0, 5], [0, 0, 1, 0], [0, 0, 0, 1]]
    write_volume("m.nii", np.moveaxis(expected[:, 2:, ::-1], 0, -1), to_ras(grid))
    assert np.array_equal(read("m.nii", 2, "ct")[1], expected)


@pytest.mark.parametrize("factor", [1, 2, 4])
@pytest.mark.parametrize("planes", ["contig", None])
def test_a_slides_channels_may_have_any_levels_size(factor, planes):
    pytest.importorskip("rasterio")
    write_svs(Path("a.svs"), section(128, 128)[0][:64, :96], mpp=1)
    coarse = layers(2, (16, 24))
    stored = coarse.repeat(4 // factor, 1).repeat(4 // factor, 2)
    stored = np.moveaxis(stored, 0, -1) if planes else stored
    tifffile.imwrite("m.tif", stored, photometric="minisblack", planarconfig=planes)
    assert np.array_equal(read("m.tif", 2, "a.svs", mpp=2)[1], coarse.repeat(2, 1).repeat(2, 2))


@pytest.mark.parametrize("name", ["Background", "_background_", "__background__"])
def test_the_background_has_no_output_however_it_is_spelt(name):
    classes = ClassTable.of({0: "cat", 1: name, 2: "dog"})
    assert classes.overlapping().names == ("cat", "dog") and classes.background() == 1
