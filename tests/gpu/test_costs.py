"""What a call costs a GPU: uploads, launches and waits."""

import pytest
import torch
from torch import nn

import seg_uncertainty as su
from seg_uncertainty.calibration.calibration import apply_calibration
from seg_uncertainty.metrics.suite import MetricSuite
from tests.sampling.support import evaluator, images, sampled, small_net


def cost(gpu, job, *arguments):
    """Of a second call, since the first one probes the network."""
    job(*arguments)
    with gpu.counting() as counts:
        job(*arguments)
    return counts


NETWORKS = {
    "dropout": small_net,
    "bayesian": lambda: su.make_bayesian(small_net(nn.Identity())),
    "unet": lambda: su.create_model("unet", num_classes=3),
    "segnet-basic": lambda: su.create_model("segnet-basic", num_classes=3),
}


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[pytest.mark.slow] * ("net" in name)) for name in NETWORKS]
)
@pytest.mark.filterwarnings("error:the network cannot be captured")
def test_sixteen_images_take_the_launches_of_one(gpu, name):
    predictor, inputs = sampled(NETWORKS[name](), device="cuda"), images(16, (32, 32))
    assert predictor.batch_size(inputs[:1]) >= 16
    for job in (predictor.predict, predictor.single_pass):
        one, all_ = cost(gpu, job, inputs[:1]), cost(gpu, job, inputs)
        assert all_.launches <= 1.3 * one.launches
        assert all_.syncs == one.syncs == 1


@pytest.mark.parametrize("name", ["dropout", "bayesian"])
@pytest.mark.parametrize("options", [{}, {"plan": False, "draws": "stratified", "flips": "all"}])
def test_one_wait_for_any_number_of_samples(gpu, name, options):
    copies_of_labels = "flips" in options  # after the last sample, to look for classes that change sides
    for samples in (2, 12):
        predictor = sampled(NETWORKS[name](), device="cuda", samples=samples, memory_budget="40kB", **options)
        assert cost(gpu, predictor.predict, images()).syncs == 1 + copies_of_labels


def test_weights_are_uploaded_once_and_again_when_they_change(gpu):
    model = [small_net(nn.Identity(), seed=seed) for seed in range(2)]
    there, inputs = evaluator(model, device="cuda"), images().cuda()
    assert cost(gpu, there.predict, inputs).uploads == 0
    model[1][0].weight.detach().numpy()[3, 1, 2, 0] += 1
    torch.testing.assert_close(there.predict(inputs).probs.cpu(), evaluator(model).predict(inputs).probs)
    assert cost(gpu, there.predict, inputs).uploads == 0


def test_the_binding_of_weights_on_the_device_is_checked_there(gpu):
    model = small_net()
    predictor = sampled(model)
    predictor.predict(images())
    on_the_cpu = predictor.binding()
    model.cuda()
    assert predictor.binding() == on_the_cpu
    assert cost(gpu, predictor.binding).syncs == 1
    model[0].weight.data.neg_()
    assert predictor.binding() != on_the_cpu


@pytest.mark.slow
def test_a_calibration_is_applied_to_a_batch_at_once_and_without_waiting(gpu):
    inputs, there = images(16, (16, 16)), evaluator(small_net(), device="cuda")
    calibration = there.calibrate([(inputs, inputs.argmax(1))], risk=0.3)
    one, all_ = (cost(gpu, apply_calibration, calibration, there.predict(x)) for x in (inputs[:1], inputs))
    assert all_.launches <= 1.3 * one.launches and all_.syncs == 0


def test_metrics_stay_on_the_device_and_run_in_deterministic_mode(gpu):
    inputs, suites = images(2), {"cpu": MetricSuite(3), "cuda": MetricSuite(3)}
    torch.use_deterministic_algorithms(True)
    try:
        for device, suite in suites.items():
            prediction = evaluator(small_net(), device=device).predict(inputs)
            counts = cost(gpu, suite.update, prediction, inputs.argmax(1))
    finally:
        torch.use_deterministic_algorithms(False)
    assert counts.waited == {"upload": 1, "nonzero": 1}
    found, expected = (suite.compute() for suite in suites.values())
    assert found["reliability"]["pixels"] == expected["reliability"]["pixels"]
    for name in ("pixels", "miou", "nll", "ece"):
        assert found[name] == pytest.approx(expected[name], rel=1e-5)
    for ours, cpus in zip(found["classes"], expected["classes"], strict=True):
        assert ours["mean_variance"] == pytest.approx(cpus["mean_variance"], rel=1e-4)
