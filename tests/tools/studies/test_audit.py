"""python -m tools.studies audit: the errors that it plants, and what counts as finding one."""

import numpy as np

from tools.studies.audit import is_located
from tools.studies.planted_errors import KINDS, Planter


def scene(seed):
    """Objects of 4% of the labelled pixels on a ground of class 0, over a void strip."""
    mask = np.zeros((110, 100), np.uint8)
    mask[10 + seed : 30 + seed, 10:30], mask[60:80, 40 + seed : 60 + seed], mask[100:] = 1, 2, 3
    return mask


def test_a_fifth_get_an_error_of_the_stated_kind_and_size():
    masks = list(map(scene, range(25)))
    spoilt = Planter(3, None, np.random.default_rng(0)).plant(masks)
    found = {kind: (masks[index], mask) for index, (kind, mask) in spoilt.items()}
    assert len(spoilt) == 5 and found.keys() == set(KINDS)
    changed = {kind: int((true != mask).sum()) for kind, (true, mask) in found.items()}
    assert changed["swapped"] == changed["missing"] == 400 >= changed["added"] > 320
    assert np.count_nonzero(found["missing"][1][:100]) == 400
    assert changed["other"] and any((found["other"][1] == mask).all() for mask in masks)
    true, moved = (np.argwhere(mask == 1).mean(axis=0) for mask in found["shifted"])
    assert 2.5 < np.linalg.norm(moved - true) < 4.1


def test_a_patch_is_right_only_in_its_place_and_with_its_classes():
    true = scene(0)
    row = {"x": 40, "y": 60, "width": 20, "height": 20, "pixels": 400, "class_id": 2, "labelled_id": 0}
    rows = (row, row | {"class_id": 1}, row | {"x": 55}, None)
    assert [is_located(each, true, true % 2) for each in rows] == [True, False, False, False]
