"""Each pass fires where it may, and does nothing where its conditions fail."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import seg_uncertainty as su
from seg_uncertainty.models.spectral import SpectralConvolution
from seg_uncertainty.sampling.plan.winograd import WinogradConvolution
from tests.sampling.support import Net, batch_norm, checked_plan, conv, evaluator, images, samples_of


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


@pytest.mark.parametrize(
    ("first", "second", "folded"),
    [
        (conv(4, 6), conv(6, 3, 1), True),
        (conv(4, 6, stride=2, bias=False), conv(6, 3, 1), True),
        (conv(4, 6, dilation=2), conv(6, 3, 1, bias=False), True),
        (conv(4, 2), conv(2, 3, 1), False),
        (conv(4, 6), conv(6, 3), False),
        (conv(4, 6), conv(6, 3, 1, padding=1), False),
        (conv(4, 6), conv(6, 3, 1, stride=2), False),
        (conv(4, 6), conv(6, 3, 1, groups=3), False),
        (conv(4, 6, groups=2), conv(6, 3, 1), False),
        (nn.ConvTranspose2d(4, 6, 3, padding=1), conv(6, 3, 1), False),
        (nn.Sequential(conv(4, 6), nn.ReLU()), conv(6, 3, 1), False),
    ],
)
def test_a_pointwise_convolution_goes_into_the_one_before(first, second, folded):
    def forward(net, random, fixed):
        return F.interpolate(net.second(net.first(random)), size=fixed.shape[2:])

    calls = checked_plan(after_dropout(forward, first=first, second=second))
    assert calls.count("convolve") == 2 - folded


def test_a_convolution_with_another_user_keeps_its_pointwise_one_apart():
    net = after_dropout(lambda n, r, _: n.b(y := n.a(r)) + y, a=conv(4, 4), b=conv(4, 4, 1))
    assert checked_plan(net).count("convolve") == 2


@pytest.fixture
def spectra(monkeypatch):
    """The shape of each kernel whose spectrum is taken."""
    shapes, spectrum = [], SpectralConvolution.spectrum
    monkeypatch.setattr(
        SpectralConvolution, "spectrum", lambda self, w: shapes.append(w.shape) or spectrum(self, w)
    )
    return shapes


@pytest.mark.parametrize(
    ("shape", "options", "used"),
    [
        ((64, 43, 7), {}, True),
        ((64, 43, 7), {"dilation": 2}, False),
        ((64, 43, 7), {"stride": 2}, False),
        ((64, 44, 7), {"groups": 2}, False),
        ((64, 43, 3), {}, False),
    ],
)
def test_dear_convolutions_go_through_spectra(shape, options, used, spectra):
    torch.manual_seed(0)
    layers = conv(3, shape[0]), nn.Dropout(), conv(*shape, **options), batch_norm(shape[1]), nn.ReLU()
    net = Net(lambda n, x: F.interpolate(n.all(x), size=x.shape[2:]), all=nn.Sequential(*layers)).eval()
    checked_plan(net, images(size=(31, 45)), images(size=(8, 12)))
    assert bool(spectra) == used


def test_segnet_basic_uses_spectra_only_after_its_last_pooling(spectra, monkeypatch):
    torch.manual_seed(0)
    model = su.create_model("segnet-basic", num_classes=11).eval()
    calls = checked_plan(model, images(size=(48, 64)))
    assert [call for call in calls if call.startswith("conv")] == ["convolve", *["convolve_spectra"] * 4]
    assert (64, 64, 7, 7) in spectra
    # A flat image is full of ties. On some CPUs folding batch norm already breaks a few another way.
    found = samples_of(model, flat := torch.ones(1, 3, 48, 64))
    monkeypatch.setattr("seg_uncertainty.sampling.plan.passes.could_gain", lambda _: False)
    torch.testing.assert_close(found, samples_of(model, flat), atol=1e-4, rtol=0)


@pytest.fixture
def winograd(monkeypatch):
    """The shape of the maps in each call. It is used on maps of any size."""
    monkeypatch.setattr("seg_uncertainty.sampling.plan.winograd._LEAST_GAIN", 0)
    shapes, call = [], WinogradConvolution.__call__
    monkeypatch.setattr(
        WinogradConvolution, "__call__", lambda self, x: shapes.append(x.shape) or call(self, x)
    )
    return shapes


def wide_net(outputs=64, **options):
    torch.manual_seed(0)
    layers = conv(3, 64), nn.Dropout(), conv(64, outputs, **options), batch_norm(outputs), nn.ReLU()
    return Net(lambda n, x: F.interpolate(n.all(x), size=x.shape[2:]), all=nn.Sequential(*layers)).eval()


@pytest.mark.parametrize(
    ("options", "used"),
    [
        ({}, True),
        ({"outputs": 67, "padding": 0}, True),
        ({"outputs": 27}, False),
        ({"dilation": 2}, False),
        ({"stride": 2}, False),
        ({"groups": 2}, False),
    ],
)
def test_wide_3x3_convolutions_use_winograd(options, used, winograd):
    checked_plan(wide_net(**options), images(size=(13, 22)), images(2))
    assert bool(winograd) == used


def test_winograd_follows_the_weights_at_any_budget(winograd):
    net = wide_net()
    samplers = [evaluator(net, samples=5, memory_budget=budget) for budget in (None, "250kB")]
    for sampler in samplers:
        sampler.predict(images())
    net.all[2].weight.data.neg_()
    expected = samples_of(net, images(), samples=5, plan=False)
    winograd.clear()
    for sampler in samplers:
        torch.testing.assert_close(torch.cat(list(sampler.sample(images()))), expected, atol=1e-5, rtol=0)
    assert len({shape[0] for shape in winograd}) > 1


def test_segnet_uses_winograd_only_after_its_last_pooling():
    torch.manual_seed(0)
    model = su.create_model("segnet", num_classes=11).eval()
    calls = [
        call for call in checked_plan(model, images(size=(32, 40)), samples=2) if call.startswith("conv")
    ]
    assert calls == [*["convolve"] * 6, *["convolve_winograd"] * 12, "convolve"]
