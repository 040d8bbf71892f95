import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import seg_uncertainty as su
from seg_uncertainty.moments import backends


def probabilities(*shape, spread=1.0, sharpness=1.0):
    generator = torch.Generator().manual_seed(0)
    centre = torch.randn(1, *shape[1:], generator=generator) * sharpness
    return (centre + spread * torch.randn(shape, generator=generator)).softmax(2)


def exact(samples):
    return samples.double().var(0, correction=0).sum(1)


@pytest.mark.parametrize("shape", [(2, 1, 2, 1), (5, 2, 3, 9, 31), (3, 1, 4, 3, 5, 7), (4, 3, 2)])
def test_equals_float64(backend, shape):
    samples = probabilities(*shape).to(backend[1])
    found = su.predictive_variance(samples, backend=backend[0])
    torch.testing.assert_close(found.double(), exact(samples), rtol=1e-5, atol=0)


def test_confident_pixels_do_not_cancel(backend):
    samples = probabilities(10, 1, 3, 500, spread=1e-3, sharpness=6).to(backend[1])
    found = su.predictive_variance(samples, backend=backend[0])
    torch.testing.assert_close(found.double(), exact(samples), rtol=1e-4, atol=1e-35)


def test_identical_samples_give_exactly_zero(backend):
    samples = probabilities(7, 1, 3, 100, spread=0).to(backend[1])
    assert not su.predictive_variance(samples, backend=backend[0]).any()


def test_nan_stays_in_its_pixel(backend):
    samples = probabilities(3, 1, 2, 10).to(backend[1])
    samples[1, 0, 0, 4] = torch.nan
    assert su.predictive_variance(samples, backend=backend[0]).isnan().nonzero().tolist() == [[0, 4]]


@given(
    st.tuples(st.integers(2, 30), st.integers(1, 2), st.integers(1, 5), st.integers(1, 6), st.integers(1, 6)),
    st.integers(1, 10**5),
    st.sampled_from([torch.float16, torch.float32, torch.float64]),
    st.booleans(),
)
def test_any_budget_dtype_and_layout(shape, budget, dtype, transposed):
    samples = probabilities(*shape).to(dtype)
    samples = samples.transpose(3, 4) if transposed else samples
    kept = samples.clone()
    found = su.predictive_variance(samples, memory_budget=budget, backend="einsum")
    torch.testing.assert_close(found.double(), exact(samples), rtol=1e-5, atol=1e-12)
    assert torch.equal(samples, kept)


@pytest.mark.parametrize("budget", [10**4, 10**5, None])
def test_einsum_stays_centred_when_the_samples_come_in_chunks(budget):
    samples = probabilities(50, 2, 3, 7, 60, spread=1e-3, sharpness=6)
    found = su.predictive_variance(samples, backend="einsum", memory_budget=budget)
    torch.testing.assert_close(found.double(), exact(samples), rtol=1e-4, atol=1e-35)


def test_the_fused_kernel_covers_several_blocks():
    samples = probabilities(3, 2, 2, 10_001)
    torch.testing.assert_close(su.predictive_variance(samples).double(), exact(samples), rtol=1e-5, atol=0)


def test_auto_uses_einsum_where_a_kernel_cannot_load(monkeypatch):
    monkeypatch.setattr(backends, "load", lambda module: "no compiler")
    samples = probabilities(3, 2, 2, 10_001)
    assert torch.equal(su.predictive_variance(samples), su.predictive_variance(samples, backend="einsum"))
    with pytest.raises(su.SegUncertaintyError, match="no compiler"):
        su.predictive_variance(samples, backend="numba")


@pytest.mark.parametrize(
    "samples", [torch.rand(1, 1, 2, 4), torch.rand(3, 4), torch.ones(3, 1, 2, 4).long(), [1.0]]
)
def test_bad_samples_are_refused(samples):
    with pytest.raises(su.SegUncertaintyError, match="samples"):
        su.predictive_variance(samples)
