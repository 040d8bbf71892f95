"""Which of several shapes a pixel belongs to, in each tool's format."""

import itertools
import json

import numpy as np
import pytest

from seg_uncertainty.core.errors import InputError
from seg_uncertainty.data.annotations.coco import write_coco
from seg_uncertainty.data.annotations.drawings import ExportedImage, ExportedShape
from seg_uncertainty.data.annotations.label_studio import write_tasks
from tests.data.annotations import test_tools
from tests.data.annotations.test_tools import HEIGHT, SHAPE, WIDTH, coco, cvat, labelme, region, runs, task

pytestmark = pytest.mark.filterwarnings("error::seg_uncertainty.SegUncertaintyWarning")
filled = test_tools.filled

IDS = {"cat": 1, "dog": 2}


def painted(*boxes):
    """Each is a name, then left, top, right and bottom. The last lies on top."""
    ids = np.zeros(SHAPE, int)
    for name, left, top, right, bottom in boxes:
        ids[top:bottom, left:right] = IDS[name]
    return ids


def in_coco(boxes):
    outlines = [
        {"category_id": {"cat": 7, "dog": 90}[name], "segmentation": [[a, b, c, b, c, d, a, d]]}
        for name, a, b, c, d in boxes
    ]
    return coco(*outlines), "a.json"


def cvat_box(name, a, b, c, d, source="manual"):
    return f'<box label="{name}" xtl="{a}" ytl="{b}" xbr="{c}" ybr="{d}" source="{source}"/>'


def cvat_mask(name, inside, source, more='group_id="1"'):
    place = f'left="0" top="0" width="{WIDTH}" height="{HEIGHT}"'
    return f'<mask label="{name}" rle="{str(runs(inside))[1:-1]}" {place} source="{source}" {more}/>'


def in_cvat(boxes):
    return cvat("".join(cvat_box(*box) for box in boxes)), "a.xml"


def in_label_studio(boxes):
    values = [
        {"x": 2 * a, "y": 2.5 * b, "width": 2 * (c - a), "height": 2.5 * (d - b), "labels": [name]}
        for name, a, b, c, d in boxes
    ]
    return [task(*map(region, values))], "a.json"


def in_labelme(boxes):
    shapes = [
        {"label": name, "shape_type": "rectangle", "points": [[a, b], [c - 1, d - 1]]}
        for name, a, b, c, d in boxes
    ]
    return labelme(*shapes), "a.json"


@pytest.mark.parametrize("written", [in_coco, in_cvat, in_label_studio, in_labelme])
def test_shapes_inside_others_stay_on_top_in_any_order(filled, written):
    # The second strays over the edge of the first, and the third has the class of the first.
    nested = [("cat", 2, 2, 45, 38), ("dog", 10, 5, 46, 20), ("cat", 12, 8, 30, 12)]
    for boxes in itertools.permutations(nested):
        assert (filled(*written(boxes)) == painted(*nested)).all()
    crossing = [("dog", 10, 5, 30, 20), ("cat", 15, 2, 45, 38)]
    assert (filled(*written(crossing)) == painted(*crossing)).all()


def test_void_that_is_drawn_over_a_shape_hides_it(filled):
    assert filled(*in_cvat([("cat", 5, 5, 9, 9), ("__ignore__", 0, 0, 20, 20)])).max() == 0


CAT, DOG = ("cat", 0, 0, 20, 40), ("dog", 25, 5, 40, 20)
OVER_THE_DOG, OVER_THE_CAT = ("cat", 0, 0, 45, 22), ("dog", 10, 30, 30, 35)


@pytest.mark.parametrize(("before", "after"), [("file", "manual"), ("auto", "semi-auto")])
def test_in_cvat_what_was_edited_wins(filled, before, after):
    expected = painted(CAT, OVER_THE_DOG)
    dog = cvat_mask("dog", painted(DOG) > 0, before)
    assert (filled(cvat(cvat_mask("cat", expected > 0, after) + dog), "a.xml") == expected).all()
    assert (filled(cvat(dog + cvat_box(*OVER_THE_DOG)), "a.xml") == painted(OVER_THE_DOG)).all()
    # An outline cannot go around what lies on top of it.
    moved = cvat_box(*OVER_THE_DOG, after) + cvat_box(*DOG, before)
    assert (filled(cvat(moved), "a.xml") == painted(OVER_THE_DOG, DOG)).all()


def test_in_cvat_two_edited_masks_that_overlap_need_the_flag(filled):
    cat, dog = painted(CAT, ("cat", 0, 0, 30, 10)) > 0, painted(DOG, OVER_THE_CAT) > 0

    def exported(more):
        text = cvat(cvat_mask("cat", cat, "manual") + cvat_mask("dog", dog, "manual", more))
        return text.replace("<labels>", "<labels><label><name>doubtful region</name></label>")

    with pytest.raises(InputError, match=r"'cat', 'dog' on a b.png were both edited.*--void-overlaps"):
        filled(exported('group_id="1"'), "a.xml")
    found = filled(exported('group_id="1"'), "a.xml", void_overlaps=True)
    assert (found == np.select([cat & dog, cat, dog], [-1, 1, 2])).all()
    merged = filled(exported('group_id="1"'), "a.xml", classes="background,pet", label_map="cat=1,dog=1")
    assert (merged == cat | dog).all()
    for put_on_top in ('group_id="1" z_order="1"', ""):
        assert (filled(exported(put_on_top), "a.xml") == np.select([dog, cat], [2, 1])).all()


def image_of(cat, dog):
    shapes = [ExportedShape("cat", cat > 0), ExportedShape("dog", dog > 0)]
    return ExportedImage("a b.png", *SHAPE, shapes, "")


def test_in_label_studio_each_stroke_wins_over_what_was_predicted(filled, tmp_path):
    def regions(cat, dog, *origins):
        write_tasks(tmp_path / "tasks.json", [image_of(cat, dog)], "images")
        result = json.loads((tmp_path / "tasks.json").read_text())[0]["predictions"][0]["result"]
        return [each | {"origin": origin} for each, origin in zip(result, origins, strict=True)]

    stroke = ("cat", 0, 0, 30, 10)
    one = task(*regions(painted(CAT, OVER_THE_DOG), painted(DOG), "prediction-changed", "prediction"))
    assert (filled([one]) == painted(CAT, OVER_THE_DOG)).all()
    both = task(*regions(painted(CAT, stroke), painted(DOG, OVER_THE_CAT), *["prediction-changed"] * 2))
    both["annotations"][0]["prediction"] = {"result": regions(painted(CAT), painted(DOG), None, None)}
    assert (filled([both]) == painted(CAT, DOG, stroke, OVER_THE_CAT)).all()


def test_in_coco_what_was_added_or_changed_wins_over_the_export(filled, tmp_path):
    def exported():
        write_coco(tmp_path / "coco.json", [image_of(painted(CAT), painted(DOG))], IDS)
        return json.loads((tmp_path / "coco.json").read_text())

    expected = painted(CAT, OVER_THE_DOG)
    changed, added = exported(), exported()
    changed["annotations"][0]["segmentation"]["counts"] = runs(expected.T > 0)
    added["annotations"].append(
        {"image_id": 1, "category_id": 1, "segmentation": [[0, 0, 45, 0, 45, 22, 0, 22]]}
    )
    assert (filled(changed) == expected).all()
    assert (filled(added) == expected).all()
