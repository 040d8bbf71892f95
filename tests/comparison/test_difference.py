"""The intervals of a comparison, on clips of counts whose true difference is known."""

from types import SimpleNamespace

import numpy as np
import pytest
from scipy import signal, stats

from seg_uncertainty.calibration.estimates import FIGURES
from seg_uncertainty.comparison import difference as comparison
from seg_uncertainty.comparison.scores import ScoredImage, Scores
from seg_uncertainty.metrics.counts import folder_figures, jackknife_margin, without_each_block
from seg_uncertainty.results.records import ClassRecord, Columns
from tests.calibration.test_estimates import counts, estimator, folder_estimate


@pytest.fixture
def compare(monkeypatch):
    monkeypatch.setattr(comparison, "read_scores", lambda results, *_, **__: results.scores)
    monkeypatch.setattr(comparison, "is_same_scene", lambda *_, **__: True)
    return comparison.compare_results


def clip(generator, frames):
    """Log-normal, and correlated by 0.7 with the frame before."""
    noise = generator.normal(0, 0.3 * np.sqrt(1 - 0.7**2), (frames + 20, 2))
    return np.exp(signal.lfilter([1], [1, -0.7], noise, axis=0)[20:])


def models(generator, frames, *rates):
    """Each one's expected and true counts. A hard frame is hard for all of them."""
    areas, hard = 500 * clip(generator, frames), clip(generator, frames)
    wrong = [(rate * hard * clip(generator, frames) ** 0.5).clip(0, 0.9) for rate in rates]
    return [(counts(areas, 0.9 * w * clip(generator, frames) ** 0.5), counts(areas, w)) for w in wrong]


def folder(found, calibration=None, unfamiliar=0, first=0):
    """What `compare_results` reads of a folder with these counts."""
    names = [f"frame{first + index}" for index in range(len(found))]
    classes = [ClassRecord(id=id, name=name, color="#000000") for id, name in enumerate("ab")]
    run = SimpleNamespace(
        classes=classes, failed=[], background=None, identity={"calibration": id(calibration)}
    )
    present = found[:, 0].any(axis=0)
    estimate = calibration and folder_estimate(calibration, found, unfamiliar)
    results = SimpleNamespace(path="", run_record=run, estimate=estimate)
    results.metrics, stated = None if estimate else {"pixels": 1}, np.zeros((3, 3))
    if estimate and estimate["trusted"]:
        value, low = (np.array([estimate[name][key] for name in FIGURES]) for key in ("value", "low"))
        change = np.array(list(estimate["change_from_calibration"].values()))
        stated = value - folder_figures(found.sum(axis=0) * present), value - low, change
    images = {
        name: ScoredImage((1, 1), Columns(pixels=1, unfamiliar=index < unfamiliar), np.r_[each, each[:1] > 0])
        for index, (name, each) in enumerate(zip(names, found, strict=True))
    }
    results.scores = Scores(results, images, [], None, *stated)
    return results


def true_difference(*rates):
    a, b = (
        folder_figures(true.sum(axis=0))[1] for _, true in models(np.random.default_rng(0), 10**5, *rates)
    )
    return b - a


def test_the_margin_of_a_mean_is_students_over_the_blocks():
    values = np.random.default_rng(0).normal(size=100)
    means = values.reshape(10, 10).mean(axis=1)
    _, high = stats.ttest_1samp(means, 0).confidence_interval(0.9)
    assert jackknife_margin(without_each_block(values) / 90, 0.9) == pytest.approx(high - values.mean())


@pytest.mark.parametrize("paired", [True, False])
def test_a_measured_interval_covers_at_about_its_rate_though_neighbours_are_alike(compare, paired):
    generator, truth, covered = np.random.default_rng(1), true_difference(0.2, 0.15), []
    for _ in range(200):
        (_, a), (_, b) = models(generator, 144, 0.2, 0.15)
        b = b if paired else models(generator, 170, 0.15)[0][1]
        found = compare(folder(a), folder(b, first=0 if paired else 1000))
        covered.append(found["miou"]["low"] <= truth <= found["miou"]["high"])
    assert found["paired"] == paired and 0.82 <= np.mean(covered) <= 0.95


def test_the_noise_of_two_calibrations_is_not_called_a_difference(compare):
    generator, covered, apart = np.random.default_rng(2), [], []
    for _ in range(60):
        [(expected, _)] = models(generator, 100, 0.2)
        two = (estimator(*models(generator, 30, 0.2)[0]) for _ in range(2))
        miou = compare(*(folder(expected, calibration) for calibration in two))["miou"]
        covered.append(miou["low"] <= 0 <= miou["high"])
        apart.append(abs(miou["difference"]) > comparison.LEAST_DIFFERENCE)
    assert np.mean(apart) > 0.4 and np.mean(covered) >= 0.87


def test_a_tenth_of_miou_is_found_without_masks_on_harder_images_than_the_calibrations(compare):
    generator, rates = np.random.default_rng(3), np.array([0.27, 0.205])
    for _ in range(10):
        fitted = [estimator(*model) for model in models(generator, 101, *(0.8 * rates))]
        new = models(generator, 233, *rates)
        found = compare(*(folder(expected, each) for (expected, _), each in zip(new, fitted, strict=True)))
        assert (found["verdict"], found["basis"]) == ("b", "estimated")
    assert true_difference(*rates) == pytest.approx(0.09, abs=0.01)


def test_a_sure_but_trivial_difference_does_not_count(compare):
    areas = 500 * clip(np.random.default_rng(4), 50)
    found = compare(folder(counts(areas, 0.2)), folder(counts(areas, 0.199)))
    assert found["miou"]["low"] > 0 and found["verdict"] == "same"


def test_one_stray_pixel_of_an_absent_class_decides_nothing(compare):
    empty = counts(np.tile([1000, 0], (50, 1)), 0.001)
    stray = np.r_[[counts([999, 1], 0.001)], empty[1:]]
    fitted = estimator(stray, counts(stray[:, 0], np.resize([0.004, 0, 0, 0], (50, 1))))
    found = compare(folder(empty, fitted), folder(stray, fitted))
    assert found["miou"]["difference"] < -0.4 and found["verdict"] == "unclear"


def test_unfamiliar_images_count_among_those_that_are_compared(compare):
    [(expected, true)] = models(np.random.default_rng(5), 100, 0.2)
    fitted = estimator(expected, true)
    whole, part = folder(expected, fitted, unfamiliar=10), folder(expected[:20], fitted)
    found = compare(whole, part)
    assert whole.estimate["trusted"] and not found["trusted"] and "10 of 20" in found["reason"]
    assert found["miou"]["a"] is found["miou"]["b"] is None and found["classes"] == found["images"] == []


def test_a_few_unfamiliar_images_may_hide_any_loss_even_under_one_calibration(compare):
    [(expected, true)] = models(np.random.default_rng(5), 40, 0.1)
    fitted, fogged = estimator(expected, true), np.r_[counts(true[:6, 0], 1), true[6:]]
    found = compare(folder(expected, fitted), folder(expected, fitted, unfamiliar=6))
    loss = folder_figures(fogged.sum(axis=0))[1] - folder_figures(true.sum(axis=0))[1]
    assert found["verdict"] == "unclear" and found["miou"]["low"] <= loss < -0.1
