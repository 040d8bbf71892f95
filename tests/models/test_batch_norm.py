import pytest
import torch
from torch import nn

from seg_uncertainty.models.batch_norm import renew_statistics


def test_renewed_statistics_are_those_of_the_batches_without_dropout():
    model = nn.Sequential(nn.Dropout(0.5), nn.BatchNorm2d(1, eps=1e-12)).train()
    batches = 3 + 2 * torch.randn(4, 2, 1, 16, 16, generator=torch.Generator().manual_seed(0))
    shift = renew_statistics(model, batches)
    mean, variance = batches.mean(), batches.flatten(1).var(dim=1).mean()
    assert model[1].running_mean.item() == pytest.approx(mean.item(), rel=1e-5)
    assert model[1].running_var.item() == pytest.approx(variance.item(), rel=1e-5)
    old, new = torch.distributions.Normal(0, 1), torch.distributions.Normal(mean, variance.sqrt())
    assert shift == pytest.approx(symmetric_kl(old, new).item(), rel=1e-4)
    assert model[0].training and model[1].momentum == 0.1


def symmetric_kl(one, other):
    return torch.distributions.kl_divergence(one, other) + torch.distributions.kl_divergence(other, one)


def test_a_layer_that_does_not_run_keeps_its_statistics():
    model = nn.BatchNorm2d(1)
    model.auxiliary = nn.BatchNorm2d(1)
    model.auxiliary.running_mean += 5
    renew_statistics(model, torch.ones(1, 2, 1, 4, 4))
    assert (model.running_mean.item(), model.auxiliary.running_mean.item()) == (1, 5)
