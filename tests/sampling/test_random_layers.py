"""Which layers are sampled, and which stay as they are in eval mode."""

import pytest
import torch
import torch.nn.functional as F
import torchvision
from timm.layers import DropPath
from torch import nn

import seg_uncertainty as su
from seg_uncertainty.core.options.sampling import SamplingOptions
from seg_uncertainty.inference.sampled import SampledPredictor
from tests.sampling.support import Net, batch_norm, conv, evaluator, images, samples_of, small_net


def on_tokens(function, layer):
    def forward(net, x):
        return function(net.layer, x.flatten(2).transpose(1, 2)).transpose(1, 2).reshape(x.shape)

    return Net(forward, layer=layer)


def attention(net, x):
    tokens = x.flatten(2).transpose(1, 2)[:, None]
    mixed = F.scaled_dot_product_attention(tokens, tokens, tokens, dropout_p=0.5 if net.training else 0.0)
    return mixed[:, 0].transpose(1, 2).reshape(x.shape)


RANDOM_LAYERS = {
    "Dropout1d": lambda: Net(lambda net, x: net.layer(x.flatten(2)).view_as(x), layer=nn.Dropout1d()),
    "Dropout2d": nn.Dropout2d,
    "Dropout3d": lambda: Net(lambda net, x: net.layer(x[:, :, None])[:, :, 0], layer=nn.Dropout3d()),
    "AlphaDropout": nn.AlphaDropout,
    "FeatureAlphaDropout": nn.FeatureAlphaDropout,
    "DropPath": lambda: DropPath(0.5),
    "StochasticDepth": lambda: torchvision.ops.StochasticDepth(0.5, "row"),
    "functional": lambda: Net(lambda net, x: F.dropout(x, 0.5, net.training)),
    "always on": lambda: Net(lambda net, x: F.dropout(x, 0.5)),
    "noise": lambda: Net(lambda net, x: x + torch.randn_like(x) if net.training else x),
    "attention": lambda: Net(attention),
    "MultiheadAttention": lambda: on_tokens(
        lambda layer, x: layer(x, x, x, need_weights=False)[0],
        nn.MultiheadAttention(8, 2, 0.5, batch_first=True),
    ),
    "TransformerEncoderLayer": lambda: on_tokens(
        lambda layer, x: layer(x), nn.TransformerEncoderLayer(8, 2, 16, 0.3, batch_first=True)
    ),
    "sequence first": lambda: on_tokens(
        lambda layer, x: layer(x.transpose(0, 1)).transpose(0, 1), nn.TransformerEncoderLayer(8, 2, 16, 0.3)
    ),
}


@pytest.mark.parametrize("name", RANDOM_LAYERS)
def test_each_kind_of_randomness_is_sampled_recorded_and_repeatable(name):
    model, inputs = small_net(RANDOM_LAYERS[name]()), images(2)
    predictor = SampledPredictor(model, SamplingOptions(samples=8, size_multiple=1))
    samples = torch.cat(list(predictor.sample(inputs)))
    assert samples.var(dim=0).mean() > 1e-7  # rounding alone gives less than 1e-12
    layers = predictor.record()["members"][0]["random_layers"]
    assert layers and all(layer.startswith("3") and kind for layer, kind in layers.items())
    torch.manual_seed(123)
    torch.testing.assert_close(samples[:, 1:], samples_of(model, inputs[1:], samples=8, plan=False))


def test_transformer_dropout_is_not_skipped_by_the_fused_path():
    layer = nn.TransformerEncoderLayer(8, 2, 16, 0.3, batch_first=True)
    layer.self_attn.dropout = 0.0
    model = small_net(on_tokens(lambda layer, x: layer(x), layer))
    for plan in (True, False):
        assert evaluator(model, plan=plan).predict(images()).variance.min() > 0


def auxiliary_head():
    return Net(lambda net, x: {"out": net.main(x), "aux": net.aux(x)}, main=conv(3, 3), aux=small_net())


@pytest.mark.parametrize(
    "make", [lambda: small_net(nn.Identity()), lambda: small_net(nn.Dropout(0)), auxiliary_head]
)
def test_nothing_random_is_an_error_that_names_add_dropout(make):
    with pytest.raises(su.SegUncertaintyError, match="add_dropout"):
        evaluator(make()).predict(images())


def test_a_stock_unet_is_an_error_that_names_add_dropout():
    import segmentation_models_pytorch as smp

    with pytest.raises(su.SegUncertaintyError, match="add_dropout"):
        su.EpistemicEvaluator(smp.Unet("resnet18", encoder_weights=None, dropout=0.5)).predict(images())


def test_one_draw_is_an_error():
    with pytest.raises(su.SegUncertaintyError, match="one sample has no variance"):
        evaluator(small_net(), samples=1)


@pytest.mark.parametrize("plan", [True, False])
def test_batch_norm_uses_its_running_statistics_even_in_a_training_model(plan):
    model = small_net(nn.Dropout(1e-9)).append(batch_norm(3)).eval()
    expected = model(images()).softmax(1)
    torch.testing.assert_close(evaluator(model.train(), plan=plan).predict(images()).probs, expected)


def test_a_batch_of_one_through_deeplab():
    model = torchvision.models.segmentation.deeplabv3_mobilenet_v3_large(weights_backbone=None, num_classes=3)
    # Untrained, it gives little but this bias, which must not look like probabilities.
    nn.init.constant_(model.classifier[-1].bias, -1)
    state = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    assert su.EpistemicEvaluator(model, samples=2).predict(images()).probs.shape == (1, 3, 8, 12)
    assert all(torch.equal(tensor, state[name]) for name, tensor in model.state_dict().items())


@pytest.mark.parametrize("plan", [True, False])
def test_a_module_called_twice_gets_two_masks(plan):
    model = Net(lambda net, x: net.dropout(x) - net.dropout(x), dropout=nn.Dropout())
    samples = samples_of(model, torch.ones(1, 1, 64, 64), plan=plan)
    assert (samples[:, :, 1] != 0.5).float().mean() == pytest.approx(0.5, abs=0.02)


@pytest.mark.parametrize(
    "wrap", [torch.jit.script, nn.DataParallel, lambda model: torch.compile(model, backend="eager")]
)
@pytest.mark.filterwarnings("ignore")
def test_wrapped_networks_are_sampled(wrap):
    model = wrap(small_net())
    samples = samples_of(model, images())
    assert samples.var(dim=0).mean() > 1e-4
    assert torch.equal(samples, samples_of(model, images()))


@pytest.mark.filterwarnings("ignore:the network cannot be captured")
def test_compiled_parts_run_eagerly_and_are_compiled_again_afterwards():
    graphs = []
    model = nn.Sequential(Net(lambda net, x: net.inner(x), inner=small_net())).eval()
    expected = samples_of(model, images())
    model[0].compile(backend=lambda graph, inputs: graphs.append(graph) or graph)
    torch.testing.assert_close(samples_of(model, images()), expected)
    assert not graphs
    model(images())
    assert graphs


@pytest.mark.parametrize("plan", [True, False])
def test_a_dropout_on_a_branch_that_the_probe_did_not_take_is_sampled(plan):
    branching = Net(lambda net, x: net.dropout(x) if x.shape[2] > 100 else x, dropout=nn.Dropout())
    always = Net(lambda net, x: net.dropout(x), dropout=nn.Dropout())
    rest, tall = small_net(), images(size=(128, 4))
    found, expected = (
        evaluator(nn.Sequential(first, rest), plan=plan).predict(tall) for first in (branching, always)
    )
    torch.testing.assert_close(found.variance, expected.variance)


def by_mode(in_training, in_eval):
    def forward(net, x):
        logits = net.head(F.dropout(net.stem(x), 0.5, net.training))
        return in_training(logits) if net.training else in_eval(logits)

    return Net(forward, stem=conv(3, 8), head=conv(8, 3)).eval()


@pytest.mark.filterwarnings("error::seg_uncertainty.SegUncertaintyWarning")
def test_a_softmax_that_only_eval_mode_applies_is_not_applied_twice():
    model = by_mode(lambda y: y, lambda y: y.softmax(1))
    torch.testing.assert_close(
        SampledPredictor(model, SamplingOptions(size_multiple=1)).single_pass(images()), model(images())
    )


def test_training_mode_that_does_more_than_dropout_is_refused():
    with pytest.raises(su.SegUncertaintyError, match="training mode"):
        evaluator(by_mode(lambda y: y - y.mean((2, 3), keepdim=True), lambda y: y)).predict(images())


@pytest.mark.parametrize("plan", [True, False])
@pytest.mark.filterwarnings("ignore:the memory budget")
def test_a_faint_dropout_whose_first_axis_is_not_the_batch_does_not_depend_on_the_chunks(plan):
    def forward(net, x):
        return x + net.gain * net.dropout(x.movedim(2, 0)).movedim(0, 2)

    layer = Net(forward, dropout=nn.Dropout(), gain=nn.Parameter(torch.tensor(1e-6)))
    model = small_net(layer)
    sampler = evaluator(model, plan=plan)
    sampler.predict(images())
    layer.gain.data.fill_(1)
    expected = samples_of(model, images(), plan=False, memory_budget=1)
    torch.testing.assert_close(torch.cat(list(sampler.sample(images()))), expected)


def test_a_module_list_is_an_ensemble_unless_it_has_a_forward():
    class Stack(nn.ModuleList):
        forward = nn.Sequential.forward

    torch.testing.assert_close(samples_of(Stack(small_net()), images()), samples_of(small_net(), images()))
    members = [small_net(), small_net(seed=1)]
    assert torch.equal(samples_of(nn.ModuleList(members), images()), samples_of(members, images()))
