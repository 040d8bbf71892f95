import numpy as np
import pytest

from seg_uncertainty.auditing import shifts
from seg_uncertainty.auditing.disputes import disputed_patches, disputes_of
from seg_uncertainty.auditing.shifts import shift_of
from seg_uncertainty.auditing.suspicion import STANDS_OUT, Suspicion
from seg_uncertainty.core.classes import VOID
from seg_uncertainty.results.full_fields import FullFields
from seg_uncertainty.results.records import Columns, ImageRecord


def fields(labels, target, doubt=2.0):
    maps = {"label_doubt": np.where((labels != target) & (target != VOID), doubt, 0).astype(np.float32)}
    return FullFields(labels, maps, target)


def test_each_patch_is_of_one_pair_and_a_thin_one_needs_more_doubt():
    labels, target = np.zeros((2, 100, 100), np.int16)
    target[10:20, 10:40], labels[10:20, 30:40], target[50, :40], target[90:] = 1, 2, 2, VOID
    disputes, (patches, _) = disputes_of(fields(labels, target)), disputed_patches(fields(labels, target), 10)
    assert [pair[:2] for pair in disputes] == [(1, 0), (1, 2), (2, 0)]
    assert [
        [each.score, each.pixels, each.predicted, each.start, each.stop, each.labelled] for each in patches
    ] == [
        [800, 200, 0, [10, 10], [20, 30], 1],
        [400, 100, 2, [10, 30], [20, 40], 1],
    ]
    assert disputed_patches(fields(labels, target, 5), 10).regions[-1].start == [50, 0]
    assert disputes_of(fields(labels, labels)) == disputed_patches(fields(labels, labels), 10).regions == []


def evidence(labels, target):
    [(*_, found)] = disputes_of(fields(labels, target))
    return found * labels.size**0.5


@pytest.mark.parametrize(("shape", "reach"), [((50, 500), 10), ((40, 40), 3), ((20, 40, 6), 3)])
def test_a_missing_object_counts_for_more_than_as_much_beside_its_outline(shape, reach):
    labels, target = np.zeros((2, *shape), np.int16)
    labels[:10, 10:20] = 1
    size = labels.sum()
    assert evidence(labels, target) == pytest.approx(4 * size**0.5)
    labels[:10, :10] = target[:10, :10] = 1
    weight = np.minimum(np.arange(1, 11) / reach, 1).mean()
    assert evidence(labels, target) == pytest.approx(4 * weight * size**0.5)


def test_of_a_pair_only_the_strongest_patch_counts_and_a_thin_one_little():
    labels, target = np.zeros((2, 100, 100), np.int16)
    labels[90, :] = 1
    assert evidence(labels, target) == pytest.approx(0.1 * 4 * 10)
    labels[:5, :5] = labels[20:26, 20:26] = labels[40:44, 40:44] = 1
    assert evidence(labels, target) == pytest.approx(4 * 6)


@pytest.mark.parametrize("seed", range(8))
def test_a_shift_is_found_to_the_pixel_also_from_some_windows(seed, monkeypatch):
    if seed % 2:
        monkeypatch.setattr(shifts, "_PIXELS", 2 * 64**2)
        monkeypatch.setitem(shifts._WINDOW_SIDES, 2, (64, 64))
    generator = np.random.default_rng(seed)
    labels = np.pad(generator.integers(0, 3, (4, 5)).repeat(20, 0).repeat(20, 1), 15)
    down, right = generator.integers(2, 10, 2) * generator.choice([-1, 1], 2)
    target = np.where(generator.random(labels.shape) < 0.1, VOID, np.roll(labels, (down, right), (0, 1)))
    found = shift_of(fields(labels, target))
    assert (found["shift_x"], found["shift_y"]) == (right, down) and found["shift_gain"] > 0.9


def test_neither_one_pixel_nor_an_object_that_can_be_pushed_out_of_sight_is_a_shift():
    labels, empty = np.zeros((2, 64, 64), np.int16)
    labels[:3, 10:60] = 1
    hiding = np.where(np.arange(64)[:, None] >= 3, VOID, empty)
    for pair in (
        (labels, empty),
        (empty, labels),
        (labels, hiding),
        (np.roll(labels, 9, 0), np.roll(labels, 10, 0)),
    ):
        assert shift_of(fields(*pair)) == {"shift_x": 0, "shift_y": 0, "shift_gain": 0}


def suspicions(disputes, label_errors=("a patch",)):
    columns = Columns(pixels=1, error_rate=0.1, shift_gain=0)
    records = [
        ImageRecord.model_construct(columns=columns, notes={"disputes": each}, label_errors=label_errors)
        for each in disputes
    ]
    return [record.columns.score for record in map(Suspicion(records).scored, records)]


def test_an_odd_pair_outranks_a_usual_one_and_a_common_mistake_still_stands_out():
    usual = (0, 1, 1.0)
    found = suspicions([[usual]] * 18 + [[(0, 1, 3.0)], [usual, (2, 0, 1.0)]])
    assert found[-3:] == pytest.approx([(1 / 1.1) ** 0.5, (9 / 1.1) ** 0.5, (2 / 0.1) ** 0.5])
    assert suspicions([[usual]] * 14 + [[usual, (2, 0, 20.0)]] * 6)[-1] > 4
    assert suspicions([[], [], [usual]])[:2] == [0, 0]


def test_a_mask_with_no_place_to_look_at_never_stands_out():
    stray = [[]] * 7 + [[(0, 1, 0.01)]]
    assert suspicions(stray)[-1] > STANDS_OUT > suspicions(stray, label_errors=[])[-1] > 0
