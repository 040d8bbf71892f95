"""A GPU gives the CPU's maps."""

import warnings

import pytest
import torch
from torch import nn

import seg_uncertainty as su
from tests.sampling.support import assert_reduces, evaluator, images, samples_of, small_net

pytestmark = [pytest.mark.cuda, pytest.mark.filterwarnings("error:the network cannot be captured")]


@pytest.mark.parametrize("plan", [True, False])
@pytest.mark.parametrize("backend", ["einsum", "triton"])
def test_cuda_gives_the_cpus_maps_and_leaves_the_model_where_it_is(plan, backend):
    model, state = small_net(), torch.cuda.get_rng_state()
    found = evaluator(model, device="cuda", plan=plan, backend=backend).predict(images(2))
    assert found.probs.is_cuda and not model[0].weight.is_cuda
    assert torch.equal(torch.cuda.get_rng_state(), state)
    torch.testing.assert_close(
        found.probs.cpu(), evaluator(model).predict(images(2)).probs, atol=2e-3, rtol=0
    )


def test_cuda_waits_for_the_device_no_more_often_with_more_chunks():
    model, inputs = small_net(nn.Dropout()).cuda(), images().cuda()

    def waits(samples):
        sampler = evaluator(model, samples=samples, memory_budget="40kB")
        sampler.predict(inputs)
        torch.cuda.set_sync_debug_mode("warn")
        try:
            with warnings.catch_warnings(record=True, action="always") as caught:
                sampler.predict(inputs)
        finally:
            torch.cuda.set_sync_debug_mode("default")
        return sum("synchroniz" in str(warning.message) for warning in caught)

    assert waits(40) == waits(4)


def settled(name):
    """Random weights, with batch norm fitted so that the logits are neither flat nor huge."""
    torch.manual_seed(0)
    model = su.create_model(name, num_classes=5)
    for layer in model.modules():
        if isinstance(layer, nn.BatchNorm2d):
            layer.momentum = 1.0
    with torch.no_grad():
        model(images(2, (128, 128)))
    return model.eval()


@pytest.mark.parametrize("name", ["unet", "segnet", "segnet-basic", "fpn", "deeplabv3plus", "fcn_resnet50"])
def test_whole_networks_give_the_cpus_maps(name, monkeypatch):
    model, inputs = settled(name), images(size=(100, 140))
    options = {"size_multiple": 32, "draws": "stratified"}
    expected = evaluator(model, **options).predict(inputs)
    other_seed = evaluator(model, seed=1, **options).predict(inputs)
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    found = evaluator(model, device="cuda", **options).predict(inputs)
    # Rounding can change which pixel wins SegNet's pooling, so the yardstick is another seed's change.
    error, noise = ((p.probs.cpu() - expected.probs).abs().mean() for p in (found, other_seed))
    assert error < 0.05 * noise
    assert_reduces(found, samples_of(model, inputs, device="cuda", **options))


def test_running_out_of_memory_halves_the_chunk():
    model, inputs = small_net().cuda(), images(size=(512, 512))
    expected = evaluator(model, samples=64).predict(inputs)
    torch.cuda.empty_cache()
    allowed = torch.cuda.memory_reserved() + 2**28
    refusals = torch.cuda.memory_stats()["num_ooms"]
    torch.cuda.set_per_process_memory_fraction(allowed / torch.cuda.mem_get_info()[1])
    try:
        found = evaluator(model, samples=64, memory_budget="8GiB").predict(inputs)
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    assert torch.cuda.memory_stats()["num_ooms"] > refusals
    torch.testing.assert_close(found.probs, expected.probs, atol=1e-3, rtol=0)
