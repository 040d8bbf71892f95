"""What holds for every annotation format, shown on a small one of boxes."""

import json
import warnings

import numpy as np
import pytest
from PIL import Image

from seg_uncertainty.core.errors import InputError, SegUncertaintyWarning
from seg_uncertainty.core.options.data import MaskOptions
from seg_uncertainty.data import annotations
from seg_uncertainty.data.annotations.source import AnnotationFile, Layer
from seg_uncertainty.data.pairing import find_items
from tests.data.reading import decide, user_ids

pytestmark = pytest.mark.filterwarnings("error::seg_uncertainty.SegUncertaintyWarning")


class Boxes(AnnotationFile):
    """For each image, or under "" for one, the columns that each name covers."""

    title, extensions = "box", (".boxes",)
    opened = 0

    def __init__(self, path):
        super().__init__(path)
        Boxes.opened += 1
        self.boxes = json.loads(path.read_text())
        self.entries = None if "" in self.boxes else list(self.boxes)
        self.names = tuple(dict.fromkeys(name for boxes in self.boxes.values() for name in boxes))

    def names_in(self, entry):
        return self.boxes[entry]

    def layers(self, image, entry):
        boxes, across = self.boxes[entry].items(), np.indices(image.shape)[1]
        return lambda window: [Layer(name, np.isin(across[window], columns)) for name, columns in boxes]


@pytest.fixture
def data(tmp_path, monkeypatch):
    monkeypatch.setattr(annotations, "ANNOTATIONS", [Boxes])

    def make(images, files, masks="masks", **options):
        for name in (*(f"images/{name}" for name in images), *files):
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            if isinstance(content := files.get(name, [0] * 5), dict):
                (tmp_path / name).write_text(json.dumps(content))
            else:
                Image.fromarray(np.uint8([content])).save(tmp_path / name)
        return MaskOptions(images=tmp_path / "images", masks=tmp_path / masks, **options)

    return make


def rows(settings):
    items, decoder = decide(settings)
    return {item.name: user_ids(decoder, item)[0].tolist() for item in items}


def one(data, boxes, **options):
    return data(["a.png"], {"masks/a.boxes": {"": boxes}}, **options)


@pytest.mark.parametrize(("picture", "pixels"), [("a.png", [0] * 5), ("Images/a.png", [7] * 5)])
def test_an_export_s_own_pictures_are_no_masks(data, picture, pixels):
    settings = data(["a.png"], {"masks/all.boxes": {"a.png": {"cat": [1]}}, f"masks/{picture}": pixels})
    assert rows(settings) == {"a": [0, 1, 0, 0, 0]}


CAT_DOG = {"dog": [0, 1], "Cat": [1, 2], "__ignore__": [4], "doubtful region": [0, 3]}


@pytest.mark.parametrize(
    ("boxes", "options", "expected"),
    [
        (CAT_DOG, {}, [1, 2, 2, 0, -1]),
        (CAT_DOG, {"ignore": 1}, [2, 3, 3, 0, -1]),
        (CAT_DOG, {"classes": "cat,_background_,bird,dog"}, [3, 0, 0, 1, -1]),
        (CAT_DOG, {"classes": "cat,dog"}, [1, 0, 0, -1, -1]),
        (CAT_DOG, {"classes": "cat,dog,bird", "label_map": "background=void"}, [1, 0, 0, -1, -1]),
        (CAT_DOG, {"classes": "2", "label_map": "*=1"}, [1, 1, 1, 0, -1]),
        (CAT_DOG, {"classes": "background,dog", "label_map": "*=0"}, [1, 1, 0, 0, -1]),
        (CAT_DOG, {"classes": "background,dog", "label_map": "cat=void"}, [1, -1, -1, 0, -1]),
        ({"cat": [0, 1, 2], "background": [1]}, {}, [1, 0, 1, 0, 0]),
        ({"cat": [0]}, {"classes": "2"}, [1, 0, 0, 0, 0]),
        ({"cat": [0]}, {"classes": "room,cat"}, [1, 0, 0, 0, 0]),
        ({"foreground": [0]}, {"classes": "cat,background"}, [0, 1, 1, 1, 1]),
        ({"10": [0], "2": [1], "255": [2]}, {}, [10, 2, -1, 0, 0]),
    ],
)
def test_names_become_classes(data, boxes, options, expected):
    assert rows(one(data, boxes, **options)) == {"a": expected}


@pytest.mark.parametrize(
    ("boxes", "classes", "message"),
    [
        (
            {"cta": [0]},
            "background,cat",
            "shapes of 'cta', and the classes are 'background', 'cat'.*label-map",
        ),
        (CAT_DOG, "3", "their names, in the order of the network's outputs"),
        (CAT_DOG, "2", "their names"),
        ({"foreground": [0]}, "3", "--class-property"),
        ({"__ignore__": [0]}, None, "name no class"),
    ],
)
def test_a_name_is_never_guessed(data, boxes, classes, message):
    with pytest.raises(InputError, match=message):
        decide(one(data, boxes, classes=classes))


@pytest.mark.parametrize(("classes", "soil", "crop"), [("soil,crop,weed", 0, 1), ("crop,soil", 1, 0)])
def test_a_background_of_another_name_is_asked_for(data, classes, soil, crop):
    with pytest.raises(InputError, match=f"background={soil} if it is soil"):
        rows(one(data, {"crop": [0]}, classes=classes))
    found = rows(one(data, {"crop": [0]}, classes=classes, label_map=f"background={soil}"))
    assert found == {"a": [crop, soil, soil, soil, soil]}


def test_each_class_is_a_layer_and_overlaps_stay(data, monkeypatch):
    monkeypatch.setattr(Boxes, "ordered", False)
    (item,), decoder = decide(one(data, CAT_DOG))
    with item.open() as image, decoder.open_for(item, image) as mask:
        assert mask.read_layers()[:, 0].tolist() == [[0, 0, 0, 1, -1], [1, 1, 0, 0, -1], [0, 1, 1, 0, -1]]
        assert mask.read((slice(None), slice(2, 4))).tolist() == [[2, 0]]
        with pytest.raises(InputError, match=r"dog and Cat overlap.*--multilabel"):
            mask.read()


def test_masks_of_pixels_record_nothing_of_shapes(data):
    _, decoder = decide(data(["a.png"], {"masks/a.png": [0, 1, 2, 255, 0]}, classes="3"))
    assert [*decoder.to_json()] == ["encoding", "ignore", "threshold", "palette_as_grey", "label_map"]


def test_one_file_is_read_once_and_an_unlisted_image_is_left_out(data):
    listed = {"C:\\old\\x\\1.jpg": {"cat": [0]}, "y/1.png": {"cat": [1]}, "x/2.png": {}, "gone.png": {}}
    images = ["x/1.png", "y/1.png", "z/1.png", "x/2.png", "y/2.png"]
    settings, before = data(images, {"all.boxes": listed}, "all.boxes"), Boxes.opened
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert rows(settings) == {"x/1": [1, 0, 0, 0, 0], "y/1": [0, 1, 0, 0, 0], "x/2": [0] * 5}
    assert [str(warning.message) for warning in caught] == [
        "images left out for want of a mask: y/2.png, z/1.png",
        "masks left out for want of an image: gone.png in all.boxes",
        "1 image without any shape, and so all background: x/2.png",
    ]
    assert Boxes.opened == before + 1


@pytest.mark.parametrize(
    ("images", "listed", "message"),
    [
        (["x/1.png", "y/1.png"], ["1.png"], "could be x/1.png, y/1.png"),
        (["1.png"], ["x/1.png", "y/1.png"], "is listed 2 times"),
        (["x/1.png", "y/2.png"], ["y/1.png"], "no image has a mask.*y/1.png in all.boxes"),
    ],
)
def test_an_entry_is_never_guessed(data, images, listed, message):
    with pytest.raises(InputError, match=message):
        find_items(data(images, {"all.boxes": {name: {} for name in listed}}, "all.boxes"))


def test_files_beside_their_images(data):
    files = {"images/x/all.boxes": {"1.png": {"cat": [0]}}, "images/y/all.boxes": {"1.png": {"cat": [1]}}}
    files["images/2.boxes"] = {"": {"cat": [2]}}
    found = rows(data(["x/1.png", "y/1.png", "2.png"], files, "images"))
    assert {name: row.index(1) for name, row in found.items()} == {"x/1": 0, "y/1": 1, "2": 2}


def test_a_folder_may_mix_masks_of_pixels_and_shapes(data):
    files = {"masks/a.png": [1] * 5, "masks/b.boxes": {"": {"cat": [0]}}}
    assert rows(data(["a.png", "b.png"], files, classes="background,cat")) == {
        "a": [1] * 5,
        "b": [1, 0, 0, 0, 0],
    }


def test_a_corrected_export_is_never_passed_over_for_an_old_mask(data):
    files = {"masks/a.png": [1] * 5, "masks/fixed.boxes": {"a.png": {"cat": [0]}}}
    with pytest.raises(InputError, match=r"fixed\.boxes is for .*also has a mask of pixels"):
        rows(data(["a.png"], files, classes="2"))
    assert rows(data(["a.png"], files, mask_pattern="*.boxes")) == {"a": [1, 0, 0, 0, 0]}


def test_a_damaged_file_fails_alone_and_a_changed_one_is_read_again(data):
    settings = data(["a.png", "b.png"], {f"masks/{name}.boxes": {"": {"cat": [0]}} for name in "ab"})
    assert len(rows(settings)) == 2
    (settings.masks / "a.boxes").write_text("{")
    (settings.masks / "b.boxes").write_text('{"": {"cat": [0, 1]}}')
    with pytest.warns(SegUncertaintyWarning, match=r"left out.*a\.(boxes is damaged|png)"):
        assert rows(settings) == {"b": [1, 1, 0, 0, 0]}
    (settings.masks / "b.boxes").unlink()
    with pytest.raises(InputError, match=r"a\.boxes is damaged"):
        find_items(settings)


def test_each_of_many_files_is_read_once_though_their_images_alternate(data):
    files = {f"masks/{n}.boxes": {f"{turn}{n}.png": {"cat": [0]} for turn in "ab"} for n in range(40)}
    settings, before = data([name for listed in files.values() for name in listed], files), Boxes.opened
    assert len(rows(settings)) == 80 and Boxes.opened == before + 40
