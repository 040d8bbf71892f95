import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from seg_uncertainty.calibration.probabilities import fit_threshold, images_needed, label_sets


def images(count, generator):
    """Images that differ widely in size, in error rate and in how badly they are wrong."""
    sizes = generator.integers(0, 40, count)
    scores = [torch.from_numpy(generator.beta(generator.uniform(0.3, 3), 4, size) / 2) for size in sizes]
    return scores, [generator.uniform(0, 0.6) * (size > 0) for size in sizes]


def losses(scores, rates, threshold):
    pairs = zip(scores, rates, strict=True)
    return np.array([rate * (some.numpy() < threshold).sum() / max(len(some), 1) for some, rate in pairs])


@pytest.mark.parametrize(("risk", "needed"), [(0.05, 19), (0.1, 9), (0.03, 33), (1 / 49, 48), (0.9, 1)])
def test_images_needed(risk, needed):
    assert images_needed(risk) == needed


@given(seed=st.integers(0, 1000), count=st.integers(19, 60), risk=st.floats(0.05, 0.5))
def test_the_threshold_is_the_highest_that_keeps_the_bound(seed, count, risk):
    scores, rates = images(count, np.random.default_rng(seed))
    threshold = fit_threshold(scores, rates, risk)
    assert (losses(scores, rates, threshold).sum() + 1) / (count + 1) <= risk + 1e-12
    if threshold < 1:
        assert (losses(scores, rates, threshold * 1.001).sum() + 1) / (count + 1) > risk


def test_the_risk_of_a_further_image_is_bounded_and_not_far_below():
    generator = np.random.default_rng(0)
    scores, rates = images(41, generator)
    # Every image takes its turn as the further one, which is the expectation under exchangeability.
    further = []
    for held in range(41):
        others = scores[:held] + scores[held + 1 :], rates[:held] + rates[held + 1 :]
        further.append(losses(scores, rates, fit_threshold(*others, 0.1))[held])
    assert 0.1 - 2 / 41 < np.mean(further) <= 0.1


def test_ties_survive_another_rounding():
    threshold = fit_threshold([torch.full((50,), 0.25)] * 19, [0.5] * 19, 0.05)
    assert torch.tensor(0.25).nextafter(torch.tensor(0.0)) >= threshold


def test_without_errors_a_set_is_the_predicted_class():
    threshold = fit_threshold([torch.empty(0)] * 19, [0.0] * 19, 0.05)
    probs, labels = torch.tensor([[0.2, 0.5, 0.3]]), torch.tensor([1])
    assert label_sets(probs, labels, threshold).tolist() == [[False, True, False]]
    assert label_sets(probs, labels, 0.25).tolist() == [[False, True, True]]
