import numpy as np
import pytest
from scipy import stats

from seg_uncertainty.metrics.counts import error_rate
from seg_uncertainty.metrics.survey import StratifiedSample
from seg_uncertainty.spot_check.figures import Figures


def sample_of(mapped, totals, labels, classes=2):
    """`labels` has a list for each stratum."""
    strata = np.repeat(range(len(labels)), list(map(len, labels)))
    flat = np.concatenate(labels).astype(int)
    return StratifiedSample(
        classes, np.array(mapped), np.array(totals, float), strata, flat, np.ones(len(flat))
    )


def test_the_standard_error_is_that_of_a_stratified_mean():
    wrong = [np.arange(40) < 3, np.arange(25) < 10, np.arange(7) < 2]
    sample = sample_of([0, 0, 1], [800, 150, 50], [wrong[0], wrong[1], ~wrong[2]])
    estimate, shares = sample.estimate(error_rate, 0.9), np.array([0.8, 0.15, 0.05])
    assert estimate.value == pytest.approx(shares @ list(map(np.mean, wrong)))
    assert estimate.standard_error == pytest.approx(
        np.linalg.norm(shares * list(map(stats.sem, wrong))), 1e-5
    )


@pytest.mark.parametrize("errors", [0, 3, 50])
def test_one_stratum_gives_about_the_interval_of_jeffreys(errors):
    estimate = sample_of([0], [1e6], [np.arange(200) < errors]).estimate(error_rate, 0.9)
    assert estimate.high == pytest.approx(stats.beta.ppf(0.95, errors + 0.5, 200.5 - errors), rel=0.12)
    assert estimate.standard_error > 0


def test_a_class_without_points_may_be_anything_and_one_that_is_never_seen_may_exist():
    sample = sample_of([0, 1], [900, 100], [[0] * 100, []], classes=3)
    figures = Figures(sample, sample, 0.9)
    assert figures.of_class(1)["precision"][1:3] == (0, 1)
    assert figures.accuracy().low < 0.9
    assert figures.miou().low < 1 / 3
    unseen = figures.of_class(2)
    assert (unseen["iou"], unseen["precision"], unseen["recall"], unseen["area"].value) == (
        None,
        None,
        None,
        0,
    )
    assert unseen["area"].high > 100


@pytest.mark.slow
def test_the_intervals_hold_where_a_few_misses_in_a_huge_background_decide():
    """Half of the samples hold no missed pixel, and a plain interval covers about half of the time."""
    generator, held = np.random.default_rng(0), []
    totals, rates = np.array([0.98, 0.02]), np.array([0.003, 0.8])
    true = totals @ rates
    for _ in range(200):
        sample = sample_of(
            [0, 1], totals, [generator.random(200) < rates[0], generator.random(100) < rates[1]]
        )
        area = Figures(sample, sample, 0.9).area(1)
        held.append(area.low <= true <= area.high)
    assert np.mean(held) >= 0.88
