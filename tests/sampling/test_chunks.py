"""Budgets, running out of memory and precision change the route, and not the result."""

import warnings

import pytest
import torch

import seg_uncertainty as su
from seg_uncertainty.inference import sampled as predictor
from seg_uncertainty.inference.member import Member
from tests.sampling.support import Net, assert_reduces, evaluator, images, samples_of, small_net


@pytest.mark.parametrize("budget", [None, 1, "40kB", "1MiB"])
@pytest.mark.parametrize("backend", ["einsum", "numba"])
@pytest.mark.filterwarnings("ignore:the memory budget")
def test_every_map_equals_float64_over_the_samples_at_any_budget(budget, backend):
    model, inputs = small_net(), images(2)
    prediction = evaluator(model, samples=11, memory_budget=budget, backend=backend).predict(inputs)
    samples = samples_of(model, inputs, samples=11, plan=False)
    assert_reduces(prediction, samples)
    assert torch.equal(prediction.labels, samples.double().mean(0).argmax(1))


def batches_seen(model):
    seen = []
    model[-1].register_forward_pre_hook(lambda module, inputs: seen.append(len(inputs[0])))
    return seen


def test_a_budget_too_small_for_one_sample_warns_and_runs_singly():
    model = small_net()
    sampler, seen = evaluator(model, memory_budget=100), batches_seen(model)
    with pytest.warns(su.SegUncertaintyWarning, match="one at a time"):
        sampler.predict(images())
    assert seen[-4:] == [1, 1, 1, 1]


@pytest.mark.parametrize("plan", [True, False])
def test_running_out_of_memory_halves_the_chunk(plan):
    model = small_net()
    expected, seen = evaluator(model, samples=16).predict(images()), batches_seen(model)

    def small_device(module, inputs):
        if len(inputs[0]) > 5:
            raise torch.OutOfMemoryError("CUDA out of memory")

    model[-1].register_forward_pre_hook(small_device)
    found = evaluator(model, samples=16, plan=plan).predict(images())
    assert seen[-6:] == [16, 8, 4, 4, 4, 4]
    torch.testing.assert_close(found.class_variance, expected.class_variance, atol=1e-7, rtol=0)


def test_running_out_of_memory_on_one_sample_is_raised():
    model = small_net()

    def full(module, inputs):
        if inputs[0].shape[-1] > 64:
            raise torch.OutOfMemoryError("CUDA out of memory")

    model[-1].register_forward_pre_hook(full)
    with pytest.raises(torch.OutOfMemoryError):
        evaluator(model).predict(images(size=(8, 100)))


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
@pytest.mark.filterwarnings("ignore:cpu has no")
def test_reduced_precision_moves_the_maps_a_little_and_keeps_float32(precision):
    model, inputs = su.create_model("unet", num_classes=3).eval(), images(size=(32, 32))
    exact, reduced = evaluator(model).predict(inputs), evaluator(model, precision=precision).predict(inputs)
    assert 0 < (exact.probs - reduced.probs).abs().max() < 0.02
    assert_reduces(reduced, samples_of(model, inputs, precision=precision))


def test_bf16_without_the_hardware_warns_and_is_never_the_default(monkeypatch):
    monkeypatch.setattr(predictor, "computes_natively", lambda device, dtype: dtype == torch.float32)
    with warnings.catch_warnings(action="error"):
        evaluator(small_net())
    with pytest.warns(su.SegUncertaintyWarning, match="no bf16"):
        evaluator(small_net(), precision="bf16")


@pytest.mark.parametrize(
    "options",
    [
        {"precision": "half"},
        {"samples": 2.5},
        {"samples": 10**9},
        {"draws": "x"},
        {"backend": "x"},
        {"flips": "x"},
        {"plan": "perhaps"},
        {"device": "nowhere"},
    ],
)
def test_a_bad_option_is_named(options):
    with pytest.raises(su.SegUncertaintyError, match=next(iter(options))):
        evaluator(small_net(), **options)


def test_a_model_on_an_unsupported_device_is_refused():
    with pytest.raises(su.SegUncertaintyError, match="device='cpu'"):
        evaluator(small_net().to("meta"))


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def test_the_copy_on_another_device_follows_the_model(device, monkeypatch):
    if device == "cpu":
        monkeypatch.setattr(Member, "device", torch.device("meta"))
    model = small_net().append(Net(lambda net, x: x * net.gain))
    model[-1].register_buffer("gain", torch.ones(()), persistent=False)
    sampler = evaluator(model, device=device)
    with torch.inference_mode():
        sampler.predict(images())
    model[0].weight.data.neg_()
    model[-1].gain.data.fill_(3)
    found = sampler.predict(images()).probs.cpu()
    monkeypatch.undo()
    torch.testing.assert_close(found, evaluator(model).predict(images()).probs, atol=5e-3, rtol=0)
