import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from sklearn.metrics import log_loss

from seg_uncertainty.core.classes import VOID
from seg_uncertainty.models.losses import cross_entropy, median_frequency_weights


@given(st.lists(st.integers(2, 5), min_size=2, max_size=3), st.integers(2, 6), st.integers(0, 99))
def test_cross_entropy_equals_scikit_learn(spatial, classes, seed):
    generator = torch.Generator().manual_seed(seed)
    logits = torch.randn(2, classes, *spatial, generator=generator)
    target = torch.randint(VOID, classes, (2, *spatial), generator=generator)
    weights, known = torch.rand(classes, generator=generator) + 0.1, target != VOID
    probs = logits.double().softmax(1).movedim(1, -1)[known]
    expected = log_loss(target[known], probs, sample_weight=weights[target[known]], labels=range(classes))
    assert cross_entropy(logits, target, weights).item() == pytest.approx(expected, rel=1e-5)


def test_a_wholly_void_batch_has_no_loss_and_no_gradient():
    logits = torch.randn(1, 3, 4, 4, requires_grad=True)
    loss = cross_entropy(logits, torch.full((1, 4, 4), VOID), torch.ones(3))
    loss.backward()
    assert loss == 0 and not logits.grad.any()


@pytest.mark.parametrize(("power", "expected"), [(1, [0.25, 1, 4, 1]), (0.5, [0.5, 1, 2, 1]), (0, [1] * 4)])
def test_frequencies_count_only_the_images_that_hold_a_class(power, expected):
    weights = median_frequency_weights(np.array([800, 20, 50, 0]), np.array([1000, 100, 1000, 0]), power)
    assert weights.tolist() == pytest.approx(expected)
