"""A result folder is resumed only with the network that began it."""

import hashlib

import pytest
import torch

from seg_uncertainty.workflows import pipeline, sources
from tests.workflows.runs import Scene, network


@pytest.fixture
def scene(tmp_path):
    return Scene.make(tmp_path, count=1)


def after(monkeypatch, module, name, action):
    function = getattr(module, name)

    def call(*arguments):
        result = function(*arguments)
        action()
        return result

    monkeypatch.setattr(module, name, call)


def test_a_checkpoint_replaced_as_the_run_starts_is_not_taken_for_the_loaded_one(scene, monkeypatch, capsys):
    weights = scene.root / "weights.pt"
    loaded = hashlib.sha256(weights.read_bytes()).hexdigest()
    after(monkeypatch, sources, "load_networks", lambda: torch.save(network(seed=1).state_dict(), weights))
    assert scene.run("predict") == 0
    assert scene.json("out/run.json")["checkpoint_sha256"] == [loaded]
    assert scene.run("predict") == 1
    assert "checkpoint changed" in capsys.readouterr().err


def test_nor_is_a_calibration(scene, monkeypatch):
    scene.add("second", 1)
    assert scene.run("calibrate", "fit") == 0
    loaded = hashlib.sha256((fit := scene.root / "fit").read_bytes()).hexdigest()
    after(monkeypatch, pipeline, "sampled_source", lambda: fit.write_text("another"))
    assert scene.run("predict", "out", "--calibration", fit) == 0
    assert scene.json("out/run.json")["identity"]["calibration"] == loaded


def test_nor_are_other_weights_of_the_same_file(scene, capsys):
    torch.save(
        {"model": network().state_dict(), "ema": network(seed=1).state_dict()}, scene.root / "weights.pt"
    )
    assert scene.run("predict") == 0
    assert scene.run("predict", "out", "--weights-key", "ema") == 1
    assert 'weights_key was null, now "ema"' in capsys.readouterr().err
