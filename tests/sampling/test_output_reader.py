"""Outputs of every form, inputs of every size, and the caller's state."""

import math
import warnings
from collections import OrderedDict
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import seg_uncertainty as su
from tests.sampling.support import Net, conv, evaluator, images, samples_of, small_net


def ending_in(function, classes=3):
    return Net(lambda net, x: function(net.inner(x)), inner=small_net(classes=classes))


@pytest.mark.parametrize(
    "function",
    [
        lambda y: {"aux": -y, "out": y},
        lambda y: SimpleNamespace(logits=y),
        lambda y: (y, y.mean()),
        lambda y: [y],
        lambda y: y.softmax(1),
        lambda y: y.log_softmax(1),
    ],
)
@pytest.mark.filterwarnings("ignore:the network cannot be captured")
def test_forms_of_output_give_the_same_samples(function):
    torch.testing.assert_close(
        samples_of(ending_in(function), images()), samples_of(ending_in(lambda y: y), images())
    )


@pytest.mark.parametrize("function", [lambda y: y, torch.sigmoid, lambda y: y[:, 0]])
def test_one_logit_is_two_classes(function):
    two = ending_in(lambda y: torch.cat([y * 0, y], 1), classes=1)
    torch.testing.assert_close(
        samples_of(ending_in(function, classes=1), images()), samples_of(two, images())
    )


@pytest.mark.parametrize(
    "function",
    [
        lambda y: y.softmax(1)[:, 1],
        lambda y: y.softmax(1)[:, 1:].sum(1, keepdim=True),
        lambda y: 1 - y[:, :1].sigmoid(),
        lambda y: (y[:, :1].sigmoid() + y[:, 1:2].sigmoid()) / 2,
        lambda y: F.pad(y[:, :1, 1:].sigmoid(), (0, 0, 1, 0)),
    ],
)
def test_one_probability_that_is_made_from_others_is_not_read_as_a_logit(function):
    logits = samples_of(ending_in(lambda y: torch.cat([y, y * 0], 1)), images())[:, 0].log()
    expected = function(logits[:, :3] - logits[:, 3:4]).reshape(4, 8, 12)
    torch.testing.assert_close(samples_of(ending_in(function), images())[:, 0, 1], expected)


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda y: y.movedim(1, -1), "classes last"),
        (lambda y: y.flatten(2), "flattened"),
        (lambda y: y.flatten(2).mT, "flattened"),
        (lambda y: y.flatten(2)[..., None], "flattened"),
        (lambda y: y[..., ::4, ::4].flatten(2), "flattened"),
        (lambda y: y.mT, "not a map"),
        (lambda y: (y[..., 0, :4], y), "3 queries"),
        (lambda y: {"logits": y[..., 0, :3], "pred_masks": y}, "3 queries"),
        (lambda y: {"class_queries_logits": y[..., 0, :4], "masks_queries_logits": y}, "3 queries"),
        (lambda y: y.softmax(1)[:, 1:], "do not sum to 1"),
        (lambda y: {"out": y, "log_variance": y}, r"must be \(B, 1"),
        (lambda y: {"out": y, "log_variance": y[:, 0]}, r"must be \(B, 1"),
    ],
)
def test_an_output_that_would_be_misread_is_refused(function, message):
    with pytest.raises(su.SegUncertaintyError, match=message):
        evaluator(ending_in(function)).predict(images())


@pytest.mark.parametrize(
    "function",
    [
        lambda y: y[..., 8:-8, 8:-8],
        lambda y: y[..., 16:-16, 16:-16],  # at 64 pixels, this looks like a stride of 2
        lambda y: y[..., 16:-16:4, 16:-16:4],
        lambda y: (y + torch.zeros(64, 64))[..., 10:-10, 10:-10],  # takes one size only
    ],
)
def test_an_output_that_leaves_out_a_border_is_refused(function):
    with pytest.raises(su.SegUncertaintyError, match="leaves out a border"):
        evaluator(ending_in(function)).predict(images(size=(64, 64)))


@pytest.mark.parametrize(
    "function", [lambda y: F.max_pool2d(y, 3, 8, 1, ceil_mode=True), lambda y: F.adaptive_avg_pool2d(y, 44)]
)
def test_an_output_that_covers_its_input_at_an_uneven_stride_is_stretched(function):
    inputs = images(size=(64, 64))
    stretched = ending_in(lambda y: F.interpolate(function(y), (64, 64), mode="bilinear"))
    torch.testing.assert_close(samples_of(ending_in(function), inputs), samples_of(stretched, inputs))


@pytest.mark.parametrize("table", [(38, 21), (63, 39), (300, 38)])
def test_a_detector_of_instances_is_refused(table):
    model = ending_in(lambda y: (y.new_zeros(len(y), *table), y[..., ::4, ::4]), classes=32)
    with pytest.raises(su.SegUncertaintyError, match="detects instances"):
        evaluator(model).predict(images(size=(32, 32)))


@pytest.mark.parametrize("function", [lambda y: y[:, 0, ::4, ::4], lambda y: y[..., ::4]])
def test_a_stride_without_a_class_axis_or_on_one_axis_is_no_fault(function):
    with warnings.catch_warnings(action="error", category=su.SegUncertaintyWarning):
        assert evaluator(ending_in(function)).predict(images()).labels.shape == (1, 8, 12)


def test_small_outputs_are_resized_as_logits():
    resized = ending_in(lambda y: F.interpolate(F.avg_pool2d(y, 4), scale_factor=4, mode="bilinear"))
    small = ending_in(lambda y: F.avg_pool2d(y, 4))
    torch.testing.assert_close(samples_of(small, images()), samples_of(resized, images()))


def test_overlapping_sigmoid_outputs_are_refused():
    with pytest.raises(su.SegUncertaintyError, match=r"do not sum to 1.*--multilabel"):
        evaluator(ending_in(torch.sigmoid)).predict(images())


@pytest.mark.parametrize(
    "function", [lambda y: y.clamp(0, 1), F.hardsigmoid, lambda y: F.relu6(y + 3).clip(0, 1)]
)
def test_one_clamped_channel_is_a_probability(function):
    two = samples_of(ending_in(lambda y: y, classes=1), images())[:, 0].log()
    found = samples_of(ending_in(function, classes=1), images())[:, 0, 1]
    torch.testing.assert_close(found, function(two[:, 1] - two[:, 0]))


@pytest.mark.parametrize("classes", [1, 3])
def test_an_output_that_cannot_leave_0_to_1_names_the_option(classes):
    model = ending_in(lambda y: (y.tanh() + 1) / 2, classes)
    with pytest.raises(su.SegUncertaintyError, match="--output probabilities"):
        samples_of(model, images())
    with warnings.catch_warnings(action="error", category=su.SegUncertaintyWarning):
        samples_of(model, images(), output="logits")
        samples_of(ending_in(lambda y: 0.5 + y / 10, classes), images())


def test_logits_that_happen_to_lie_between_0_and_1_stay_logits():
    def squeeze(y):
        return 0.5 + y / 100

    expected = samples_of(ending_in(squeeze, classes=1), images(), output="logits")
    assert torch.equal(samples_of(ending_in(squeeze, classes=1), images()), expected)


@pytest.mark.parametrize("size", [(1, 1), (5, 70), (33, 31)])
def test_any_size_is_padded_and_cropped_back(size):
    model = nn.Sequential(nn.Dropout2d(), conv(3, 3, 1), nn.PixelUnshuffle(16), nn.PixelShuffle(16))
    expected = samples_of(model[:2], images(size=size))
    torch.testing.assert_close(samples_of(model, images(size=size), size_multiple=32), expected)


def test_an_image_below_the_networks_minimum_is_padded():
    model = Net(
        lambda net, x: net.inner(x) + F.avg_pool2d(x, 100).mean((2, 3), keepdim=True), inner=small_net()
    )
    assert su.EpistemicEvaluator(model, samples=2).predict(images()).variance.shape == (1, 8, 12)


def test_wrong_channels_are_one_clear_error():
    with pytest.raises(su.SegUncertaintyError, match=r"fails on an input of shape \(1, 5, 8, 12\).*channels"):
        evaluator(small_net()).predict(images(channels=5))


@pytest.mark.parametrize("backend", ["einsum", "numba"])
@pytest.mark.parametrize("value", [math.inf, -math.inf, math.nan])
def test_logits_that_are_not_finite_name_the_image(backend, value):
    model = Net(lambda net, x: net.inner(x).masked_fill(x > 50, value), inner=small_net())
    inputs = images(3)
    inputs[2, 1, 3, 3] = 99
    with pytest.raises(su.SegUncertaintyError, match="image 2"):
        evaluator(model, backend=backend).predict(inputs)
    with pytest.raises(su.SegUncertaintyError, match="image 2"):
        samples_of(model, inputs)


@pytest.mark.filterwarnings("ignore:cpu has no")
def test_fp16_overflow_is_named():
    with pytest.raises(su.SegUncertaintyError, match=r"image 0.*fp16"):
        evaluator(small_net(), precision="fp16").predict(images() * 1e6)


def state_of(model):
    return (
        [(name, t.tolist(), t.stride(), t.data_ptr(), t.dtype) for name, t in model.state_dict().items()],
        [
            (m.training, list(m._forward_hooks), list(m._forward_pre_hooks), sorted(vars(m)))
            for m in model.modules()
        ],
        torch.get_rng_state().tolist(),
        torch.is_grad_enabled(),
        torch.get_num_threads(),
    )


def finish(sampler):
    sampler.predict(images())


def fail(sampler):
    with pytest.raises(su.SegUncertaintyError):
        sampler.predict(images(channels=5))


def abandon(sampler):
    iterator = sampler.sample(images())
    next(iterator)
    return iterator


@pytest.mark.parametrize("use", [finish, fail, abandon])
@pytest.mark.parametrize("plan", [True, False])
@pytest.mark.filterwarnings("ignore:the memory budget")
def test_the_model_and_the_global_state_are_untouched(use, plan):
    model = small_net(nn.Sequential(nn.Dropout(), nn.RReLU()))
    model[1].train()
    before = state_of(model)
    _alive = use(evaluator(model, plan=plan, memory_budget=1))
    assert state_of(model) == before


class FrozenConfig(OrderedDict):
    def update(self, *args, **kwargs):
        raise TypeError("frozen")


def test_a_frozen_config_keeps_its_entries():
    model = small_net()
    model.config = FrozenConfig(width=8)
    assert torch.equal(samples_of(model, images()), samples_of(small_net(), images()))
    assert model.config == {"width": 8}


def test_lazy_layers_work_once_their_weights_are_loaded():
    model = small_net()
    model[0] = nn.LazyConv2d(8, 3, padding=1)
    with pytest.raises(su.SegUncertaintyError, match=r"lazy.*0\.weight"):
        samples_of(model, images())
    model.load_state_dict(small_net().state_dict())
    torch.testing.assert_close(samples_of(model, images()), samples_of(small_net(), images()))
    torch.testing.assert_close(model(images()), small_net()(images()))


@pytest.mark.parametrize("plan", [True, False])
@pytest.mark.filterwarnings("ignore:the memory budget")
def test_a_random_layer_that_keeps_statistics_in_training_leaves_them(plan):
    def forward(net, x):
        if net.training:
            net.steps.add_(1)
        return F.dropout(x, 0.5, net.training)

    layer = Net(forward)
    layer.register_buffer("steps", torch.zeros(()))
    found = samples_of(small_net(layer), images(), plan=plan, memory_budget=1)
    torch.testing.assert_close(found, samples_of(small_net(), images()))
    assert layer.steps == 0


@pytest.mark.parametrize("context", [torch.inference_mode, torch.enable_grad, lambda: torch.autocast("cpu")])
def test_the_callers_modes_do_not_change_the_result(context):
    model = small_net()
    expected = evaluator(model).predict(images())
    with context():
        found = evaluator(model).predict(images().requires_grad_(torch.is_grad_enabled()))
    assert torch.equal(found.variance, expected.variance)
    assert not found.probs.requires_grad


@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16])
def test_models_of_other_dtypes_give_float32(dtype):
    found = evaluator(small_net().to(dtype)).predict(images())
    torch.testing.assert_close(found.probs, evaluator(small_net()).predict(images()).probs, atol=0.02, rtol=0)


@pytest.mark.parametrize("dtype", [torch.float64, torch.float16])
@pytest.mark.filterwarnings("ignore:cpu has no")
def test_a_precision_that_the_weights_cannot_take_is_refused(dtype):
    with pytest.raises(su.SegUncertaintyError, match=r"bf16.*model\.float"):
        evaluator(small_net().to(dtype), precision="bf16").predict(images())
