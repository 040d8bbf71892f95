"""The Triton mask kernel gives the CPU's bits: on a GPU, or else under the interpreter."""

import dataclasses
import math

import numpy as np
import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from seg_uncertainty.sampling.masks import DropoutMasks

masks_triton = pytest.importorskip("seg_uncertainty.sampling.masks_triton", exc_type=ImportError)

pytestmark = [
    pytest.mark.parametrize("backend", ["triton"], indirect=True),
    pytest.mark.filterwarnings("ignore::RuntimeWarning"),
]
DTYPES = [torch.float32, torch.bfloat16, torch.float16]


def noise(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(0))


def assert_cpu_bits(masks, values, scale):
    found = masks_triton.scale_kept(masks, values, scale)
    assert (found.dtype, found.device) == (values.dtype, values.device)
    found, expected = found.cpu(), masks.scale_kept(values.cpu(), scale)
    # Processors differ in which NaN they make.
    assert torch.equal(found.isnan(), expected.isnan())
    bits = torch.int32 if values.dtype == torch.float32 else torch.int16
    assert torch.equal(*(t.masked_fill(t.isnan(), 0).view(bits) for t in (found, expected)))


@pytest.mark.parametrize("strata", [None, 7])
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("shape", [(3, 33, 37), (2, 5, 15, 17)])
def test_every_layout_of_images_and_volumes(backend, strata, dtype, shape):
    masks = DropoutMasks.draw(("layer",), 0.3, range(3, 5), strata)
    planar = noise(2, *shape).to(backend[1], dtype).movedim(1, -1)[:, None]
    for values in (planar, planar.contiguous()):
        assert_cpu_bits(masks, values, 1 / 0.7)
        assert_cpu_bits(masks, values[:1].expand_as(values), 1 / 0.7)


def test_a_contiguous_image_stays_contiguous(backend):
    values = noise(2, 3, 4, 5).to(backend[1]).movedim(1, -1)
    found = masks_triton.scale_kept(DropoutMasks.draw(("layer",), 0.3, range(2), None), values, 2.0)
    assert found.movedim(-1, 1).is_contiguous()


@pytest.mark.parametrize("dtype", DTYPES)
def test_every_16_bit_pattern_with_infinities_and_subnormals(backend, dtype):
    patterns = torch.arange(-(2**15), 2**15).to(torch.int16)
    values = patterns.view(torch.float16 if dtype == torch.float16 else torch.bfloat16).to(backend[1], dtype)
    # Times 1.5, every other product lies halfway between two 16-bit numbers.
    assert_cpu_bits(DropoutMasks.draw(("layer",), 1 / 3, range(1), None), values[None], 1.5)


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(
    shape=st.lists(st.integers(1, 5), min_size=1, max_size=4),
    p=st.sampled_from([1e-9, 0.1, 0.5, 0.9, 1.0]),
    strata=st.sampled_from([None, 5]),
    step=st.integers(1, 2),
    order=st.randoms(),
)
def test_any_shape_strides_and_rate(backend, shape, p, strata, step, order):
    axes = order.sample(range(len(shape)), len(shape))
    values = noise(*shape).to(backend[1]).permute(axes)[..., ::step]
    masks = DropoutMasks.draw(("layer",), p, range(len(values)), strata)
    assert_cpu_bits(masks, values, 1 / (1 - p) if p < 1 else 0.0)


@pytest.mark.parametrize("strata", [None, 4])
def test_rows_with_one_key_get_one_mask(backend, strata):
    masks = DropoutMasks.draw(("layer",), 0.5, range(2), strata)
    repeated = dataclasses.replace(masks, keys=masks.keys.repeat(3, 0), turns=masks.turns.repeat(3, 0))
    found = masks_triton.scale_kept(repeated, torch.ones(6, 100).to(backend[1]), 1.0).cpu()
    assert torch.equal(found.bool(), masks.kept([100], found.device).repeat_interleave(3, 0))


def test_a_units_number_wraps_as_on_the_cpu(backend):
    masks = DropoutMasks(np.array([[2**32 - 50, 2**32 - 1]], np.uint32), np.zeros((1, 0), np.uint32), 2**31)
    assert_cpu_bits(masks, noise(1, 100).to(backend[1]), 2.0)


def test_rows_that_start_past_2_to_the_31(backend):
    """The stride fits an int32, and twice the stride does not. Memory that is not touched is not taken."""
    values = torch.empty_strided((3, 64), (2**30 + 64, 1), dtype=torch.float16, device=backend[1])
    assert_cpu_bits(DropoutMasks.draw(("layer",), 0.3, range(3), None), values.copy_(noise(3, 64)), math.e)
