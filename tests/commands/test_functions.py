"""Each command's function does what the command does."""

import copy
import inspect

import numpy as np
import pytest
import torch
from PIL import Image

import seg_uncertainty as su
from seg_uncertainty.cli import COMMANDS
from tests.commands.runs import Scene, network
from tests.training.toy import write_pairs

pytestmark = pytest.mark.filterwarnings("error::seg_uncertainty.SegUncertaintyWarning")


@pytest.fixture
def scene(tmp_path):
    return Scene.make(tmp_path, count=2)


def keywords(scene, out, **more):
    data = {"images": scene.root / "images", "masks": str(scene.root / "masks"), "out": scene.root / out}
    return data | {"normalization": "unit", "classes": 3, "ignore": 255, "samples": 4, "device": "cpu"} | more


@pytest.mark.parametrize("name", sorted(COMMANDS.keys() - {"demo"}))
def test_the_keywords_are_the_flags_with_their_defaults_and_help(name):
    function = getattr(su, name.replace("-", "_"))
    parameters, flags = inspect.signature(function).parameters, COMMANDS[name].options.model_fields
    assert parameters.keys() == flags.keys()
    for flag, field in flags.items():
        assert parameters[flag].default in (field.default, inspect.Parameter.empty)
        assert f"\n    {flag}: {field.description[:20]}" in function.__doc__


def test_evaluate_writes_the_folder_that_the_command_writes(scene):
    flags = ["--flips", "--tile", 16, 24, "--map", "entropy", "--limits", 0, 0.5, "--seed", 2**63]
    assert scene.run("evaluate", "command", *flags) == 0
    options = {"flips": True, "tile": (16, 24), "map": "entropy", "limits": [0, 0.5], "seed": 2**63}
    stored = {"checkpoint": scene.root / "weights.pt", "model_factory": "tests.commands.runs:network"}
    results = su.evaluate(**keywords(scene, "function", **options, **stored))
    scene.assert_same("function", "command")
    expected = scene.json("command/run.json")
    expected["settings"]["out"] = str(scene.root / "function")
    assert results.run["written"].keys() == expected["written"].keys()
    expected["written"] = results.run["written"]  # which holds the files' times
    assert (results.run, results.metrics) == (expected, scene.json("command/metrics.json"))


def test_a_live_network_gives_what_its_file_gives_and_is_left_alone(scene):
    assert scene.run("evaluate", "command") == 0
    model, other = network().train(), network(seed=1)
    su.evaluate(**keywords(scene, "live", model=model))
    su.evaluate(**keywords(scene, "filled", model=other, checkpoint=[scene.root / "weights.pt"]))
    for out in ("live", "filled"):
        scene.assert_same(out, "command")
    assert model.training and torch.equal(other[0].weight, network(seed=1)[0].weight)


def test_a_live_network_resumes_until_it_changes(scene, capsys):
    options = keywords(scene, "out", model=network())
    su.evaluate(**options)
    su.evaluate(**options | {"model": copy.deepcopy(options["model"])})
    assert "2 of 2 images already done" in capsys.readouterr().err
    options["model"][0].weight.data[0, 0, 0, 0] += 1
    with pytest.raises(su.SegUncertaintyError, match="other settings or weights"):
        su.evaluate(**options)


def training_set(scene):
    write_pairs(scene.root / "train")
    return {"images": scene.root / "train/images", "masks": scene.root / "train/masks"}


def test_train_calibrate_and_predict_follow_each_other(scene):
    model, classes = network(), {0: "red", 1: "green, or so", 2: "blue"}
    data = {"images": scene.root / "images", "masks": scene.root / "masks"}
    trained = su.train(
        model=model, **training_set(scene), classes=classes, steps=2, crop=16, out=scene.root / "run"
    )
    assert trained.classes == list(classes.values())
    assert torch.equal(model[0].weight, network()[0].weight)
    assert not torch.equal(trained.model[0].weight, model[0].weight)
    source = {"checkpoint": scene.root / "run", "model": model, "samples": 3}
    calibration = su.calibrate(**source, **data, out=(file := scene.root / "fit.safetensors"))
    results = su.predict(**source, images=data["images"], calibration=file, out=scene.root / "out")
    evaluator = su.EpistemicEvaluator(trained.model, samples=3, calibration=calibration)
    expected = evaluator.predict(trained.preprocess(np.asarray(Image.open(data["images"] / "im1.png"))))
    np.testing.assert_allclose(
        results.map("im1", "error_probability"), expected.error_probability[0], rtol=1e-3, atol=1e-5
    )


def test_what_train_and_calibrate_return_stands_for_their_files(scene):
    data = {"images": scene.root / "images", "masks": scene.root / "masks"}
    trained = su.train(
        model=network(), **training_set(scene), classes=3, steps=2, crop=16, out=scene.root / "run"
    )
    fitted = su.calibrate(checkpoint=trained, **data, samples=3, out=(file := scene.root / "fit.safetensors"))
    data |= {"samples": 3, "model": network()}
    files = su.evaluate(checkpoint=scene.root / "run", calibration=file, **data, out=scene.root / "files")
    live = su.evaluate(checkpoint=trained, calibration=fitted, **data, out=scene.root / "live")
    scene.assert_same("live", "files")
    assert live.run["identity"]["calibration"] == files.run["identity"]["calibration"]


def test_results_outlive_a_change_of_the_current_folder(scene, monkeypatch):
    monkeypatch.chdir(scene.root)
    results = su.evaluate(**keywords(scene, "out", model=network()) | {"out": "out"})
    monkeypatch.chdir("images")
    assert results.labels(results.images[0]["name"]).ndim == 2
    for wrong in (0, results.images[0]):
        with pytest.raises(su.SegUncertaintyError, match="the names are in"):
            results.show(wrong)


def test_failed_files_raise_once_the_others_are_done(scene):
    (scene.root / "images" / "im0.png").write_bytes(b"no picture")
    with pytest.raises(su.SegUncertaintyError, match="1 of 2 images failed"):
        su.evaluate(**keywords(scene, "out", model=network()))
    assert [row["name"] for row in su.open_results(scene.root / "out").images] == ["im1"]


def test_a_call_under_torchrun_waits_for_no_other_process(scene, monkeypatch):
    for name, value in {"RANK": "1", "WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1"}.items():
        monkeypatch.setenv(name, value)
    assert len(su.evaluate(**keywords(scene, "out", model=network())).images) == 2


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"sample": 3}, TypeError, "did you mean 'samples'"),
        ({"out": None}, TypeError, "'out'"),
        ({"masks": None}, TypeError, "'masks'"),
        ({"model": None}, su.SegUncertaintyError, "no network was given"),
        ({"model": [network()]}, su.SegUncertaintyError, "one nn.Module"),
        ({"encoder": "resnet18"}, su.SegUncertaintyError, "neither"),
        ({"images": Image.new("L", (4, 4))}, su.SegUncertaintyError, "images must be a path"),
        ({"classes": {"red": 0, "green": 1}}, su.SegUncertaintyError, "from ids to names"),
        ({"samples": 2.5}, su.SegUncertaintyError, "samples must be a whole number"),
        ({"map": "doubt"}, su.SegUncertaintyError, "map must be one of variance"),
    ],
)
def test_a_wrong_call_raises_and_writes_nothing(scene, change, error, message):
    with pytest.raises(error, match=message):
        su.evaluate(**keywords(scene, "out", model=network()) | change)
    assert not (scene.root / "out").exists()
