import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import special, stats
from torch import nn

import seg_uncertainty as su

PRIOR = {"length_scale": 0.1, "dropout": 0.2, "num_examples": 50}


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


def network(outputs=2):
    return nn.Sequential(
        nn.Linear(3, 16), nn.BatchNorm1d(16), nn.ReLU(), nn.Dropout(), nn.Linear(16, outputs)
    )


@given(
    seed=st.integers(0, 99),
    shape=st.tuples(st.integers(1, 6), st.integers(1, 4), st.integers(1, 3)),
    tau=st.floats(1e-3, 1e3),
    distance=st.sampled_from([0, 1000]),
)
def test_the_log_likelihood_equals_scipys(seed, shape, tau, distance):
    random = np.random.default_rng(seed)
    samples, targets = random.normal(size=shape), random.normal(size=shape[1:]) + distance
    noise = stats.multivariate_normal(cov=np.eye(shape[2]) / tau)
    densities = np.array([[noise.logpdf(error) for error in targets - sample] for sample in samples])
    found = su.regression.predictive_log_likelihood(torch.tensor(samples), torch.tensor(targets), tau)
    np.testing.assert_allclose(found, special.logsumexp(densities, axis=0, b=1 / shape[0]), rtol=1e-9)


def test_a_flat_target_is_one_output_and_is_never_broadcast():
    samples, targets = torch.randn(5, 4, 1), torch.randn(4)
    flat, column = (
        su.regression.predictive_log_likelihood(samples, y, 2) for y in (targets, targets[:, None])
    )
    assert torch.equal(flat, column)
    with pytest.raises(su.SegUncertaintyError, match=r"\(4, 4\), not \(4,\)"):
        su.regression.predictive_log_likelihood(torch.randn(5, 4, 4), targets, 2)


@pytest.mark.parametrize("offset", [0, 1e4])
def test_the_moments_equal_numpys_also_far_from_zero(offset):
    samples = torch.randn(30, 4, 3) @ torch.randn(3, 3) + offset
    mean, covariance = su.regression.predictive_moments(samples, 4)
    wide = samples.double().numpy()
    np.testing.assert_allclose(mean, wide.mean(axis=0), rtol=1e-6)
    expected = [np.cov(wide[:, row].T, bias=True) + np.eye(3) / 4 for row in range(4)]
    np.testing.assert_allclose(covariance, expected, rtol=1e-5)


def test_precision_and_penalty_are_each_others_inverse():
    assert su.regression.weight_penalty(**PRIOR, tau=4) == pytest.approx(0.01 * 0.8 / 400)
    assert su.regression.model_precision(**PRIOR, penalty=2e-5) == pytest.approx(4)


def test_without_dropout_the_objective_is_least_at_the_ridge_solution():
    x, y = torch.randn(20, 3).double(), torch.randn(20, 2).double()
    design = torch.cat([x, torch.ones(20, 1)], dim=1)
    length_scale, tau = 3.0, 0.5
    ridge = torch.linalg.solve(design.T @ design + length_scale**2 / tau * torch.eye(4), design.T @ y)
    layer = nn.Linear(3, 2).double()
    layer.load_state_dict({"weight": ridge[:3].T, "bias": ridge[3]})
    settings = {"length_scale": length_scale, "dropout": 0.0, "num_examples": 20, "tau": tau}
    su.regression.objective(layer, layer(x), y, **settings).backward()
    assert max(layer.weight.grad.abs().max(), layer.bias.grad.abs().max()) < 1e-12


def test_dropout_lowers_the_penalty_on_weights_but_not_on_biases():
    layer, zeros = nn.Linear(2, 1), torch.zeros(3)
    layer.load_state_dict({"weight": torch.tensor([[1.0, 2.0]]), "bias": torch.tensor([3.0])})
    found = su.regression.objective(layer, zeros, zeros, **PRIOR, tau=4)
    assert found.item() == pytest.approx(0.01 * (0.8 * 5 + 9) / 400)


def test_samples_of_a_linear_model_have_the_moments_that_dropout_implies():
    model, x = nn.Sequential(nn.Dropout(0.2), nn.Linear(3, 2)), torch.randn(4, 3)
    mean, covariance = su.regression.predictive_moments(su.regression.sample(model, x, samples=4000), 1e9)
    terms = model[1].weight.detach() * x[:, None]
    torch.testing.assert_close(mean, model[1](x).detach(), rtol=0, atol=0.03)
    torch.testing.assert_close(covariance, terms @ terms.mT * 0.2 / 0.8, rtol=0.1, atol=0.01)


@pytest.mark.parametrize("build", [network, lambda: su.make_bayesian(network(), sigma_share=0.3)])
def test_a_sample_is_one_function_whatever_rows_it_is_given(build):
    model, x = build(), torch.randn(6, 3)
    samples = su.regression.sample(model, x, samples=5, seed=1)
    assert samples.shape == (5, 6, 2)
    assert samples.std(dim=0).min() > 0
    torch.testing.assert_close(su.regression.sample(model, x[4:5], samples=5, seed=1), samples[:, 4:5])
    assert not torch.allclose(su.regression.sample(model, x, samples=5, seed=2), samples)


def test_sampling_leaves_the_model_and_the_random_state_alone():
    model, x = nn.Sequential(network(1), nn.Flatten(0)), torch.randn(6, 3)
    state = torch.get_rng_state()
    samples = su.regression.sample(model, x, samples=3)
    assert samples.shape == (3, 6, 1)
    assert not samples.requires_grad
    assert torch.equal(torch.get_rng_state(), state)
    assert all(module.training for module in model.modules())
    assert model[0][1].num_batches_tracked == 0


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda r: r.sample(nn.Linear(3, 1), torch.ones(2, 3)), "add_dropout"),
        (lambda r: r.sample(network(), np.ones((2, 3))), "must be a tensor"),
        (lambda r: r.sample(network(), torch.ones(0, 3)), "N at least 1"),
        (lambda r: r.sample(network(), torch.ones(2, 3), samples=1), "from 2"),
        (lambda r: r.predictive_moments(torch.ones(5, 2), 1), r"\(T, N, D\)"),
        (lambda r: r.predictive_moments(torch.ones(5, 2, 1), 0), "tau must be positive"),
        (lambda r: r.model_precision(**PRIOR, penalty=0), "penalty must be positive"),
        (lambda r: r.weight_penalty(**PRIOR | {"dropout": 1}, tau=1), "below 1"),
        (lambda r: r.sample(network(), torch.zeros(2, 3), seed=None), "seed"),
    ],
)
def test_bad_arguments_are_named(call, message):
    with pytest.raises(su.SegUncertaintyError, match=message):
        call(su.regression)


def test_a_numpy_seed_is_the_same_seed():
    model, x = network(), torch.randn(6, 3)
    assert torch.equal(
        su.regression.sample(model, x, seed=np.int64(7)), su.regression.sample(model, x, seed=7)
    )


@pytest.mark.cuda
def test_cuda_draws_the_same_functions():
    model, x = network(), torch.randn(6, 3)
    expected = su.regression.sample(model, x, samples=5)
    found = su.regression.sample(model.cuda(), x.cuda(), samples=5)
    torch.testing.assert_close(found.cpu(), expected, rtol=1e-3, atol=1e-3)
