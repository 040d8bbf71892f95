import numpy as np
import pytest
from sklearn.metrics import accuracy_score, confusion_matrix, jaccard_score

from seg_uncertainty.metrics.paired_survey import PairedSample

PIXELS = 4000


def maps(classes, first_wrong, second_wrong):
    """The truth, and two maps that are wrong on these stretches of it."""
    generator = np.random.default_rng(classes)
    true = generator.integers(classes, size=PIXELS)
    labels = np.stack([true, true])
    for own, wrong in zip(labels, (first_wrong, second_wrong), strict=True):
        own[wrong] = (own[wrong] + generator.integers(1, classes, len(own[wrong]))) % classes
    return true, labels


def figures(true, labels, points, weights):
    sample = PairedSample(confusion_matrix(*labels), labels[:, points], true[points], weights)
    return sample.figures(0.9)


def exact(true, labels):
    return np.array(
        [[accuracy_score(true, own), jaccard_score(true, own, average="macro")] for own in labels]
    )


def test_many_points_with_unequal_chances_give_the_true_figures():
    true, labels = maps(3, slice(1200), slice(800, 1400))
    points = np.r_[0:1000:2, 1000:PIXELS:5]
    found = figures(true, labels, points, np.where(points < 1000, 2.0, 5.0))
    assert found[:2, :2] == pytest.approx(exact(true, labels), abs=0.01)


@pytest.mark.slow
@pytest.mark.parametrize("classes", [2, 5])
def test_the_interval_holds_as_often_as_it_says(classes):
    true, labels = maps(classes, slice(800), slice(500, 1000))
    difference = np.diff(exact(true, labels), axis=0)[0]
    chances = np.where(np.arange(PIXELS) < 900, 0.06, 0.012)
    held = []
    for seed in range(60):
        points = np.flatnonzero(np.random.default_rng(seed).random(PIXELS) < chances)
        low, high = figures(true, labels, points, 1 / chances[points])[2:, :2]
        held.append((low <= difference) & (difference <= high))
    assert (np.mean(held, axis=0) >= 0.83).all()


def test_changes_that_no_point_fell_on_may_go_either_way():
    true, labels = maps(2, slice(0), slice(400))
    low, high = figures(true, labels, np.arange(400, 500), np.ones(100))[2:, 0]
    assert low < -0.08 and high > 0.08
