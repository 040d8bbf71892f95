"""YOLO's polygon files, read and written."""

import numpy as np
import pytest
import yaml
from PIL import Image

from seg_uncertainty.core.errors import InputError, SegUncertaintyWarning
from seg_uncertainty.core.options.data import ImageOptions, MaskOptions
from seg_uncertainty.data.annotations.drawings import ExportedImage, ExportedShape
from seg_uncertainty.data.annotations.yolo import write_yolo
from seg_uncertainty.data.saved.labels import as_mask, decide_labels
from seg_uncertainty.data.saved.pairing import paired_items
from tests.data.reading import decide, user_ids

pytestmark = pytest.mark.filterwarnings("error::seg_uncertainty.SegUncertaintyWarning")

SHEEP, GOAT = "0 0.1 0.2 0.5 0.2 0.5 0.8 0.1 0.8", "1 0.2 0.4 0.3 0.4 0.3 0.6 0.2 0.6"
ROWS = f"{GOAT}\n{SHEEP}\n"
IDS = np.zeros((10, 20), int)
IDS[2:8, 2:10], IDS[4:6, 4:6] = 1, 2
NAMES = {"classes.txt": "sheep\ngoat\n"}


@pytest.fixture
def write(tmp_path):
    def write(files, images=("images/a.png",)):
        for name in (*files, *images):
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        for name, text in files.items():
            (tmp_path / name).write_bytes(text.encode())
        for name in images:
            Image.new("L", IDS.shape[::-1]).save(tmp_path / name)

    return write


def masks(root, images="images", folder="labels", **options):
    items, decoder = decide(MaskOptions(images=root / images, masks=root / folder, **options))
    return {item.name: user_ids(decoder, item) for item in items}


@pytest.mark.parametrize(
    "names",
    [
        NAMES,
        {"labels/classes.txt": "\ufeffsheep \r\ngoat\r\n\r\n"},
        {"data.yaml": "nc: 2\nnames: [sheep, goat]", "classes.txt": "goat\nsheep"},
        {"data.yaml": "names:\n  1: goat\n  0: sheep\n"},
        {"farm-seg.YAML": "names:\xa0[sheep, goat]", "args.yaml": "epochs: 3"},
        {"Classes.TXT": "sheep\ngoat"},
    ],
)
def test_classes_go_by_their_names_and_a_small_shape_stays_on_top(tmp_path, write, names):
    write({"labels/a.txt": ROWS, **names})
    assert np.array_equal(masks(tmp_path)["a"], IDS)
    assert np.array_equal(masks(tmp_path, classes="background,goat,sheep")["a"], np.take([0, 2, 1], IDS))


@pytest.mark.parametrize(
    "text",
    [
        f"\ufeff\r\n{GOAT}  \r\n\r\n{SHEEP}",
        f"{GOAT} 0.93\n{SHEEP} 0.41\n",
        ROWS.replace(" ", "\t"),
        "".join(" ".join(f"{float(cell):.18e}" for cell in row.split()) + "\n" for row in (GOAT, SHEEP)),
    ],
)
def test_rows_as_programs_write_them(tmp_path, write, text):
    write({"labels/a.txt": text, **NAMES})
    assert np.array_equal(masks(tmp_path)["a"], IDS)


def test_a_row_of_four_numbers_is_a_box(tmp_path, write):
    write({"labels/a.txt": "0 0.3 0.5 0.4 0.6", **NAMES})
    with pytest.raises(InputError, match="--fill-boxes"):
        masks(tmp_path)
    assert np.array_equal(masks(tmp_path, fill_boxes=True)["a"], IDS > 0)


@pytest.mark.parametrize("names", ["['0', '1']", "[no, null]"])
def test_no_name_is_taken_for_the_background_or_for_nothing(tmp_path, write, names):
    write({"labels/a.txt": ROWS, "data.yaml": f"names: {names}"})
    assert np.array_equal(masks(tmp_path)["a"], IDS)


def test_a_whole_data_set_is_both_images_and_masks(tmp_path, write):
    images = ["images/train/a.png", "images/val/a.png"]
    write({"labels/train/a.txt": ROWS, "labels/val/a.txt": SHEEP, "train.txt": images[0], **NAMES}, images)
    np.testing.assert_equal(masks(tmp_path, "", ""), {"images/train/a": IDS, "images/val/a": IDS > 0})


def test_the_yaml_file_stands_for_its_labels(tmp_path, write):
    write({"labels/a.txt": ROWS, "farm.yaml": "names: [sheep, goat]"})
    assert np.array_equal(masks(tmp_path, folder="farm.yaml")["a"], IDS)
    [item] = paired_items(ImageOptions(images=tmp_path / "images"), [tmp_path / "farm.yaml"], "label")
    assert item.saved[0].path == tmp_path / "labels/a.txt"
    write({"labels/classes.txt": "goat\nsheep"})
    with pytest.raises(InputError, match=r"farm\.yaml and .*classes\.txt name .* differently"):
        masks(tmp_path, folder="farm.yaml")


def test_an_image_without_a_file_is_background_only_where_yolo_takes_it_so(tmp_path, write):
    files = {
        f"{folder}/{name}": text
        for folder in ("labels", "done")
        for name, text in (("a.txt", ROWS), ("b.txt", ""))
    }
    write(files | NAMES, [f"images/{name}.png" for name in "abc"])
    with pytest.warns(SegUncertaintyWarning, match="2 images without any shape"):
        np.testing.assert_equal(masks(tmp_path), {"a": IDS, "b": 0 * IDS, "c": 0 * IDS})
    with pytest.warns(SegUncertaintyWarning, match="want of a mask: c.png|without any shape"):
        assert list(masks(tmp_path, folder="done")) == ["a", "b"]
    with pytest.warns(SegUncertaintyWarning, match="2 images without any shape"):
        items = paired_items(ImageOptions(images=tmp_path / "images"), [tmp_path / "done"], "label")
        decoder = decide_labels(items, tmp_path / "done", None, None)
    found = [user_ids(decoder, as_mask(item, item.saved[0])) for item in items]
    np.testing.assert_equal(found, [IDS, 0 * IDS, 0 * IDS])


def test_a_damaged_file_is_not_taken_for_an_image_without_objects(tmp_path, write):
    write({"labels/a.txt": ROWS, "labels/b.txt": ROWS + "0 0.1 x", **NAMES}, ["images/a.png", "images/b.png"])
    with pytest.warns(SegUncertaintyWarning, match="left out"):
        assert list(masks(tmp_path)) == ["a"]


def test_a_change_of_the_names_is_noticed(tmp_path, write):
    write({"labels/a.txt": ROWS, **NAMES})
    (item,), _ = decide(MaskOptions(images=tmp_path / "images", masks=tmp_path / "labels"))
    assert tmp_path / "classes.txt" in item.mask_files
    write({"classes.txt": "goat\nsheep\n\n"})
    assert np.array_equal(masks(tmp_path, classes="background,goat,sheep")["a"], IDS)


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"labels/a.txt": ROWS}, "no file names them; put data.yaml"),
        ({"labels/a.txt": ROWS, "classes.txt": "sheep"}, "line 1 of .* has the class 1, .* names 0 to 0"),
        ({"labels/a.txt": "0 2 2 10 2 10 8", **NAMES}, "as shares of the image"),
        ({"labels/a.txt": ROWS, "classes.txt": "sheep\n\ngoat"}, "no blank"),
        ({"labels/a.txt": ROWS, "data.yaml": "names: {0: a, 2: b}"}, "no blank"),
        ({"labels/a.txt": ROWS, "data.yaml": "names: [a"}, "line 1 is not valid YAML"),
        ({"labels/a.txt": ROWS, "data.yaml": "nc: 2"}, "no key `names`"),
        ({"labels/a.txt": ROWS, "a.yaml": "names: [a, b]", "b.yaml": "names: [b, a]"}, "a.yaml and b.yaml"),
        ({"labels/a.txt": ROWS, "data.yaml": "names: [a, b]\nkpt_shape: [2, 2]"}, "key points"),
    ],
)
def test_faults_are_named(tmp_path, write, files, message):
    write(files)
    with pytest.raises(InputError, match=message):
        masks(tmp_path)


@pytest.mark.parametrize("shares", [(0.3, 0.4, 0.3), (0.1, 0.85, 0.05)])
def test_what_is_written_reads_back_pixel_for_pixel(tmp_path, write, shares):
    ids = np.random.default_rng(0).choice(3, IDS.shape, p=shares)
    shapes = [ExportedShape(name, ids == id) for id, name in enumerate(["a mark", "no", "Straße: 2"])]
    write({}, ["images/x/a.png"])
    write_yolo(tmp_path, [ExportedImage("x/a.png", *ids.shape, shapes, "")], ["no", "Straße: 2"], "images")
    assert yaml.safe_load((tmp_path / "data.yaml").read_bytes())["names"] == {0: "no", 1: "Straße: 2"}
    assert np.array_equal(masks(tmp_path)["x/a"], ids)
