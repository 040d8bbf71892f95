"""Padding must not move a statistic of the whole image, and stays as it is for other networks."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import seg_uncertainty as su
from tests.sampling.support import Net, conv, images, sampled, small_net

pytestmark = pytest.mark.filterwarnings("error::seg_uncertainty.SegUncertaintyWarning")

WHOLE = {
    "instance": nn.InstanceNorm2d(8),
    "group": nn.GroupNorm(2, 8),
    "batch": nn.BatchNorm2d(8, track_running_stats=False),
    "layer": Net(lambda _, x: F.layer_norm(x, x.shape[1:])),
    "by hand": Net(lambda _, x: x / x.flatten(2).std(-1)[..., None, None]),
    "range": Net(lambda _, x: x / x.max()),
    "excitation": Net(lambda _, x: x * F.adaptive_avg_pool2d(x, 1).sigmoid()),
    "pooling": Net(lambda _, x: x - F.avg_pool2d(x, x.shape[2:])),
    "pyramid": Net(lambda _, x: x + F.interpolate(F.adaptive_avg_pool2d(x, 2), x.shape[2:])),
}
LOCAL = {
    "batch": nn.BatchNorm2d(8),
    "tracked instance": nn.InstanceNorm2d(8, track_running_stats=True),
    "layer": Net(lambda _, x: F.layer_norm(x.movedim(1, -1), [8]).movedim(-1, 1)),
    "channels": Net(lambda _, x: x - x.mean(1, keepdim=True)),
    "down to one": Net(lambda _, x: x + F.interpolate(F.max_pool2d(x[..., ::16, ::16], 2), x.shape[2:])),
    "unused": Net(lambda _, x: (x, x.mean((2, 3)))[0]),
    "of weights": Net(lambda net, x: net.conv(x) / net.conv.weight.norm(), conv=conv(8, 8)),
}


def around(layer):
    return small_net(nn.Sequential(layer, nn.Dropout(0.2)))


def assert_seen_at(model, image, size, multiple=None):
    height, width = image.shape[2:]
    padded = F.pad(image, (0, size[1] - width, 0, size[0] - height), mode="replicate")
    found = sampled(model, size_multiple=multiple, plan=False).single_pass(image)
    torch.testing.assert_close(found, model(padded).softmax(1)[..., :height, :width])


@pytest.mark.parametrize("name", WHOLE)
def test_a_network_with_a_whole_image_statistic_gives_its_own_pass(name):
    assert_seen_at(around(WHOLE[name]), images(size=(37, 40)), (37, 40))


@pytest.mark.parametrize("name", LOCAL)
def test_other_networks_are_padded_to_the_multiple(name):
    assert_seen_at(around(LOCAL[name]), images(size=(21, 20)), (32, 32))


def test_a_multiple_that_is_asked_for_is_obeyed():
    assert_seen_at(around(WHOLE["group"]), images(size=(62, 46)), (64, 48), multiple=16)
    assert_seen_at(around(WHOLE["group"]), images(size=(62, 62)), (64, 64), multiple=32)


@pytest.mark.parametrize("skip", [True, False])
def test_each_side_gets_the_least_padding_at_which_the_output_covers_it(skip):
    def down_and_up(_, x):
        coarse = F.interpolate(F.avg_pool2d(F.instance_norm(x), (8, 2)), scale_factor=(8, 2))
        return x + coarse if skip else coarse

    model = around(Net(down_and_up))
    assert_seen_at(model, images(size=(70, 41)), (72, 42))
    with pytest.warns(su.SegUncertaintyWarning, match=r"padding is 25% .* normalisation"):
        assert_seen_at(model, images(size=(18, 40)), (24, 40))


def test_the_plan_samples_an_unpadded_volume():
    model = nn.Sequential(
        nn.Conv3d(1, 4, 3, padding=1), nn.InstanceNorm3d(4), nn.Dropout(), nn.Conv3d(4, 2, 1)
    )
    volume = images(size=(5, 9, 12), channels=1)
    found, expected = sampled(model, size_multiple=None), sampled(model, plan=False)
    torch.testing.assert_close(found.predict(volume).variance, expected.predict(volume).variance)
