import numpy as np
import pytest

from seg_uncertainty.core.classes import VOID
from seg_uncertainty.core.maps import MAPS
from seg_uncertainty.findings import regions
from seg_uncertainty.findings.regions import RegionSearch, label_errors
from seg_uncertainty.results.fields import Fields

SHAPE = (360, 480)


def fields(labels=None, target=None, **maps):
    return Fields(SHAPE, 1, maps, np.zeros(SHAPE, np.int16) if labels is None else labels, target)


def doubtful_regions(fields, map, limit):
    return regions.doubtful_regions(fields, RegionSearch(map, MAPS[map], limit))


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
    found = label_errors(fields(labels, target, confidence=confidence), 10)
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
    found = doubtful_regions(Fields(shape, 1, {"entropy": error}, labels, None), "entropy", 4)
    assert len(found) == 4
    for region in found:
        box = tuple(map(slice, region.start, region.stop))
        assert labels[box].sum() < labels.sum() / 6
        assert 0 < region.score <= error[box].sum() * 1.0001
    assert found[0].start[0] >= 36
    # Among classes of like size, the same ring stays whole.
    halves = Fields(shape, 1, {"entropy": error}, (places[1] > 0).astype(np.int16), None)
    [whole] = doubtful_regions(halves, "entropy", 4)
    assert sum(region.pixels for region in found) <= whole.pixels
