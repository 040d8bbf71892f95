"""Choosing the segmentation among a network's outputs."""

import warnings
from collections import namedtuple
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from PIL import Image

import seg_uncertainty as su
from tests.sampling.support import Net, conv, images, samples_of, small_net

pytestmark = pytest.mark.filterwarnings("error::seg_uncertainty.SegUncertaintyWarning")
Pair = namedtuple("Pair", "edges seg")


def ending_in(function):
    return Net(lambda net, x: function(net.inner(x)), inner=small_net())


@pytest.mark.parametrize("plan", [True, False])
@pytest.mark.parametrize(
    ("function", "key"),
    [
        (lambda y: (-y, y), 1),
        (lambda y: (y, -y), 0),
        (lambda y: [y.mean(), y[:, :1], y], -1),
        (lambda y: {"out": -y, "seg": y}, "seg"),
        (lambda y: {"edges": -y, "seg": y}, 1),
        (lambda y: {"1": y, "0": -y}, 1),
        (lambda y: Pair(-y, y), "seg"),
        (lambda y: y, 1),
        (lambda y: {"out": y, "aux": -y}, None),
        (lambda y: (y, y.mean((2, 3))), None),
        (lambda y: (y, y.argmax(1)), None),
        (lambda y: (y, y.mean((2, 3), keepdim=True)), None),
        (lambda y: [y, -y[..., ::2, ::2], -y[..., ::4, ::4]], None),
    ],
)
def test_the_chosen_or_known_output_is_sampled_without_a_word(function, key, plan):
    found = samples_of(ending_in(function), images(), output_key=key, plan=plan)
    torch.testing.assert_close(found, samples_of(ending_in(lambda y: y), images()))


def test_an_objects_attribute_can_be_chosen():
    found = samples_of(ending_in(lambda y: SimpleNamespace(seg=y)), images(), output_key="seg")
    torch.testing.assert_close(found, samples_of(ending_in(lambda y: y), images()))


def test_a_plan_chooses_from_what_a_single_call_returns():
    head = Net(lambda _, y: (-y, y))
    head.register_forward_hook(lambda *_: None)
    found = samples_of(
        Net(lambda net, x: net.head(net.inner(x)), inner=small_net(), head=head), images(), output_key=1
    )
    torch.testing.assert_close(found, samples_of(ending_in(lambda y: y), images()))


@pytest.mark.parametrize(
    "function", [lambda y: (y, -y), lambda y: [y, [y[:, :1, ::2, ::2]]], lambda y: {"out": [y, -y]}]
)
def test_several_maps_are_refused_until_one_is_chosen(function):
    with pytest.raises(su.SegUncertaintyError, match="--output-key"):
        samples_of(ending_in(function), images())
    found = samples_of(ending_in(function), images(), output_key=0)
    torch.testing.assert_close(found, samples_of(ending_in(lambda y: y), images()))


@pytest.mark.parametrize("key", [2, -3, "count", 1.5, True])
def test_a_key_that_names_no_output_is_refused(key):
    with pytest.raises(su.SegUncertaintyError, match=r"output.key"):
        samples_of(ending_in(lambda y: (y, y)), images(), output_key=key)


def test_the_commands_train_and_count_the_classes_of_the_chosen_output(tmp_path):
    for name, pixels in {
        "images": np.zeros((32, 32, 3)),
        "masks": np.arange(1024).reshape(32, 32) % 3,
    }.items():
        (tmp_path / name).mkdir()
        Image.fromarray(pixels.astype(np.uint8)).save(tmp_path / name / "a.png")
    model = Net(lambda net, x: (net.edges(x), net.inner(x)), edges=conv(3, 5), inner=small_net())
    data = {"images": tmp_path / "images", "normalization": "unit", "output_key": 1}
    with warnings.catch_warnings(action="ignore"):
        run = {
            "masks": tmp_path / "masks",
            "classes": 3,
            "steps": 1,
            "batch_size": 2,
            "out": tmp_path / "run",
        }
        trained = su.train(model=model, **data, **run).model
    assert torch.equal(trained.edges.weight, model.edges.weight)
    assert not torch.equal(trained.inner[4].bias, small_net()[4].bias)
    assert su.predict(model=model, **data, samples=2, out=tmp_path / "out").labels("a").max() < 3


def test_a_calibration_supplies_its_output_and_refuses_another(tmp_path):
    model, pictures = ending_in(lambda y: {"out": y, "aux": -y}), images()
    masks = torch.arange(pictures[:, 0].numel()).view_as(pictures[:, 0]) % 3
    with warnings.catch_warnings(action="ignore"):
        fitted = su.EpistemicEvaluator(model, samples=2, output_key="aux").calibrate([(pictures, masks)])
    fitted.save(tmp_path / "aux.safetensors")
    options = {"samples": 2, "calibration": su.load_calibration(tmp_path / "aux.safetensors")}
    chosen = su.EpistemicEvaluator(model, output_key="aux", **options).predict(pictures)
    taken = su.EpistemicEvaluator(model, **options).predict(pictures)
    assert chosen.error_probability.any() and torch.equal(taken.probs, chosen.probs)
    with pytest.raises(su.SegUncertaintyError, match=r"output_key=aux \(this run has out\)"):
        su.EpistemicEvaluator(model, output_key="out", **options).predict(pictures)
