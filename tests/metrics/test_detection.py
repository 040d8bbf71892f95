import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn import metrics

from seg_uncertainty.metrics import detection
from tests.metrics.oracles import risks

GROUPS = st.lists(st.tuples(st.integers(0, 30), st.integers(0, 30)).filter(any), min_size=1, max_size=8)


@given(GROUPS)
def test_areas_are_exact_for_tied_scores(groups):
    right, wrong = np.array(groups, dtype=float).T
    doubt = np.repeat(np.arange(len(groups)), (right + wrong).astype(int))
    errors = np.concatenate([[False] * r + [True] * w for r, w in groups])
    both = right.any() and wrong.any()
    assert detection.auroc(right, wrong) == (
        pytest.approx(metrics.roc_auc_score(errors, doubt)) if both else None
    )
    if both:
        expected = metrics.average_precision_score(errors, doubt)
        assert detection.average_precision(right, wrong) == pytest.approx(expected)
    ours, best = risks(doubt, errors), risks(errors, errors)
    assert detection.aurc(right, wrong) == pytest.approx(ours.mean())
    assert detection.ause(right, wrong) == pytest.approx((ours - best).mean())
    assert detection.risk_coverage(right, wrong, points=len(doubt))["risk"] == pytest.approx(ours)


def test_a_perfect_ranking_and_a_constant_one():
    perfect, constant = np.array([[90.0, 0], [0, 10]]), np.array([[90.0], [10]])
    assert (detection.auroc(*perfect), detection.average_precision(*perfect), detection.ause(*perfect)) == (
        1,
        1,
        0,
    )
    assert (detection.auroc(*constant), detection.average_precision(*constant)) == (0.5, 0.1)
    assert detection.aurc(*constant) == pytest.approx(0.1)


def test_counts_of_a_whole_archive_do_not_overflow():
    right, wrong = np.array([[50.0, 30, 5], [1, 4, 10]])
    for area in (detection.auroc, detection.average_precision):
        assert area(right * 1e13, wrong * 1e13) == pytest.approx(area(right, wrong))
    assert detection.aurc(right * 1e13, wrong * 1e13) == pytest.approx(
        detection.aurc(right * 1e5, wrong * 1e5), 1e-5
    )
