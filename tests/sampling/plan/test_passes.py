"""Each pass fires where it may, and does nothing where its conditions fail."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import seg_uncertainty as su
from tests.sampling.support import Net, batch_norm, checked_plan, conv, images


def after_dropout(function, **layers):
    """`function(net, random, fixed)` gets two maps of 4 channels."""
    torch.manual_seed(0)

    def forward(net, x):
        fixed = net.stem(x)
        return function(net, net.dropout(fixed), fixed)

    return Net(forward, stem=conv(3, 4), dropout=nn.Dropout(0.5), **layers).eval()


@pytest.mark.parametrize(
    "layer", [conv(4, 4), conv(4, 4, groups=2, bias=False), nn.ConvTranspose2d(4, 4, 3, padding=1, groups=2)]
)
def test_batch_norm_and_relu_go_into_the_convolution(layer):
    net = after_dropout(lambda n, r, _: n.norm(n.conv(r)).relu(), conv=layer, norm=batch_norm(4))
    assert checked_plan(net) == ["drop", "convolve", "output"]


def test_batch_norm_stays_when_the_convolution_has_another_user():
    net = after_dropout(lambda n, r, _: n.norm(y := n.conv(r)) + y, conv=conv(4, 4), norm=batch_norm(4))
    assert "batch_norm" in checked_plan(net)


def test_batch_norm_without_running_statistics_stays():
    norm = batch_norm(4, track_running_stats=False)
    assert "batch_norm" in checked_plan(
        after_dropout(lambda n, r, _: n.norm(n.conv(r)), conv=conv(4, 4), norm=norm)
    )


@pytest.mark.parametrize(
    ("options", "split"), [({}, True), ({"dilation": 2, "padding": 2}, True), ({"groups": 2}, False)]
)
def test_the_fixed_part_of_a_concatenation_is_convolved_once(options, split):
    net = after_dropout(lambda n, r, f: n.conv(torch.cat([f, r, f * 2], 1)), conv=conv(12, 4, **options))
    assert ("cat" not in checked_plan(net)) == split


def test_a_concatenation_with_another_user_stays():
    net = after_dropout(lambda n, r, f: n.conv(y := torch.cat([r, f], 1)) + y[:, 2:6], conv=conv(8, 4))
    assert "cat" in checked_plan(net)


@pytest.mark.parametrize(
    ("mode", "options", "fused"),
    [
        ("nearest", {}, True),
        ("nearest-exact", {}, True),
        ("bilinear", {}, False),
        ("nearest", {"padding_mode": "reflect"}, False),
        ("nearest", {"groups": 2}, False),
        ("nearest", {"dilation": 2, "padding": 2}, False),
        ("nearest", {"stride": 2}, False),
    ],
)
def test_upsampling_goes_into_the_convolution(mode, options, fused):
    net = after_dropout(
        lambda n, r, _: n.conv(F.interpolate(r, scale_factor=2, mode=mode)), conv=conv(4, 4, **options)
    )
    assert ("interpolate" not in checked_plan(net)) == fused


def test_upsampling_that_is_double_only_for_some_images():
    net = after_dropout(
        lambda n, r, f: n.conv(F.interpolate(F.max_pool2d(r, 2), size=f.shape[2:])), conv=conv(4, 4)
    )
    assert "convolve_upsampled" in checked_plan(net, images(size=(8, 12)), images(size=(9, 13)))


def test_the_passes_hold_in_three_dimensions():
    def forward(net, x):
        fixed = net.stem(x)
        random = F.interpolate(net.dropout(F.max_pool3d(fixed, 2)), scale_factor=2)
        return net.norm(net.conv(torch.cat([random, fixed], 1)))

    layers = {"stem": nn.Conv3d(3, 4, 1), "conv": nn.Conv3d(8, 3, 3, padding=1), "dropout": nn.Dropout3d()}
    net = Net(forward, norm=batch_norm(3, nn.BatchNorm3d), **layers).eval()
    assert checked_plan(net, images(size=(4, 6, 8))) == ["drop", "convolve_upsampled", "_add_into", "output"]


def test_a_unet_repeats_only_convolutions_and_dropout():
    model = su.create_model("unet", num_classes=3).eval()
    calls = checked_plan(model, images(size=(32, 64)), images(size=(70, 33)), size_multiple=32)
    assert not {"batch_norm", "cat", "interpolate", "conv2d"} & set(calls)
    assert sum(call.startswith("convolve") for call in calls) == 9
