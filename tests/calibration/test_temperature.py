import pytest
import torch
from scipy.optimize import minimize_scalar
from torch.nn import functional as F

from seg_uncertainty.calibration.probabilities import HIGHEST, LOWEST, apply_temperature, fit_temperature
from tests.predictions import synthetic


@pytest.mark.parametrize("temperature", [0.5, 1.0, 3.0])
def test_finds_the_temperature_of_least_nll(temperature):
    prediction, target, _ = synthetic(shape=(64, 64), temperature=temperature, void=0)
    probs, truth = prediction.probs.movedim(1, -1).flatten(0, -2), target.flatten()
    best = minimize_scalar(
        lambda t: F.cross_entropy(probs.double().log() / t, truth).item(), bounds=(0.1, 10)
    )
    assert fit_temperature(probs, truth) == pytest.approx(best.x, rel=1e-3)
    assert best.x == pytest.approx(temperature, rel=0.05)


def test_stays_within_its_limits_when_all_pixels_are_right_or_wrong():
    probs = torch.tensor([[0.6, 0.4, 0.0]] * 5)
    assert fit_temperature(probs, torch.full((5,), 0)) == pytest.approx(LOWEST, rel=1e-3)
    assert fit_temperature(probs, torch.full((5,), 2)) == pytest.approx(HIGHEST, rel=1e-3)


def test_acts_on_the_logarithm_of_the_mean_and_leaves_it_unchanged():
    probs = torch.tensor([[0.64, 0.36, 0.0]])
    torch.testing.assert_close(apply_temperature(probs, 2.0), torch.tensor([[0.8, 0.6, 0]]) / 1.4)
    assert torch.equal(probs, torch.tensor([[0.64, 0.36, 0.0]]))
