"""Convolution through spectra, against `conv2d` in float64."""

import copy
import itertools

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

from seg_uncertainty.models import spectral
from seg_uncertainty.models.spectral import SpectralConvolution, spectral_convolutions


def assert_close(found, expected):
    torch.testing.assert_close(found.double(), expected, rtol=0, atol=2e-5 * expected.abs().max().item())


def pairs(low, high):
    return st.tuples(st.integers(low, high), st.integers(low, high))


@given(
    kernel=pairs(4, 9),
    tile=pairs(1, 17),
    out=pairs(1, 60),
    batch=st.integers(1, 3),
    data=st.data(),
)
def test_values_and_gradients_at_any_size(kernel, tile, out, batch, data):
    padding = tuple(
        data.draw(st.integers(0, min(k - 1, (n + k - 2) // 2))) for n, k in zip(out, kernel, strict=True)
    )
    size = tuple(n + k - 1 - 2 * p for n, k, p in zip(out, kernel, padding, strict=True))
    convolution = SpectralConvolution(size, kernel, padding, tile)
    torch.manual_seed(0)
    inputs = torch.randn(batch, 3, *size, requires_grad=True), torch.randn(4, 3, *kernel, requires_grad=True)
    exact = [tensor.detach().double().requires_grad_() for tensor in inputs]

    found, expected = spectral._Convolve.apply(*inputs, convolution), F.conv2d(*exact, padding=padding)

    assert_close(found, expected)
    gradient = torch.randn_like(expected)
    ours, theirs = (
        torch.autograd.grad(found, inputs, gradient.float()),
        torch.autograd.grad(expected, exact, gradient),
    )
    for pair in zip(ours, theirs, strict=True):
        assert_close(*pair)


@given(counts=st.tuples(*[st.integers(1, 30)] * 3), most=st.integers(1, 200))
def test_blocks_hold_each_tile_once_and_stay_small(counts, most):
    blocks = [list(itertools.product(*block)) for block in spectral.blocks(counts, most)]
    assert sorted(itertools.chain(*blocks)) == list(itertools.product(*map(range, counts)))
    assert max(map(len, blocks)) <= 2 * most


@pytest.mark.parametrize(
    ("size", "weight", "chosen"),
    [
        (64, (64, 64, 7, 7), True),
        (4, (64, 64, 7, 7), False),
        (64, (64, 3, 7, 7), False),
        (64, (64, 64, 3, 3), False),
        (64, (1024, 1024, 7, 7), False),  # its spectrum would take gigabytes
    ],
)
def test_spectra_are_chosen_only_where_they_pay(size, weight, chosen):
    found = SpectralConvolution.choose((2, weight[1], size, size), weight, (weight[2] // 2,) * 2, 1, 2)
    assert (found is not None) == chosen


def large_kernel(**options):
    torch.manual_seed(0)
    return nn.Conv2d(64, 64, 7, **{"padding": 3, **options})


@pytest.mark.parametrize(
    ("options", "through_spectra"),
    [
        ({}, True),
        ({"padding_mode": "reflect", "bias": False}, True),
        ({"stride": 2}, False),
        ({"dilation": 2}, False),
        ({"groups": 2}, False),
        ({"padding": "same"}, False),
        ({"padding": 8}, False),
    ],
)
def test_a_network_gets_the_same_gradients(options, through_spectra, monkeypatch):
    made, spectrum = [], SpectralConvolution.spectrum
    monkeypatch.setattr(SpectralConvolution, "spectrum", lambda *given: made.append(1) or spectrum(*given))
    model = nn.Sequential(large_kernel(**options), nn.ELU(inplace=True))
    exact, images = copy.deepcopy(model).double(), torch.randn(2, 64, 30, 47)
    with spectral_convolutions(model):
        found = model(images)
        with torch.no_grad():
            assert torch.equal(model(images), found)
    expected = exact(images.double())
    for output in (found, expected):
        output.square().sum().backward()

    assert len(made) == 2 * through_spectra
    assert_close(found, expected)
    for ours, theirs in zip(model.parameters(), exact.parameters(), strict=True):
        assert_close(ours.grad, theirs.grad)


def test_autocast_keeps_its_precision():
    layer = large_kernel()
    with spectral_convolutions(layer), torch.autocast("cpu", torch.bfloat16):
        assert layer(torch.randn(2, 64, 30, 47)).dtype == torch.bfloat16


@pytest.mark.parametrize("reentrant", [True, False])
def test_a_checkpointed_block_trains(reentrant):
    layer, images = large_kernel(), torch.randn(2, 64, 30, 47, requires_grad=True)
    (expected,) = torch.autograd.grad(layer(images).square().sum(), images)
    with spectral_convolutions(layer):
        output = checkpoint(layer, images, use_reentrant=reentrant)
    output.square().sum().backward()
    assert_close(images.grad, expected.double())
