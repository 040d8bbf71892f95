"""The plan for ordinary passes: when it is made, what it keeps, and when it is given up."""

import copy

import pytest
import torch
from torch import nn

from seg_uncertainty.sampling.plan import kernel, ordinary
from seg_uncertainty.sampling.plan.winograd import WinogradConvolution
from tests.sampling.support import Net, batch_norm, conv, images, sampled, small_net

LARGE = (256, 256)


@pytest.fixture
def calls(monkeypatch):
    """Gives a list that grows with each call of a function."""

    def watch(owner, name):
        seen, function = [], getattr(owner, name)
        monkeypatch.setattr(
            owner, name, lambda *args, **kwargs: seen.append(name) or function(*args, **kwargs)
        )
        return seen

    return watch


def assert_predicts(predictor, network, image):
    exact = copy.deepcopy(network).double()(image.double()).softmax(dim=1)
    torch.testing.assert_close(predictor.predict(image).probs.double(), exact, atol=1e-5, rtol=0)


def test_a_planned_single_pass_follows_the_networks_weights_and_settings():
    network, image = small_net(nn.LeakyReLU()), images(size=(256, 256))
    network[2] = nn.Identity()
    predictor = sampled(network, one_pass=True)
    for slope in (0.1, 0.7):
        network[3].negative_slope = slope
        network[1].running_mean.data += 1
        torch.testing.assert_close(predictor.predict(image).probs, network(image).softmax(dim=1))


def test_a_hook_that_comes_after_the_plan_still_sees_a_single_pass():
    network, image, seen = small_net(), images(size=(256, 256)), []
    predictor = sampled(network, one_pass=True)
    predictor.predict(image)
    with network[1].register_forward_hook(lambda _, inputs, output: seen.append(output.shape)):
        predictor.networks[0].single_pass(image)
    assert seen == [(1, 8, 256, 256)]


def test_only_a_large_image_that_no_hook_waits_for_is_worth_a_capture(calls):
    network, captures = small_net(), calls(ordinary, "capture")
    predictor = sampled(network, one_pass=True)
    predictor.predict(images())
    with network[1].register_forward_hook(lambda *_: None):
        predictor.networks[0].single_pass(images(size=LARGE))
    assert not captures
    for _ in range(2):
        assert_predicts(predictor, network, images(size=LARGE))
    assert len(captures) == 1


@pytest.mark.skipif(not kernel.has_onednn(), reason="only oneDNN packs weights")
def test_weights_are_packed_again_only_when_they_change(calls):
    network, image = small_net(), images(size=LARGE)
    predictor = sampled(network, one_pass=True)
    predictor.predict(image)
    packings = calls(kernel, "pack")
    assert_predicts(predictor, network, image.flip(-1))
    assert not packings
    for tensor in (*network.parameters(), network[1].running_mean, network[1].running_var):
        tensor.detach().numpy().flat[0] += 0.5
        assert_predicts(predictor, network, image)


def test_winograd_serves_images_of_changing_sizes(calls, monkeypatch):
    monkeypatch.setattr(ordinary, "_LEAST_PLANNED_PIXELS", 0)
    torch.manual_seed(0)
    network = nn.Sequential(
        conv(3, 96), nn.ReLU(), conv(96, 96), batch_norm(96), nn.ReLU(), conv(96, 3)
    ).eval()
    predictor = sampled(network, one_pass=True)
    predictor.predict(images())
    used = calls(WinogradConvolution, "__call__")
    for size in ((64, 64), (50, 71), (64, 64)):
        assert_predicts(predictor, network, images(size=size))
    assert len(used) == 3


def test_a_plan_that_fails_is_not_tried_again(calls):
    # The captured example is small, so a large image takes the other branch.
    network = Net(lambda net, x: net.layer(x) * (2 if x.shape[-1] > 100 else 1), layer=conv(3, 3))
    predictor = sampled(network, one_pass=True)
    assert_predicts(predictor, network, images(size=LARGE))
    tries = calls(ordinary, "_planned")
    assert_predicts(predictor, network, images(size=LARGE))
    assert not tries
