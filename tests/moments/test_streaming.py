import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from seg_uncertainty.core.limits import MAX_CLASSES
from seg_uncertainty.moments.streaming import Moments
from tests.sampling.support import assert_reduces

CPU = torch.device("cpu")


def logits_of(*shape, spread=1.0, sharpness=2.0):
    generator = torch.Generator().manual_seed(0)
    centre = torch.randn(1, *shape[1:], generator=generator) * sharpness
    return centre + spread * torch.randn(shape, generator=generator)


def moments_of(logits, step, backend=("einsum", CPU)):
    moments = Moments(logits.shape[1:], backend[1], backend[0])
    for chunk in logits.to(backend[1]).split(step):
        moments.update(chunk)
    return moments


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
@pytest.mark.parametrize("step", [1, 3])
def test_equals_float64(backend, layout, step):
    logits = logits_of(5, 3, 13, 21).contiguous(memory_format=layout).to(backend[1])
    assert_reduces(moments_of(logits, step, backend).compute(), logits.double().softmax(1)[:, None])


@pytest.mark.parametrize("classes", [2, 11, 300])
@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
@pytest.mark.parametrize("backend", ["numba", pytest.param("triton", marks=pytest.mark.cuda)], indirect=True)
def test_the_fused_kernel_on_several_blocks_of_cropped_logits(classes, layout, backend):
    logits = logits_of(3, classes, 40, 64).to(backend[1], memory_format=layout)[..., :37, :59]
    moments = moments_of(logits, 2, backend)
    assert_reduces(moments.compute(), logits.double().softmax(1)[:, None], atol=1e-5)


@pytest.mark.parametrize("spread", [0, 1e-6, 1e-3, 100])
@pytest.mark.parametrize("sharpness", [0, 5, 1e4])
def test_the_bounds_hold_for_extreme_samples(backend, spread, sharpness):
    moments = moments_of(logits_of(4, 3, 200, spread=spread, sharpness=sharpness), 2, backend)
    result = moments.compute()
    assert moments.finite().all()
    assert (result.class_variance >= 0).all()
    assert (result.mutual_information >= 0).all() and (result.mutual_information <= result.entropy).all()
    assert (result.entropy <= math.log(3)).all()
    assert spread or not result.variance.any()


@pytest.mark.parametrize("value", [math.nan, math.inf, -math.inf])
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_a_logit_that_is_not_finite_is_noticed(backend, value):
    logits = logits_of(4, 3, 20)
    logits[1, 2, 7] = value
    assert not moments_of(logits, 2, backend).finite().all()


@given(st.lists(st.integers(1, 5), min_size=1, max_size=5).filter(lambda counts: sum(counts) > 1))
def test_chunks_of_any_lengths_equal_the_whole(counts):
    logits = logits_of(sum(counts), 3, 10)
    moments = Moments((3, 10), logits.device)
    for part in logits.split(counts):
        moments.update(part)
    assert_reduces(moments.compute(), logits.double().softmax(1)[:, None])


def test_the_greatest_number_of_classes(backend):
    logits = logits_of(3, MAX_CLASSES, 5).to(backend[1])
    assert_reduces(moments_of(logits, 2, backend).compute(), logits.double().softmax(1)[:, None], atol=1e-4)


@pytest.mark.parametrize(
    "backend", ["einsum", "numba", pytest.param("triton", marks=pytest.mark.cuda)], indirect=True
)
def test_thousands_of_samples_do_not_drift(backend):
    logits = logits_of(5000, 3, 16).to(backend[1])
    moments = moments_of(logits, 1, backend)
    assert_reduces(moments.compute(), logits.double().softmax(1)[:, None], atol=1e-5)
