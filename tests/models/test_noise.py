import copy
import pickle

import numpy as np
import pytest
import torch
from scipy import special
from torch import nn
from torch.nn import functional as F

import seg_uncertainty as su
from seg_uncertainty.models.noise import add_noise_head, has_noise_head, noise_loss, sampled_noise_loss


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


def small():
    return nn.Sequential(nn.Conv2d(3, 8, 3, padding=1), nn.BatchNorm2d(8), nn.Dropout(), nn.Conv2d(8, 4, 1))


class WithAuxiliary(nn.Module):
    def __init__(self):
        super().__init__()
        self.main, self.auxiliary = small(), small()

    def forward(self, x):
        return {"out": self.main(x), "aux": self.auxiliary(x)}


class OwnHead(nn.Conv2d):
    def forward(self, x):
        return {"out": super().forward(x), "log_variance": x[:, :1]}


class Residual(nn.Conv2d):
    def forward(self, x):
        return x + super().forward(x)


@pytest.mark.parametrize(
    ("build", "shape"),
    [
        (small, (2, 3, 6, 5)),
        (lambda: su.make_bayesian(small()), (2, 3, 6, 5)),
        (lambda: nn.Sequential(nn.Conv2d(1, 2, 1, bias=False), nn.Upsample(scale_factor=2)), (1, 1, 4, 4)),
        (lambda: nn.Sequential(nn.Conv3d(1, 2, 2, 2), nn.ConvTranspose3d(2, 3, 2, 2)), (1, 1, 4, 4, 2)),
    ],
)
def test_the_head_leaves_the_logits_alone_and_survives_copying_and_tracing(build, shape):
    model, x = build().eval(), torch.randn(shape)
    logits, keys = model(x), list(model.state_dict())
    assert not has_noise_head(model)
    assert add_noise_head(add_noise_head(model)) is model
    assert has_noise_head(model)
    assert list(model.state_dict()) == keys
    output = model(x)
    torch.testing.assert_close(output["out"], logits)
    assert output["log_variance"].shape == (len(x), 1, *logits.shape[2:])
    for other in (copy.deepcopy(model), pickle.loads(pickle.dumps(model)), torch.fx.symbolic_trace(model)):
        torch.testing.assert_close(other(x), output)


def test_the_head_and_bayesian_weights_combine_in_either_order():
    first, second = add_noise_head(su.make_bayesian(small())), su.make_bayesian(add_noise_head(small()))
    second.load_state_dict(first.state_dict())
    assert su.kl_divergence(second) == su.kl_divergence(first)


def test_adding_the_head_keeps_modes_statistics_and_the_random_state():
    model = small()
    state = torch.get_rng_state()
    add_noise_head(model)
    assert all(module.training for module in model.modules())
    assert model[1].num_batches_tracked == 0
    assert torch.equal(torch.get_rng_state(), state)


@pytest.mark.parametrize(
    "last", [lambda: nn.Softmax(dim=1), lambda: nn.BatchNorm2d(4), lambda: Residual(4, 4, 1)]
)
def test_a_network_that_goes_on_after_its_last_convolution_is_refused_unchanged(last):
    model, x = nn.Sequential(small(), last()).eval(), torch.randn(1, 3, 4, 4)
    expected = model(x)
    with pytest.raises(su.SegUncertaintyError, match="ends in a convolution"):
        add_noise_head(model)
    assert torch.equal(model(x), expected)


@pytest.mark.parametrize("weight", [None, torch.tensor([0.02, 0.1, 0.005])])
def test_without_noise_the_loss_is_cross_entropy(weight):
    logits, target = 30 * torch.randn(2, 3, 4, 5, 2), torch.randint(-1, 3, (2, 4, 5, 2))
    found = sampled_noise_loss(logits, torch.full((2, 1, 4, 5, 2), -60.0), target, weight=weight)
    torch.testing.assert_close(found, F.cross_entropy(logits, target, weight, ignore_index=-1))


@pytest.mark.parametrize(("margin", "variance"), [(2.0, 1.0), (-3.0, 4.0)])
def test_the_loss_agrees_with_quadrature_for_two_classes(margin, variance):
    # The difference of two logits with independent noise has twice the variance.
    nodes, weights = np.polynomial.hermite_e.hermegauss(80)
    expected = -np.log(np.average(special.expit(margin + np.sqrt(2 * variance) * nodes), weights=weights))
    logits = torch.tensor([margin, 0.0]).view(1, 2, 1).expand(1, 2, 200)
    log_variance, target = torch.full((1, 1, 200), np.log(variance)), torch.zeros(1, 200, dtype=torch.long)
    assert sampled_noise_loss(logits, log_variance, target, samples=400) == pytest.approx(expected, rel=0.02)


def test_void_pixels_give_no_loss_and_no_gradient():
    logits = torch.randn(1, 3, 4, 4, requires_grad=True)
    loss = noise_loss({"out": logits, "log_variance": logits[:, :1]}, torch.full((1, 4, 4), 255))
    loss.backward()
    assert loss == 0
    assert torch.equal(logits.grad, torch.zeros_like(logits))


def test_a_dict_keeps_its_other_entries_and_the_auxiliary_classifier_its_size():
    model, x = WithAuxiliary().eval(), torch.randn(1, 3, 4, 4)
    expected, output = model(x), add_noise_head(model)(x)
    assert output.pop("log_variance").shape == (1, 1, 4, 4)
    torch.testing.assert_close(output, expected)


def test_a_network_with_a_head_of_its_own_is_left_alone():
    model, x = OwnHead(3, 2, 1), torch.randn(1, 3, 4, 4)
    expected = model(x)
    torch.testing.assert_close(add_noise_head(model)(x), expected)


def test_the_head_goes_inside_a_wrapper():
    wrapped = add_noise_head(nn.DataParallel(small()))
    assert has_noise_head(wrapped.module)
    assert not has_noise_head(wrapped)


@pytest.mark.parametrize("dtype", [torch.uint8, torch.bool, torch.float32])
def test_one_logit_at_half_size_is_binary_cross_entropy_on_the_resized_logit(dtype):
    logit, target = torch.randn(2, 1, 3, 3), torch.randint(2, (2, 1, 6, 6))
    found = noise_loss({"out": logit, "log_variance": torch.full_like(logit, -60)}, target.to(dtype))
    expected = F.binary_cross_entropy_with_logits(F.interpolate(logit, 6, mode="bilinear"), target.float())
    torch.testing.assert_close(found, expected)


@pytest.mark.parametrize(
    ("target", "options", "message"),
    [
        (torch.full((2, 4, 4), 255), {"ignore_index": None}, "holds 255, and the classes are 0 to 2"),
        (torch.full((2, 4, 4), -1), {}, "holds -1"),
        (torch.full((2, 4, 4), 0.5), {}, "holds 0.5"),
        (torch.zeros(2, 3, 4, 4), {}, "does not fit"),
        (torch.zeros(1, 4, 4), {}, "does not fit"),
        (torch.zeros(2, 4, 4), {"samples": 3}, "even"),
    ],
)
def test_the_loss_names_what_it_cannot_use(target, options, message):
    output = {"out": torch.zeros(2, 3, 4, 4), "log_variance": torch.zeros(2, 1, 4, 4)}
    with pytest.raises(su.SegUncertaintyError, match=message):
        noise_loss(output, target, **options)
    with pytest.raises(su.SegUncertaintyError, match="add_noise_head"):
        noise_loss(output["out"], target)
