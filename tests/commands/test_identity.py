"""A result folder is resumed only with the network that began it."""

import hashlib
import json
import re
import sys
from pathlib import Path

import pytest
import torch

import seg_uncertainty as su
from seg_uncertainty.checkpoints.model_factory import call_factory, factory_code
from seg_uncertainty.pipeline import pipeline
from seg_uncertainty.pipeline.sources import sampled
from tests.commands.runs import Scene, network


@pytest.fixture
def scene(tmp_path):
    return Scene.make(tmp_path, count=1)


def after(monkeypatch, module, name, action):
    function = getattr(module, name)

    def call(*arguments, **keywords):
        result = function(*arguments, **keywords)
        action()
        return result

    monkeypatch.setattr(module, name, call)


def test_a_checkpoint_replaced_as_the_run_starts_is_not_taken_for_the_loaded_one(scene, monkeypatch, capsys):
    weights = scene.root / "weights.pt"
    loaded = hashlib.sha256(weights.read_bytes()).hexdigest()
    after(monkeypatch, sampled, "load_networks", lambda: torch.save(network(seed=1).state_dict(), weights))
    assert scene.run("predict") == 0
    assert scene.json("out/run.json")["checkpoint_sha256"] == [loaded]
    assert scene.run("predict") == 1
    assert "checkpoint changed" in capsys.readouterr().err


def test_nor_is_a_calibration(scene, monkeypatch):
    scene.add("second", 1)
    assert scene.run("calibrate", "fit") == 0
    loaded = hashlib.sha256((fit := scene.root / "fit").read_bytes()).hexdigest()
    after(monkeypatch, pipeline, "load_source", lambda: fit.write_text("another"))
    assert scene.run("predict", "out", "--calibration", fit) == 0
    assert scene.json("out/run.json")["identity"]["calibration"] == loaded


def test_nor_are_other_weights_of_the_same_file(scene, capsys):
    torch.save(
        {"model": network().state_dict(), "ema": network(seed=1).state_dict()}, scene.root / "weights.pt"
    )
    assert scene.run("predict") == 0
    assert scene.run("predict", "out", "--weights-key", "ema") == 1
    assert 'weights_key was null, now "ema"' in capsys.readouterr().err


SOURCES = {
    "nets.py": "from my_parts import layers\nimport json\ndef build():\n    return layers.Net(3, 3, 1)\n",
    "my_parts/layers.py": """
import torch
from .more.rate import RATE
class Net(torch.nn.Conv2d):
    def forward(self, x):
        from my_parts.late import finish
        return finish(torch.nn.functional.dropout(super().forward(x), RATE, self.training))
""",
    "my_parts/more/rate.py": "RATE = 0.5\n",
    "my_parts/late.py": "def finish(x):\n    return x\n",
    "my_parts/unused.py": "",
}


@pytest.fixture
def project(scene, monkeypatch):
    monkeypatch.chdir(scene.root)
    monkeypatch.setattr(sys, "path", list(sys.path))
    for name, source in SOURCES.items():
        Path(name).parent.mkdir(exist_ok=True)
        Path(name).write_text(source)
    torch.save(torch.nn.Conv2d(3, 3, 1).state_dict(), "weights.pt")
    yield
    forget_project()


def forget_project():
    for name in [name for name in sys.modules if name.startswith("my_parts")]:
        del sys.modules[name]


def append(name, line):
    Path(name).write_text(f"{SOURCES[name]}\n{line}\n")


@pytest.mark.parametrize("name", SOURCES)
def test_the_checksum_follows_the_code_that_a_factory_imports(project, name):
    def checksum():
        forget_project()
        return factory_code(call_factory("nets.py:build", {}), "nets.py:build")

    before = checksum()
    append(name, "# only a comment")
    assert checksum() == before
    append(name, "more = 1")
    assert (checksum() == before) == ("unused" in name)


def test_edited_code_is_not_resumed_but_a_folder_that_recorded_none_is(project, scene, capsys):
    def predict():
        return scene.run("predict", "out", "--model-factory", "nets.py:build")

    assert predict() == predict() == 0
    append("my_parts/more/rate.py", "RATE = 0.25")
    assert predict() == 1
    assert re.search(r"(?s)restart Python.*the network's code changed", capsys.readouterr().err)
    run = scene.json("out/run.json")
    del run["code"]
    Path("out/run.json").write_text(json.dumps(run))
    assert predict() == 0 and "resuming" in capsys.readouterr().err


def test_nor_is_a_training_run(project):
    options = {"images": "images", "masks": "masks", "classes": 3, "ignore": 255, "steps": 1, "crop": 8}
    options |= {"model_factory": "nets.py:build", "out": "run"}
    su.train(**options)
    append("nets.py", "more = 1")
    with pytest.raises(su.SegUncertaintyError, match="code_checksum changed"):
        su.train(**options)
    record = json.loads(Path("run/train.json").read_text())
    del record["code_checksum"], record["identity"]["resize"]
    record["format_version"] = 1
    Path("run/train.json").write_text(json.dumps(record))
    su.train(**options)
    with pytest.raises(su.SegUncertaintyError, match="resize was null"):
        su.train(**options, resize=8)
