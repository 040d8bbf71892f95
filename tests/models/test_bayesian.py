import copy
import json
import pickle

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import seg_uncertainty as su
from seg_uncertainty.models.bayesian import Bayesian, bayesian_spec, restore_bayesian, variational_parameters


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


def drawn(model, *inputs, seed=0):
    torch.manual_seed(seed)
    return model.train()(*inputs)


def small():
    return nn.Sequential(nn.Sequential(nn.Conv2d(3, 8, 3, padding=1), nn.ReLU()), nn.Conv2d(8, 3, 1))


def converted(model):
    return [name for name, layer in model.named_modules() if isinstance(layer, Bayesian)]


class Standardised(nn.Conv2d):
    """Reads its weight three times, as the convolutions of BiT and NFNet do."""

    def forward(self, x):
        return F.conv2d(x, (self.weight - self.weight.mean()) / self.weight.std(), self.bias)


@pytest.mark.parametrize(
    ("build", "shape"),
    [
        (lambda: nn.Linear(4, 3), (2, 5, 4)),
        (lambda: nn.Linear(1, 1, bias=False), (2, 1)),
        (lambda: nn.Conv1d(4, 6, 3, padding=1, padding_mode="circular"), (2, 4, 9)),
        (lambda: nn.Conv2d(4, 6, 3, groups=2, stride=2, bias=False), (2, 4, 9, 8)),
        (lambda: nn.Conv2d(4, 6, 3, dilation=2, padding="same"), (2, 4, 9, 8)),
        (lambda: nn.Conv2d(4, 6, 3, padding=2, padding_mode="reflect"), (2, 4, 9, 8)),
        (lambda: nn.Conv3d(4, 6, 3, padding=1, padding_mode="replicate"), (1, 4, 5, 4, 3)),
        (lambda: nn.ConvTranspose1d(4, 6, 3, stride=2), (2, 4, 9)),
        (lambda: nn.ConvTranspose2d(4, 6, 3, stride=2, output_padding=1, groups=2, dilation=2), (2, 4, 5, 4)),
        (lambda: nn.ConvTranspose3d(4, 6, 2, stride=2), (1, 4, 3, 4, 3)),
        (lambda: Standardised(4, 6, 3), (2, 4, 9, 8)),
    ],
)
def test_a_layer_is_the_original_at_tiny_sigma_and_random_otherwise(build, shape):
    layer, x = build(), torch.randn(shape)
    expected = layer(x)
    narrow = su.make_bayesian(copy.deepcopy(layer), sigma_share=1e-9)
    torch.testing.assert_close(drawn(narrow, x), expected)
    assert su.make_bayesian(layer, sigma_share=0.5) is layer
    assert not torch.allclose(drawn(layer, x), drawn(layer, x, seed=1))
    assert torch.equal(layer.eval()(x), expected)


def test_a_transposed_convolution_still_takes_its_output_size():
    layer = su.make_bayesian(nn.ConvTranspose2d(2, 2, 3, stride=2))
    assert layer(torch.ones(1, 2, 4, 4), output_size=(10, 10)).shape == (1, 2, 10, 10)


def test_outputs_have_the_mean_and_variance_that_the_weights_imply():
    layer, x = nn.Linear(6, 2), torch.randn(6)
    mean, sigma = layer(x).detach(), 0.3 * layer.weight.detach().std(correction=0)
    su.make_bayesian(layer, sigma_share=0.3)
    outputs = torch.stack([layer(x).detach() for _ in range(3000)])
    expected = sigma * (x.square().sum() + 1).sqrt()
    torch.testing.assert_close(outputs.std(dim=0), expected.expand(2), rtol=0.05, atol=0)
    torch.testing.assert_close(outputs.mean(dim=0), mean, rtol=0, atol=0.08 * expected.item())


def test_a_subclass_sees_one_draw_however_often_it_reads_its_weight():
    layer = su.make_bayesian(Standardised(1, 1, 3, bias=False), sigma_share=1.0)
    # A standardised kernel sums to zero only if the mean taken from it is its own.
    assert layer(torch.ones(1, 1, 3, 3)).abs().item() < 1e-5


def test_outside_a_call_the_weight_is_the_mean_parameter_in_either_mode():
    layer = nn.Linear(3, 2)
    weight = layer.weight
    su.make_bayesian(layer, sigma_share=0.5)(torch.ones(3)).sum().backward()
    assert layer.weight is layer.get_parameter("weight") is layer.eval().weight is weight
    assert torch.equal(layer.weight.grad, torch.ones(2, 3))
    assert layer.weight_rho.grad.abs().min() > 0


def test_a_data_parallel_replica_draws_too():
    layer, x = su.make_bayesian(nn.Linear(3, 2), sigma_share=0.5), torch.randn(3)
    replica = layer._replicate_for_data_parallel()
    for name, parameter in layer.named_parameters():
        setattr(replica, name, parameter.clone())
    for seed in range(2):
        assert torch.equal(drawn(replica, x, seed=seed), drawn(layer, x, seed=seed))


@pytest.mark.slow
def test_a_compiled_network_draws_and_learns_sigma():
    model, x = su.make_bayesian(small(), sigma_share=0.2), torch.randn(2, 3, 5, 5)
    compiled = torch.compile(model, backend="eager")
    for seed in range(2):
        torch.testing.assert_close(drawn(compiled, x, seed=seed), drawn(model, x, seed=seed))
    compiled(x).sum().backward()
    assert model[1].weight_rho.grad.abs().min() > 0


def test_tied_weights_share_one_posterior_that_counts_once():
    model = nn.Sequential(nn.Linear(4, 4, bias=False), nn.Linear(4, 4, bias=False))
    model[1].weight = model[0].weight
    su.make_bayesian(model, "0")
    su.make_bayesian(model, "1")
    for network in (model, copy.deepcopy(model)):
        assert network[0].weight_rho is network[1].weight_rho
        assert len(list(network.parameters())) == 2
        assert su.kl_divergence(network) == su.kl_divergence(network[0])


def test_where_names_layers_or_their_parents_and_keeps_the_keys():
    model = small()
    keys, weight = set(model.state_dict()), model[0][0].weight
    assert converted(su.make_bayesian(model, where=["0", "0.0"])) == ["0.0"]
    assert set(model.state_dict()) - keys == {"0.0.weight_rho", "0.0.bias_rho"}
    assert variational_parameters(model)[0][0] is weight


def test_a_second_call_keeps_what_was_learned():
    model = su.make_bayesian(small(), "1", sigma_share=0.3)
    before = su.kl_divergence(model[1])
    assert converted(su.make_bayesian(model)) == ["0.0", "1"]
    with pytest.warns(su.SegUncertaintyWarning, match="earlier prior"):
        su.make_bayesian(model, prior="mixture")
    assert su.kl_divergence(model[1]) == before


def test_conversion_keeps_hooks_modes_dtype_and_the_random_state():
    model, x = small().double().eval(), torch.randn(1, 3, 4, 4).double()
    model[1].register_forward_hook(lambda _, __, output: output + 7)
    expected, state = model(x), torch.get_rng_state()
    su.make_bayesian(model)
    assert torch.equal(model(x), expected)
    assert torch.equal(torch.get_rng_state(), state)
    assert {parameter.dtype for parameter in model.parameters()} == {torch.float64}


def test_a_layer_of_zeros_gets_a_usable_sigma():
    layer = nn.Conv2d(3, 2, 1)
    nn.init.zeros_(layer.weight)
    assert su.kl_divergence(su.make_bayesian(layer)).isfinite()
    assert 1e-4 < F.softplus(layer.weight_rho).min() < 1e-2


def rebuilt(model):
    fresh = small()
    restore_bayesian(fresh, json.loads(json.dumps(bayesian_spec(model))))
    fresh.load_state_dict(model.state_dict())
    return fresh


@pytest.mark.parametrize(
    "clone",
    [
        copy.deepcopy,
        lambda model: pickle.loads(pickle.dumps(model)),
        lambda model: copy.deepcopy(model).to(memory_format=torch.channels_last),
        rebuilt,
    ],
)
def test_a_copy_after_a_training_step_gives_the_same_draws(clone):
    model, x = su.make_bayesian(small(), "0", sigma_share=0.2), torch.randn(2, 3, 5, 5)
    su.make_bayesian(model, "1", prior="mixture", prior_sigma=2)
    (model(x).sum() + su.kl_divergence(model)).backward()
    other = clone(model)
    torch.testing.assert_close(drawn(other, x), drawn(model, x))
    assert bayesian_spec(other) == bayesian_spec(model)
    assert not set(other.parameters()) & set(model.parameters())


def test_tracing_keeps_the_draws_and_follows_the_weights():
    model, x = su.make_bayesian(small(), sigma_share=0.2), torch.randn(2, 3, 5, 5)
    traced = torch.fx.symbolic_trace(model)
    model[1].weight_rho.data += 1
    torch.testing.assert_close(drawn(traced, x, seed=3), drawn(model, x, seed=3))


def test_a_failed_call_leaves_no_draw_behind():
    layer = su.make_bayesian(nn.Linear(3, 2))
    with pytest.raises(RuntimeError):
        layer(torch.ones(5))
    assert isinstance(layer.weight, nn.Parameter)


def test_layers_with_computed_weights_are_named_and_left_alone():
    model = small()
    nn.utils.parametrizations.weight_norm(model[1])
    with pytest.warns(su.SegUncertaintyWarning, match="stay fixed: 1"):
        assert converted(su.make_bayesian(model)) == ["0.0"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"where": ["0", "decoder"]}, "no module 'decoder'; its top level holds 0, 1"),
        ({"where": ["1", "0.1"]}, "'0.1' holds no linear or convolution"),
        ({"where": []}, "where is empty"),
        ({"sigma_share": 0}, "sigma_share"),
        ({"prior": "laplace"}, "gaussian, mixture"),
        ({"prior_sigma": float("nan")}, "positive and finite"),
        ({"prior_wide_share": 1}, "between 0 and 1"),
    ],
)
def test_a_bad_option_changes_nothing(options, message):
    model = small()
    with pytest.raises(su.SegUncertaintyError, match=message):
        su.make_bayesian(model, **options)
    assert bayesian_spec(model) is None


def test_names_inside_a_wrapper_need_no_prefix():
    model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2))
    su.make_bayesian(nn.DataParallel(model), where="1")
    assert [key for key in model.state_dict() if key.endswith("_rho")] == ["1.weight_rho", "1.bias_rho"]


def test_unusable_models_and_records_are_explained():
    with pytest.raises(su.SegUncertaintyError, match="not a list"):
        su.kl_divergence([small()])
    with pytest.raises(su.SegUncertaintyError, match="make_bayesian"):
        su.kl_divergence(small())
    with pytest.raises(su.SegUncertaintyError, match="run the model once"):
        su.make_bayesian(nn.Sequential(nn.LazyConv2d(2, 1)))
    with pytest.raises(su.SegUncertaintyError, match="not in this network"):
        restore_bayesian(nn.Linear(1, 1), bayesian_spec(su.make_bayesian(small())))
    with pytest.raises(su.SegUncertaintyError, match="damaged"):
        restore_bayesian(small(), {"groups": [{"layers": ["1"]}]})
