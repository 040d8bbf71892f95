"""Images that share a pass get the maps that each gets alone."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torchvision.ops import StochasticDepth

import seg_uncertainty as su
from seg_uncertainty.core.prediction import tensors_of
from seg_uncertainty.sampling import chunk_sizes
from tests.sampling.support import Net, assert_reduces, conv, evaluator, images, sampled, small_net


def with_skip():
    def forward(net, x):
        skip = net.first(x).relu()
        deep = F.interpolate(net.drop(F.max_pool2d(skip, 2)), scale_factor=2)
        ramp = torch.arange(x.shape[-1]).view(1, 1, 1, -1) / 10
        return net.last(torch.cat([deep, skip], 1)) * ramp + x

    return Net(forward, first=conv(3, 4), drop=nn.Dropout(0.3), last=conv(8, 3))


def with_noise():
    def forward(net, x):
        logits = net.inner(x)
        return {"out": logits, "log_variance": logits[:, :1]}

    return Net(forward, inner=small_net())


def before(change):
    return Net(lambda net, x: net.inner(change(x)), inner=small_net())


def in_windows(net, x):
    """Window by window along the batch axis. The probe sees only one."""
    windows = x.split(64, dim=-1)
    return torch.cat(net.inner(torch.cat(windows)).chunk(len(windows)), dim=-1)


def up_to_two(x):
    assert len(x) <= 2
    return x


BATCHED = {
    "element": small_net,
    "channel": lambda: small_net(nn.Dropout2d(0.3)),
    "alpha": lambda: small_net(nn.AlphaDropout(0.3)),
    "in place": lambda: small_net(nn.Dropout(0.3, inplace=True)),
    "skip": with_skip,
    "noise": with_noise,
    "bayesian": lambda: su.make_bayesian(small_net(), "4", sigma_share=0.3),
    "ensemble": lambda: [small_net(nn.Identity(), seed=seed) for seed in range(2)],
}
ALONE = {
    "a mean over the batch": lambda: before(lambda x: x - x.mean()),
    "a maximum over the batch": lambda: before(lambda x: x / x.max()),
    "batch statistics": lambda: small_net().insert(1, nn.BatchNorm2d(8, track_running_stats=False)),
    "a branch on the values": lambda: before(lambda x: x / 50 if x.max() > 50 else x),
    "a branch through NumPy": lambda: before(lambda x: x / 50 if x.numpy().max() > 50 else x),
    "rare stochastic depth": lambda: small_net(StochasticDepth(0.02, "row")),
    "noise for each pixel": lambda: small_net(Net(lambda net, x: x + 1e-6 * torch.randn_like(x))),
    "windows": lambda: Net(in_windows, inner=small_net()),
    "a limit on the batch": lambda: small_net(nn.Identity()).append(Net(lambda net, x: up_to_two(x))),
}


def assert_each_as_alone(predictor, inputs):
    together, passes = predictor.predict(inputs), predictor.single_pass(inputs)
    for index, image in enumerate(inputs.split(1)):
        for name, alone in tensors_of(predictor.predict(image)).items():
            found = getattr(together, name)
            assert found.is_contiguous(), name
            if name != "labels":
                torch.testing.assert_close(found[index], alone[0], atol=1e-5, rtol=1e-5, msg=name)
        torch.testing.assert_close(passes[index], predictor.single_pass(image)[0], atol=1e-5, rtol=0)


@pytest.mark.parametrize("options", [{}, {"plan": False, "draws": "stratified", "flips": "horizontal"}])
@pytest.mark.parametrize("name", BATCHED)
@pytest.mark.filterwarnings("error:the network cannot be captured")
def test_images_share_passes(name, options):
    predictor, inputs = sampled(BATCHED[name](), size_multiple=4, **options), images(3, (10, 12))
    assert_each_as_alone(predictor, inputs)
    assert predictor.batch_size(inputs[:1]) > 3
    assert_reduces(predictor.predict(inputs), torch.cat(list(predictor.sample(inputs))))


@pytest.mark.parametrize("plan", [True, False])
@pytest.mark.parametrize("name", ALONE)
@pytest.mark.filterwarnings("ignore:the network cannot be captured")
def test_a_network_that_would_mix_images_takes_them_singly(name, plan):
    inputs = images(3, (4, 128)) * torch.tensor([1, 30, 2]).view(3, 1, 1, 1)
    # One sample of each flip, so that only the images are batched.
    predictor = sampled(ALONE[name](), plan=plan, samples=1, flips="horizontal")
    assert_each_as_alone(predictor, inputs)
    assert predictor.batch_size(inputs[:1]) == 1


@pytest.mark.parametrize("backend", ["einsum", "numba"])
def test_large_batches_through_the_fused_kernels(backend):
    predictor, inputs = sampled(with_skip(), backend=backend), images(3, (128, 128))
    assert predictor.batch_size(inputs[:1]) >= 3
    assert_each_as_alone(predictor, inputs)


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
@pytest.mark.filterwarnings("ignore:cpu has no")
def test_a_batch_on_each_device_and_precision(device, precision):
    model, inputs = with_skip(), images(5, (32, 32))
    predictor, alone = sampled(model, device=device, precision=precision), sampled(model)
    found = predictor.predict(inputs).probs.cpu()
    assert predictor.batch_size(inputs[:1]) >= 5
    expected = torch.cat([alone.predict(image).probs for image in inputs.split(1)])
    assert (found - expected).abs().mean() < 2e-3


def test_only_a_network_that_unpools_is_checked_on_further_inputs():
    def tries(model):
        predictor, seen = sampled(model), []
        predictor.predict(images())
        passed = predictor.networks[0].loop.holds(lambda x: seen.append(x) or len(seen) == 2, images())
        return passed, len({tuple(x.flatten().tolist()) for x in seen})

    assert tries(small_net()) == (False, 1)
    assert tries(before(lambda x: F.max_unpool2d(*F.max_pool2d(x, 2, return_indices=True), 2))) == (True, 2)


def rows_seen(model):
    seen = []
    model[-1].register_forward_pre_hook(lambda module, inputs: seen.append(len(inputs[0])))
    return seen


def test_a_batch_is_split_by_the_budget_and_samples_come_first():
    model, inputs = small_net(), images(7)
    seen = rows_seen(model)
    predictor = sampled(model, memory_budget="200kB")
    size = predictor.batch_size(inputs[:1])
    seen.clear()
    predictor.predict(inputs)
    assert 1 < size < 7 and seen == [4 * len(group) for group in inputs.split(size)]
    assert_each_as_alone(predictor, inputs)
    assert sampled(model, memory_budget="200kB", samples=40).batch_size(inputs[:1]) == 1
    assert sampled(model).batch_size(images(size=(352, 480))) == 1


@pytest.mark.parametrize("call", ["predict", "single_pass", "sample"])
@pytest.mark.parametrize("budget", [None, "200kB"])
def test_the_image_with_bad_logits_is_named(call, budget):
    inputs = images(7)
    inputs[5, 0, 0, 0] = torch.inf
    with pytest.raises(su.SegUncertaintyError, match="image 5"):
        list(getattr(sampled(small_net(), memory_budget=budget), call)(inputs))


def limited(model, error):
    """Raises `error` for more rows than the list that it returns holds."""
    limit = [1000]

    def check(module, inputs):
        if len(inputs[0]) > limit[0] and inputs[0].shape[-1] > 64:
            raise error

    model[-1].register_forward_pre_hook(check)
    return limit


NO_ENGINE = RuntimeError("GET was unable to find an engine to execute this computation")


@pytest.mark.parametrize("error", [torch.OutOfMemoryError("CUDA out of memory"), NO_ENGINE])
@pytest.mark.parametrize("plan", [True, False])
@pytest.mark.filterwarnings("error")
def test_chunks_shrink_in_a_shortage_and_grow_back_after_it(error, plan):
    model, inputs = small_net(), images(6, (4, 80))
    expected = evaluator(model).predict(inputs)
    seen, limit = rows_seen(model), limited(model, error)
    predictor, limit[0] = sampled(model, plan=plan), 2
    torch.testing.assert_close(predictor.predict(inputs).probs, expected.probs)
    limit[0] = 1000
    for _ in range(15):
        predictor.predict(inputs)
    assert seen[-1] == 4 * 6


def test_a_lasting_shortage_is_seldom_tried_again():
    model, inputs = small_net(), images(size=(4, 80))
    seen, limit = rows_seen(model), limited(model, torch.OutOfMemoryError("CUDA out of memory"))
    predictor, limit[0] = sampled(model), 2
    for _ in range(40):
        predictor.predict(inputs)
    assert 2 <= seen.count(4) <= 5


def test_a_missing_engine_for_one_sample_is_reported_in_cudnns_words():
    model = small_net()
    limited(model, NO_ENGINE)[0] = 0
    with pytest.raises(su.SegUncertaintyError, match=r"unable to find an engine.*memory"):
        sampled(model).predict(images(2, (4, 80)))


def test_no_tensor_passes_the_limit_on_elements(gpu, monkeypatch):
    monkeypatch.setattr(chunk_sizes, "MAX_ELEMENTS", 20_000)
    predictor, inputs = sampled(small_net(), device="cuda", samples=16), images(2, (16, 16))
    predictor.predict(inputs)
    with gpu.counting() as counts:
        predictor.predict(inputs)
    assert 10_000 < counts.largest <= 20_000
