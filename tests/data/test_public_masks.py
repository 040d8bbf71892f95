"""The masks of the public data sets, against readings that share no code with ours."""

import cv2
import numpy as np
import pytest
import tifffile
from PIL import Image

from seg_uncertainty.core.errors import InputError
from tests.data.reading import decide, user_ids
from tests.public_sets import settings

pytestmark = [pytest.mark.realdata, pytest.mark.filterwarnings("ignore:.*count as void")]

DUBAI = ["3C1098", "8429F6", "6EC1E4", "FEDD3A", "E2A929", "9B9B9B"]


def bright(path):
    return cv2.imread(str(path), cv2.IMREAD_GRAYSCALE) > 127


def indices(path):
    values = np.asarray(Image.open(path)).astype(int)
    return np.where(values == 255, -1, values)


def by_color(path, colors):
    rgb = cv2.imread(str(path))[..., ::-1]
    labels = np.full(rgb.shape[:2], -1)
    for number, color in colors.items():
        labels[cv2.inRange(rgb, tuple(color), tuple(color)) > 0] = number
    return labels


def dubai(image):
    mask = image.parents[1] / "masks" / f"{image.stem}.png"
    return by_color(mask, dict(enumerate(map(bytes.fromhex, DUBAI))))


def camseq(image):
    rows = [line.split() for line in (image.parents[1] / "label_colors.txt").read_text().splitlines()]
    colors = {number: list(map(int, row[:3])) for number, row in enumerate(rows) if row[3] != "Void"}
    return by_color(image.parents[1] / "CamSeq01_Labeled" / f"{image.stem}_L.png", colors)


def cityscapes(image):
    return indices(
        str(image).replace("_leftImg8bit", "_gtFine_labelTrainIds").replace("leftImg8bit", "gtFine")
    )


def floods(image):
    return tifffile.imread(image.parents[1] / "Labels" / "Spain_7370579_LabelHand.tif")


def hippocampus(image):
    return pytest.importorskip("nibabel").load(image.parents[1] / "labels" / image.name).get_fdata()


READINGS = {
    "membrane": (12, "binary", lambda image: bright(image.parents[1] / "label" / image.name)),
    "kvasir": (5, "binary", lambda image: bright(image.parents[1] / "masks" / image.name)),
    "magnetic_tile": (36, "binary", lambda image: bright(image.with_suffix(".png"))),
    "dubai": (18, "colors", dubai),
    "voc": (3, "ids", lambda image: indices(image.parents[1] / "SegmentationClass" / f"{image.stem}.png")),
    "camseq": (2, "colors", camseq),
    "cityscapes": (1, "ids", cityscapes),
    "floods_s1": (1, "ids", floods),
    "floods_s2": (1, "ids", floods),
    "hippocampus": (60, "ids", hippocampus),
}


@pytest.mark.parametrize("name", READINGS)
def test_decoded_masks_match_an_independent_reading(data, name):
    count, encoding, expected = READINGS[name]
    items, decoder = decide(settings(data, name))
    assert (len(items), decoder.encoding) == (count, encoding)
    for item in items:
        np.testing.assert_array_equal(user_ids(decoder, item), expected(item.image), item.name)


@pytest.mark.parametrize("folder", ["dubai", "dubai/Tile 1", "dubai/Tile 2"])
def test_a_table_that_does_not_match_gets_the_colours_found(data, folder):
    with pytest.raises(InputError, match="class table lacks") as caught:
        decide(settings(data, "dubai", images=folder, masks=folder, classes="dubai/classes.json"))
    assert all(f"#{color} (" in str(caught.value) for color in DUBAI[:5])


def test_palette_indices_that_differ_between_files_are_not_taken_for_classes(data):
    with pytest.raises(InputError, match="differ from file to file"):
        decide(settings(data, "dubai", images="dubai/Tile 2", masks="dubai/Tile 2", classes="6"))


def test_the_three_cityscapes_masks_are_named(data):
    with pytest.raises(
        InputError, match=r"3 possible masks.*instanceIds.*labelIds.*'\*_gtFine_labelTrainIds.png'"
    ):
        decide(settings(data, "cityscapes", mask_pattern=None))


def test_raw_cityscapes_ids_need_the_label_map(data):
    raw = {"mask_pattern": "*_labelIds.png"}
    with pytest.raises(InputError, match=r"labelIds.png holds 26 .*--label-map"):
        decide(settings(data, "cityscapes", **raw))
    (item,), decoder = decide(settings(data, "cityscapes", **raw, label_map="cityscapes"))
    # The two published masks differ along edges.
    assert (user_ids(decoder, item) == cityscapes(item.image)).mean() > 0.99


def test_camvid_asks_for_its_void_label(data):
    camvid = {"images": "camvid/val", "masks": "camvid/valannot", "classes": "camvid/classes.csv"}
    with pytest.raises(InputError, match="add --ignore 11"):
        decide(settings(data, "voc", **camvid))
    items, decoder = decide(settings(data, "voc", **camvid, ignore=11))
    stored = indices(items[0].mask)
    np.testing.assert_array_equal(user_ids(decoder, items[0]), np.where(stored == 11, -1, stored))
