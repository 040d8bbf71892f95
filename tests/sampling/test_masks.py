"""The statistics of the masks, and what a sample's draws may depend on."""

import math

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

from seg_uncertainty.sampling import masks_numba
from seg_uncertainty.sampling.draws import apply_dropout
from seg_uncertainty.sampling.masks import DropoutMasks
from tests.sampling.support import evaluator, images, samples_of, small_net

CPU = torch.device("cpu")


@pytest.mark.parametrize("p", [0.01, 0.2, 0.5])
def test_independent_masks_have_the_rate_and_no_correlation(p):
    units = 2**17
    kept = DropoutMasks.draw(("layer",), p, range(8), None).kept([units], CPU).double()
    assert (kept.mean(1) - (1 - p)).abs().max() < 4.5 * math.sqrt(p * (1 - p) / units)
    shifted = torch.stack([kept[0].roll(step) for step in (1, 2, 64, 256, 4096)])
    correlation = torch.corrcoef(torch.cat([kept, shifted])).fill_diagonal_(0)
    assert correlation.abs().max() < 4.5 / math.sqrt(units)


@given(st.floats(0.01, 0.99), st.integers(2, 50))
def test_stratified_masks_drop_each_unit_as_near_to_pT_times_as_can_be(p, count):
    dropped = (~DropoutMasks.draw(("layer",), p, range(count), count).kept([20_000], CPU)).double()
    assert set(dropped.sum(0).tolist()) <= {math.floor(p * count), math.ceil(p * count)}
    assert (dropped.mean(1) - p).abs().max() < 0.02


def test_stratified_draws_lower_the_error_of_the_mean():
    model = small_net()
    truth = evaluator(model, samples=4000, seed=9).predict(images()).probs

    def error(draws):
        return (
            (evaluator(model, samples=20, draws=draws).predict(images()).probs - truth).square().mean().sqrt()
        )

    assert error("stratified") < error("independent") / 2


@pytest.mark.parametrize("strata", [None, 7])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("shared", [False, True])
def test_the_fused_masks_equal_the_torch_ones(strata, dtype, shared):
    masks = DropoutMasks.draw(("layer",), 0.3, range(2, 5), strata)
    values = torch.randn(1 if shared else 3, 7, 1001).to(dtype).expand(3, -1, -1)
    expected = values * masks.kept(values.shape[1:], CPU) * (1 / 0.7)
    torch.testing.assert_close(masks_numba.scale_kept(masks, values, 1 / 0.7), expected)


@pytest.mark.parametrize(
    ("kind", "function"),
    [
        ("element", F.dropout),
        ("channel2d", F.dropout2d),
        ("alpha", F.alpha_dropout),
        ("channel-alpha", F.feature_alpha_dropout),
    ],
)
def test_each_kind_takes_the_values_that_torch_gives(kind, function):
    torch.manual_seed(0)
    values = torch.full((1, 200, 3, 3), 1.5)
    ours = apply_dropout(values, kind, 0.3, DropoutMasks.draw(("layer",), 0.3, range(1), None))
    torch.testing.assert_close(ours.unique(), function(values, 0.3, True).unique())
    assert bool((ours == ours[..., :1, :1]).all()) == kind.startswith("channel")


@pytest.mark.parametrize("draws", ["independent", "stratified"])
def test_draws_depend_on_the_seed_and_not_on_the_place_in_the_batch(draws):
    model, inputs = small_net(), images(3)
    together = samples_of(model, inputs, draws=draws)
    torch.testing.assert_close(together[:, 2:], samples_of(model, inputs[2:], draws=draws))
    assert not torch.allclose(together, samples_of(model, inputs, draws=draws, seed=1), atol=0.01)
