import numpy as np
import pytest
from scipy import ndimage

from seg_uncertainty.auditing.disputes import disputed_patches, disputes_of
from seg_uncertainty.core.classes import VOID
from seg_uncertainty.core.maps import MAPS
from seg_uncertainty.findings import pieces, regions
from seg_uncertainty.findings.regions import RegionSearch, label_errors
from seg_uncertainty.results.full_fields import FullFields

SHAPE = (360, 480)


def fields(labels=None, target=None, suggested=None, **maps):
    return FullFields(np.zeros(SHAPE, np.int16) if labels is None else labels, maps, target, suggested)


def doubtful_regions(fields, map, limit):
    return regions.doubtful_regions(fields, RegionSearch(map, MAPS[map], limit)).regions


def boxes(found):
    return np.array([[*region.start, *region.stop] for region in found])


def test_patches_stand_out_from_a_web_of_boundaries():
    variance = np.zeros(SHAPE, np.float32)
    variance[::60], variance[:, ::60] = 0.1, 0.1
    variance[50:90, 100:150], variance[200:230, 290:330] = 0.08, 0.1
    found = doubtful_regions(fields(variance=variance), "variance", 10)
    assert boxes(found[:2]) == pytest.approx(np.array([[50, 100, 90, 150], [200, 290, 230, 330]]), abs=2)


def test_a_weak_patch_is_found_beside_a_strong_one_and_the_limit_holds():
    variance = np.zeros(SHAPE, np.float32)
    for number, value in enumerate((0.004, 0.3, 0.03)):
        variance[100:140, 100 * number + 20 : 100 * number + 60] = value
    for limit, scores in ((10, [0.3, 0.03, 0.004]), (2, [0.3, 0.03])):
        found = doubtful_regions(fields(variance=variance), "variance", limit)
        assert [region.score / 1600 for region in found] == pytest.approx(scores, rel=0.15)


def test_a_sure_image_has_no_regions_and_a_calibration_takes_over():
    variance, error = np.full(SHAPE, 1e-4, np.float32), np.zeros(SHAPE, np.float32)
    error[10:50, 20:70] = 0.8
    assert doubtful_regions(fields(variance=variance), "variance", 10) == []
    found = doubtful_regions(fields(variance=variance, error_probability=error), "error_probability", 10)
    assert boxes(found).tolist() == [[10, 20, 50, 70]]


def test_label_errors_are_sure_thick_and_labelled():
    labels, target = np.zeros(SHAPE, np.int16), np.zeros(SHAPE, np.int16)
    confidence = np.full(SHAPE, 0.95, np.float32)
    target[10:20, 10:30], target[100:150, 100:150] = 1, 2
    target[200:202] = 1  # an outline that is a little off
    target[250:280, :50] = VOID
    target[300:340, :50], confidence[300:340] = 1, 0.6
    found = label_errors(fields(labels, target, confidence=confidence), 10).regions
    assert boxes(found).tolist() == [[100, 100, 150, 150], [10, 10, 20, 30]]
    assert [(region.predicted, region.labelled) for region in found] == [(0, 2), (0, 1)]
    assert found[0].score == pytest.approx(0.95 * 2500)


def test_a_speck_does_not_outrank_a_patch():
    variance = np.zeros(SHAPE, np.float32)
    variance[:3, :3], variance[100:140, 100:140] = 0.3, 0.1
    assert boxes(doubtful_regions(fields(variance=variance), "variance", 10))[0] == pytest.approx(
        [100, 100, 140, 140], abs=1
    )


@pytest.mark.parametrize("axes", [2, 3])
def test_the_outline_of_a_small_structure_gives_local_regions_with_its_worst_part_first(axes):
    shape = (64,) * axes
    places = np.indices(shape) - 32
    radius = np.linalg.norm(places, axis=0)
    labels = (radius < 15).astype(np.int16)
    error = np.where(np.abs(radius - 15) < 1.2, 0.6 + 0.3 * places[0] / 15, 0).astype(np.float32)
    found = doubtful_regions(fields(labels, entropy=error), "entropy", 4)
    assert len(found) == 4
    for region in found:
        box = tuple(map(slice, region.start, region.stop))
        assert labels[box].sum() < labels.sum() / 6
        assert 0 < region.score <= error[box].sum() * 1.0001
    assert found[0].start[0] >= 36
    # Among classes of like size, the same ring is only split by class.
    halves = doubtful_regions(fields((places[1] >= 0).astype(np.int16), entropy=error), "entropy", 4)
    assert sorted(half.predicted for half in halves) == [0, 1]


def test_a_region_has_one_predicted_and_one_suggested_class():
    labels, suggested = np.zeros((2, *SHAPE), np.int16)
    labels[200:], suggested[:, 300:] = 1, 2
    doubt = np.full(SHAPE, 0.6, np.float32)
    found = doubtful_regions(fields(labels, None, suggested, disagreement=doubt), "disagreement", 10)
    assert [(each.predicted, each.suggested, each.pixels) for each in found] == [
        (0, 0, 200 * 300),
        (1, 0, 160 * 300),
        (0, 2, 200 * 180),
        (1, 2, 160 * 180),
    ]


def test_a_second_opinion_that_sides_with_the_mask_vetoes_a_label_error():
    labels, target, suggested = np.zeros((3, *SHAPE), np.int16)
    target[10:30, 10:30] = target[100:150, 100:150] = suggested[100:140, 100:150] = 1
    found = label_errors(fields(labels, target, suggested, confidence=np.ones(SHAPE, np.float32)), 10)
    assert boxes(found.regions).tolist() == [[10, 10, 30, 30]] and not found.unlisted


def test_a_list_that_is_cut_short_says_by_how_much():
    target = np.zeros(SHAPE, np.int16)
    for number in range(7):
        target[20:40, 50 * number + 20 : 50 * number + 40 + number] = 1
    sure = fields(target=target, confidence=np.ones(SHAPE, np.float32), entropy=target.astype(np.float32))
    for found in (
        label_errors(sure, 3),
        regions.doubtful_regions(sure, RegionSearch("entropy", MAPS["entropy"], 3)),
    ):
        assert ([region.start[1] for region in found.regions], found.unlisted) == ([320, 270, 220], 4)


def test_one_doubtful_slice_is_found_and_a_region_opens_where_it_is_widest():
    doubt = np.zeros((480, 40, 12), np.float32)
    doubt[10:30, 10:30, 1] = doubt[100:110, 15:25, 5:11] = doubt[95:115, 10:30, 9] = 0.47
    found = doubtful_regions(fields(np.zeros(doubt.shape, np.int16), confidence=1 - doubt), "confidence", 10)
    assert [(region.start[2], region.stop[2], region.slice) for region in found] == [(5, 11, 9), (1, 2, 1)]


@pytest.mark.parametrize(("shape", "sides"), [((60, 50), (17, 23)), ((30, 24, 5), (13, 16, 2))])
def test_the_size_of_the_blocks_changes_no_finding(shape, sides, monkeypatch):
    rng = np.random.default_rng(0)
    first, second, third = ndimage.gaussian_filter(rng.normal(size=(3, *shape)), (0, *[2] * len(shape)))
    given = fields(
        (first > 0).astype(np.int16),
        (second > 0).astype(np.int16),
        confidence=(1 - (third / third.max()).clip(0) / 2).astype(np.float32),
        label_doubt=(40 * abs(third)).astype(np.float32),
    )

    def findings():
        lists = (
            doubtful_regions(given, "confidence", 99),
            label_errors(given, 99).regions,
            disputed_patches(given, 99).regions,
        )
        assert all(lists)
        rows = [[each.score, each.pixels, *each.start, *each.stop] for found in lists for each in found]
        return np.concatenate([*rows, *disputes_of(given)])

    whole = findings()
    monkeypatch.setitem(pieces.BLOCK_SIDES, len(shape), sides)
    assert findings() == pytest.approx(whole, rel=1e-5)
