"""Under the stand-in, each public way in gives the CPU's results, and does its work on the device."""

import json

import numpy as np
import pytest
import torch
from PIL import Image
from torch import nn

import seg_uncertainty as su
from seg_uncertainty.cli import main
from tests.sampling.support import evaluator, images, small_net

FIELDS = ("probs", "class_variance", "variance", "entropy", "mutual_information", "confidence")


def assert_same_maps(found, expected, fields=FIELDS, atol=1e-5):
    for name in fields:
        assert getattr(found, name).is_cuda, name
        torch.testing.assert_close(
            getattr(found, name).cpu(), getattr(expected, name), atol=atol, rtol=0, equal_nan=True
        )


def assert_same_scores(found, expected):
    for name in ("pixels", "miou", "nll", "brier", "ece"):
        assert found[name] == pytest.approx(expected[name], abs=1e-3), name
    for name, scores in expected["error_detection"].items():
        assert found["error_detection"][name]["auroc"] == pytest.approx(scores["auroc"], abs=5e-3), name


@pytest.mark.parametrize(
    "options", [{}, {"plan": False}, {"flips": "all"}, {"draws": "stratified"}, {"tile": 16, "overlap": 4}]
)
def test_predict(gpu, options):
    model, inputs = small_net(), images(2, (20, 30))
    inputs[0, :, :3, :3] = torch.nan
    found = evaluator(model, device="cuda", **options).predict(inputs)
    assert_same_maps(found, evaluator(model, **options).predict(inputs))
    assert model[0].weight.is_cpu


def test_a_bayesian_network_that_lives_on_the_device(gpu):
    model = su.make_bayesian(small_net(nn.Identity()), sigma_share=0.3)
    expected, state = evaluator(model).predict(images(2)), torch.cuda.get_rng_state()
    assert_same_maps(evaluator(model.cuda()).predict(images(2).cuda()), expected)
    assert torch.equal(torch.cuda.get_rng_state(), state)


@pytest.mark.slow
def test_calibrate_and_evaluate(gpu):
    model, inputs = small_net(), images(4, (16, 16))
    loader = [(inputs, inputs.argmax(1))]
    fitted = {
        device: evaluator(model, device=device).calibrate(loader, risk=0.4) for device in ("cpu", "cuda")
    }
    assert fitted["cuda"].temperature == pytest.approx(fitted["cpu"].temperature, rel=1e-3)
    here, there = (evaluator(model, device=device, calibration=fitted["cuda"]) for device in fitted)
    assert_same_maps(there.predict(inputs), here.predict(inputs), ("calibrated_probs", "error_probability"))
    assert_same_scores(there.evaluate(loader), here.evaluate(loader))


@pytest.fixture
def run(tmp_path):
    """Runs a command on three small pictures, whose class is their brightest channel."""
    generator = np.random.default_rng(0)
    for name in "abc":
        pixels = generator.integers(0, 256, (10, 12, 3), dtype=np.uint8).repeat(4, 0).repeat(4, 1)
        for folder, values in (("images", pixels), ("masks", pixels.argmax(-1).astype(np.uint8))):
            (tmp_path / folder).mkdir(exist_ok=True)
            Image.fromarray(values).save(tmp_path / folder / f"{name}.png")

    def command(name, device, out, *more):
        masks = [] if name == "predict" else ["--masks", tmp_path / "masks"]
        words = [name, "--images", tmp_path / "images", *masks, "--device", device, "--out", tmp_path / out]
        assert main([str(word) for word in (*words, *more)]) == 0
        return tmp_path / out

    return command


def assert_same_folders(found, expected):
    for name in "abc":
        with (
            np.load(found / "maps" / f"{name}.npz") as ours,
            np.load(expected / "maps" / f"{name}.npz") as cpus,
        ):
            assert list(ours) == list(cpus)
            for key in cpus:
                np.testing.assert_allclose(ours[key], cpus[key], rtol=2e-3, atol=1e-4, err_msg=key)


def network():
    return small_net()


@pytest.mark.slow
def test_the_commands_with_a_small_network(gpu, run, tmp_path):
    torch.save(network().state_dict(), tmp_path / "weights.pt")
    source = ["--checkpoint", tmp_path / "weights.pt", "--model-factory", f"{__name__}:network"]
    source += ["--normalization", "unit", "--classes", 3, "--samples", 4]
    source += ["--calibration", run("calibrate", "cuda", "calibration.safetensors", *source)]
    for name, more in (("whole", []), ("tiled", ["--tile", 32])):
        expected = run("predict", "cpu", f"{name}-cpu", *source, *more)
        with gpu.counting() as counts:
            assert_same_folders(run("predict", "cuda", name, *source, *more), expected)
        assert counts.launched["convolution"]


@pytest.mark.slow
def test_a_unet_trains_and_is_evaluated(gpu, run):
    recipe = ["--classes", 3, "--steps", 2, "--batch-size", 2, "--crop", 64, "--workers", 0]
    with gpu.counting() as counts:
        folder = run("train", "cuda", "run", *recipe, "--precision", "fp32", "--no-pretrained")
    assert counts.launched["convolution_backward"]
    source = ["--checkpoint", folder / "model.safetensors", "--samples", 4]
    found, expected = (run("evaluate", device, device, *source) for device in ("cuda", "cpu"))
    assert_same_folders(found, expected)
    assert_same_scores(*(json.loads((out / "metrics.json").read_text()) for out in (found, expected)))
