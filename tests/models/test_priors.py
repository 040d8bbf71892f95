import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import integrate, stats
from torch import nn
from torch.distributions import Normal, kl_divergence
from torch.nn import functional as F

import seg_uncertainty as su
from seg_uncertainty.models.bayesian import variational_parameters


@given(seed=st.integers(0, 99), prior_sigma=st.floats(0.01, 10), share=st.floats(1e-6, 1e3))
def test_the_gaussian_kl_and_its_gradients_equal_those_of_torch_distributions(seed, prior_sigma, share):
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Conv2d(2, 3, 3), nn.BatchNorm2d(3), nn.Linear(4, 2, bias=False)).double()
    su.make_bayesian(model, sigma_share=share, prior_sigma=prior_sigma)
    means, rhos = variational_parameters(model)
    assert [mean.numel() for mean in means] == [54, 3, 8]
    prior = Normal(0, torch.tensor(prior_sigma, dtype=torch.float64))
    posteriors = [Normal(mean, F.softplus(rho)) for mean, rho in zip(means, rhos, strict=True)]
    expected = sum(kl_divergence(posterior, prior).sum() for posterior in posteriors)
    found = su.kl_divergence(model)
    torch.testing.assert_close(found, expected)
    torch.testing.assert_close(*(torch.autograd.grad(value, means + rhos) for value in (found, expected)))


@pytest.mark.parametrize(("mean", "sigma"), [(0.0, 0.05), (0.2, 0.1), (-1.5, 0.5)])
def test_the_mixture_kl_and_its_slope_agree_with_quadrature(mean, sigma):
    def exact(centre):
        posterior = stats.norm(centre, sigma)
        grid = torch.linspace(centre - 8 * sigma, centre + 8 * sigma, 4001, dtype=torch.float64).numpy()
        prior = 0.3 * stats.norm.pdf(grid, 0, 2) + 0.7 * stats.norm.pdf(grid, 0, 0.1)
        return integrate.simpson(
            torch.xlogy(*map(torch.tensor, (q := posterior.pdf(grid), q / prior))), x=grid
        )

    torch.manual_seed(0)
    layer = nn.Linear(500, 400, bias=False)
    nn.init.constant_(layer.weight, mean)
    weight = layer.weight
    su.make_bayesian(layer, prior="mixture", prior_sigma=2, prior_narrow_sigma=0.1, prior_wide_share=0.3)
    nn.init.constant_(layer.weight_rho, math.log(math.expm1(sigma)))
    found = su.kl_divergence(layer) / weight.numel()
    found.backward()
    assert found.item() == pytest.approx(exact(mean), abs=0.01)
    assert weight.grad.sum().item() == pytest.approx(
        (exact(mean + 1e-4) - exact(mean - 1e-4)) / 2e-4, abs=0.05
    )


@pytest.mark.parametrize("prior", ["gaussian", "mixture"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_the_kl_is_finite_far_in_the_tails(prior, dtype):
    layer = nn.Linear(300, 2).to(dtype)
    nn.init.constant_(layer.weight, 50)
    su.make_bayesian(layer, prior=prior)
    nn.init.constant_(layer.weight_rho, -200)
    found = su.kl_divergence(layer)
    found.backward()
    assert found.isfinite()
    assert all(parameter.grad.isfinite().all() for parameter in layer.parameters())


@pytest.mark.parametrize(
    "prior",
    # Two equal components make the sampled objective's answer known too.
    [{"prior": "gaussian"}, {"prior": "mixture", "prior_narrow_sigma": 0.3}],
)
def test_training_recovers_the_posterior_of_a_bayesian_linear_regression(prior):
    torch.manual_seed(0)
    noise, prior_sigma, steps = 0.5, 0.3, 1500
    # With orthogonal columns the exact posterior is factorised, as the variational one is.
    x = torch.linalg.qr(torch.randn(30, 3)).Q * torch.tensor([1.0, 3.0, 8.0])
    y = x @ torch.tensor([[0.8], [-0.5], [0.3]]) + noise * torch.randn(30, 1)
    covariance = torch.linalg.inv(x.T @ x / noise**2 + torch.eye(3) / prior_sigma**2)
    mean, sigma = (covariance @ x.T @ y / noise**2).T, covariance.diagonal().sqrt()

    # Each output fits the same data by itself, so their average has far less gradient noise.
    layer = su.make_bayesian(nn.Linear(3, 16, bias=False), prior_sigma=prior_sigma, **prior)
    optimizer = torch.optim.Adam(layer.parameters(), lr=0.05, betas=(0.9, 0.99))
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)
    for _ in range(steps):
        optimizer.zero_grad()
        ((layer(x) - y).square().sum() / (2 * noise**2) + su.kl_divergence(layer)).backward()
        optimizer.step()
        schedule.step()

    assert ((layer.eval().weight.mean(dim=0) - mean).abs() < 0.1 * sigma).all()
    torch.testing.assert_close(F.softplus(layer.weight_rho).mean(dim=0), sigma, rtol=0.05, atol=0)
