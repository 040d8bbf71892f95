"""What the network is fed: channels from several files, scaled as its encoder expects."""

import json

import numpy as np
import pytest

import seg_uncertainty as su
from seg_uncertainty.core.errors import SegUncertaintyWarning
from seg_uncertainty.core.normalization import PRESETS, Normalization
from seg_uncertainty.training import network
from seg_uncertainty.training.history import History
from seg_uncertainty.training.train import train_network
from tests.data.test_channel_files import write_cases
from tests.training import toy
from tests.training.test_resuming import assert_same_run, disturbed, interrupt

HALVES = Normalization((0.5,) * 3, (0.5,) * 3)


@pytest.fixture(autouse=True)
def no_curve(monkeypatch):
    monkeypatch.setattr(History, "write_curve", lambda *_: None)


@pytest.fixture
def no_download(monkeypatch):
    create = network.create_model
    monkeypatch.setattr(network, "create_model", lambda name, **o: create(name, **o | {"pretrained": False}))


def one_channel(num_classes):
    return toy.network(num_classes, 1)


def test_channel_files_are_trained_on_together(tmp_path):
    truth = write_cases(tmp_path, ".png")
    train_network(toy.settings(tmp_path, classes="2"))
    mean = su.load_checkpoint(tmp_path / "run", model=toy.network(2, 2)).normalization.mean
    np.testing.assert_allclose(mean, [(truth == label).mean() * 200 / 255 for label in (0, 1)])


def test_a_network_of_one_channel_gets_the_first_file(tmp_path):
    write_cases(tmp_path, ".png")
    with pytest.warns(SegUncertaintyWarning, match="a_0001.png, b_0001.png"):
        train_network(toy.settings(tmp_path, classes="2", model_factory=f"{__name__}:one_channel"))
    assert su.load_checkpoint(tmp_path / "run", model=one_channel(2)).in_channels == 1


def test_a_run_that_began_on_first_channels_resumes_on_them(tmp_path):
    write_cases(tmp_path, ".png")
    for path in (tmp_path / "images").glob("*_0001.png"):
        path.unlink()
    train_network(toy.settings(tmp_path, classes="2", save_every=2, out=tmp_path / "whole"))
    disturbed(run := toy.settings(tmp_path, classes="2", save_every=2), 3, interrupt, KeyboardInterrupt)
    write_cases(tmp_path, ".png")
    with pytest.warns(SegUncertaintyWarning, match="left out"):
        train_network(run)
    assert_same_run(tmp_path / "whole", tmp_path / "run")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model", "encoder", "expected"),
    [
        ("unet", "tu-resnet18", PRESETS["imagenet"]),
        ("unet", "tu-tf_mobilenetv3_small_minimal_100", HALVES),
        ("unet", "resnet18", HALVES),
        ("lraspp_mobilenet_v3_large", None, PRESETS["imagenet"]),
    ],
)
def test_the_encoder_is_fed_as_in_its_pretraining(
    tmp_path, monkeypatch, no_download, model, encoder, expected
):
    (config := tmp_path / "config.json").write_text(json.dumps(HALVES.to_json()))
    monkeypatch.setattr("segmentation_models_pytorch.encoders.hf_hub_download", lambda *_, **__: config)
    run = toy.settings(tmp_path, model_factory=None, model=model, encoder=encoder)
    assert network.starting_network(run, None, "abc", 3).pretrained == expected


@pytest.mark.slow
def test_a_run_that_began_with_imagenets_normalisation_keeps_it(tmp_path, no_download):
    toy.write_pairs(tmp_path)
    recipe = {"model_factory": None, "encoder": "tu-tf_mobilenetv3_small_minimal_100", "crop": (64,)}
    run = toy.settings(tmp_path, **recipe, steps=2, save_every=1, learning_rate=1e-4)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(network, "_pretraining", lambda *_: PRESETS["imagenet"])
        disturbed(run, 2, interrupt, KeyboardInterrupt)
    train_network(run)
    assert su.load_checkpoint(tmp_path / "run").normalization == PRESETS["imagenet"]
    train_network(toy.settings(tmp_path, **recipe, steps=1, overwrite=True))
    assert su.load_checkpoint(tmp_path / "run").normalization == HALVES
