"""What lies outside the shapes, where no class is named background."""

import json

import numpy as np
import pytest
from PIL import Image

from seg_uncertainty.core.errors import InputError
from tests.data.reading import mask_of


@pytest.fixture
def row(tmp_path):
    """The ids along a picture of ten columns, of which each name has a span."""

    def read(spans, classes, **options):
        Image.new("L", (10, 4)).save(tmp_path / "a.png")
        coco = {
            "images": [{"id": 1, "file_name": "a.png", "width": 10, "height": 4}],
            "categories": [{"id": id, "name": name} for id, name in enumerate(spans)],
            "annotations": [
                {"image_id": 1, "category_id": id, "segmentation": [[a, 0, b, 0, b, 4, a, 4]]}
                for id, (a, b) in enumerate(spans.values())
            ],
        }
        (tmp_path / "a.json").write_text(json.dumps(coco))
        return mask_of(tmp_path / "a.png", tmp_path / "a.json", classes, **options)[0]

    return read


SPANS = {"car": (2, 4), "bus": (6, 9)}


@pytest.mark.parametrize(
    ("classes", "label_map", "ids"),
    [
        ("BG,car,bus", None, (0, 1, 2)),
        ("car,bus,bg", None, (2, 0, 1)),
        ("3", "car=1,bus=2", (0, 1, 2)),
        ("car,other,bus", "background=1", (1, 0, 2)),
        ("sky,car,bus", "background=void", (-1, 1, 2)),
        ("car,bus", None, (-1, 0, 1)),
    ],
)
def test_the_rest_is_the_background_or_void(row, classes, label_map, ids):
    assert np.array_equal(
        row(SPANS, classes, label_map=label_map), np.take(ids, [0, 0, 1, 1, 0, 0, 2, 2, 2, 0])
    )


@pytest.mark.parametrize(
    ("classes", "label_map", "id"),
    [("ground,car,bus", None, 0), ("car,bus,other", None, 2), ("ground,car,van", "*=0", 0)],
)
def test_a_class_without_shapes_could_be_the_rest(row, classes, label_map, id):
    with pytest.raises(InputError, match=f"--label-map background={id} "):
        row(SPANS, classes, label_map=label_map)


def test_shapes_that_fill_the_picture_leave_no_doubt(row):
    assert row({"car": (0, 4), "bus": (4, 10)}, "sky,car,bus").tolist() == [1] * 4 + [2] * 6
