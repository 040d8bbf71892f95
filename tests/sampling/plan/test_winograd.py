"""Winograd's convolution, against `conv2d` in float64."""

import pytest
import torch
import torch.nn.functional as F

from seg_uncertainty.sampling.plan import winograd, winograd_numba
from seg_uncertainty.sampling.plan.kernel import Geometry, Kernel
from seg_uncertainty.sampling.plan.winograd import WinogradConvolution
from tests.sampling.support import images


def kernel_of(channels, outputs, padding=(1, 1), bias=True, relu=False):
    torch.manual_seed(0)
    weight, geometry = (
        torch.randn(outputs, channels, 3, 3),
        Geometry((1, 1), padding, (1, 1), False, (0, 0), 1),
    )
    return Kernel(weight, torch.randn(outputs) if bias else None, geometry, relu)


def maps(batch, size, channels):
    return images(batch, size, channels).contiguous(memory_format=torch.channels_last)


def assert_convolves(convolution, values, kernel):
    bias = None if kernel.bias is None else kernel.bias.double()
    exact = F.conv2d(values.double(), kernel.weight.double(), bias, padding=kernel.geometry.padding)
    found, expected = convolution(values), exact.relu() if kernel.relu else exact
    torch.testing.assert_close(found.double(), expected, rtol=0, atol=1e-5 * exact.abs().max().item())
    assert found.is_contiguous(memory_format=torch.channels_last)


@pytest.mark.parametrize(
    ("size", "padding"), [((1, 1), (1, 1)), ((8, 12), (1, 1)), ((37, 3), (0, 0)), ((30, 45), (3, 1))]
)
@pytest.mark.parametrize(
    ("channels", "outputs", "options"), [(64, 80, {"relu": True}), (19, 5, {"bias": False})]
)
def test_values_at_any_size_and_in_other_batches_than_the_first(size, padding, channels, outputs, options):
    kernel = kernel_of(channels, outputs, padding, **options)
    convolution = WinogradConvolution(kernel, (2, channels, *size), winograd_numba)
    for batch in (2, 1, 3):
        assert_convolves(convolution, maps(batch, size, channels), kernel)


def test_values_without_onednn(monkeypatch):
    monkeypatch.setattr(winograd, "has_onednn", lambda: False)
    kernel, values = kernel_of(16, 24), maps(2, (9, 14), 16)
    assert_convolves(WinogradConvolution(kernel, values.shape, winograd_numba), values, kernel)


def test_two_threads_share_the_tiles():
    kernel, values, threads = kernel_of(16, 24), maps(1, (9, 11), 16), torch.get_num_threads()
    torch.set_num_threads(2)
    try:
        assert_convolves(WinogradConvolution(kernel, values.shape, winograd_numba), values, kernel)
    finally:
        torch.set_num_threads(threads)


def test_nan_passes_the_relu_and_stays_in_its_image():
    kernel, values = kernel_of(16, 16, relu=True), maps(2, (8, 8), 16)
    values[0, 0, 7, 7] = torch.nan
    found = WinogradConvolution(kernel, values.shape, winograd_numba)(values)
    assert found[0, :, 6:, 6:].isnan().all()
    assert found[1].isfinite().all()


@pytest.mark.parametrize("batch", [1, 50])
@pytest.mark.parametrize(("size", "chosen"), [((64, 64), True), ((8, 8), False), ((2, 64), False)])
def test_it_is_chosen_where_it_pays_whatever_the_batch(batch, size, chosen):
    found = WinogradConvolution.choose(kernel_of(128, 128, padding=(0, 0)), (batch, 128, *size), uses=16)
    assert (found is not None) == chosen


def test_it_is_not_chosen_without_numba(monkeypatch):
    monkeypatch.setattr(winograd, "load", lambda _: "no module named numba")
    assert WinogradConvolution.choose(kernel_of(128, 128), (1, 128, 64, 64), uses=16) is None
