"""Networks are fed as they were trained: resized, blue first, and with scans stored the same way."""

import json
import warnings
from pathlib import Path

import numpy as np
import pytest
import safetensors
import safetensors.torch
import torch
from PIL import Image
from torch import nn

import seg_uncertainty as su
from seg_uncertainty.cli import main
from seg_uncertainty.training.crops import RandomCrops
from seg_uncertainty.training.objective import Validation
from tests.commands.runs import Scene, assert_maps_close, network
from tests.training import toy

PIXELS = np.random.default_rng(0).integers(256, size=(24, 40, 3), dtype=np.uint8)


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def record_of(path):
    with safetensors.safe_open(path, "np") as file:
        return json.loads(*file.metadata().values())


def by_pillow(pixels, height, width):
    bands = [Image.fromarray(band.astype(np.float32)) for band in np.moveaxis(pixels, -1, 0)]
    return np.stack([band.resize((width, height), Image.Resampling.BILINEAR) for band in bands])


def test_a_checkpoint_remembers_how_it_is_fed():
    feeding = {"bgr": True, "resize": (8, 10), "output_key": 0}
    su.save_checkpoint(network(), "ours", classes=3, normalization=([10, 20, 30], 2), **feeding)
    loaded = su.load_checkpoint("ours", network())
    assert {name: getattr(loaded, name) for name in feeding} == feeding
    expected = by_pillow((PIXELS[..., ::-1] - np.array([10, 20, 30])) / 2, 8, 10)
    np.testing.assert_allclose(loaded.preprocess(PIXELS)[0], expected, atol=1e-3)
    assert su.load_checkpoint("ours", network(), normalization="unit").bgr
    plain = su.load_checkpoint("ours", network(), normalization="none", bgr=False, resize=0)
    np.testing.assert_array_equal(plain.preprocess(PIXELS)[0].permute(1, 2, 0), PIXELS)


def test_an_older_checkpoint_keeps_its_reading():
    su.save_checkpoint(network(), "ours", classes=3, normalization="unit", orientation=("RAS", "LPS"))
    stored = {key: value for key, value in record_of("ours").items() if value is not None}
    stored |= {"format_version": 1, "architecture": None, "bayesian": None, "ignore_index": None}
    safetensors.torch.save_file(network().state_dict(), "older", {"seg_uncertainty": json.dumps(stored)})
    older = su.load_checkpoint("older", network()).spec
    assert (older.orientation, older.spacing, older.stored_values) == (("RAS", "LPS"), None, True)


@pytest.mark.slow
@pytest.mark.parametrize(
    "flags", [("--bgr",), ("--max-value", 100), ("--resize", 16), ("--mean", 0.2, "--std", 0.5)], ids=str
)
def test_a_calibration_remembers_how_its_network_was_fed(flags, tmp_path, capsys):
    Scene.make(tmp_path, count=2)
    model = ["--checkpoint", "weights.pt", "--model-factory", "tests.commands.runs:network", "--one-pass"]

    def run(command, out, *more):
        return main([*map(str, (command, *model, "--images", "images", "--out", out, *more))])

    assert run("calibrate", "fit", "--masks", "masks", *flags) == 0
    assert run("predict", "given", *flags) == run("predict", "taken", "--calibration", "fit") == 0
    given, taken = (su.open_results(out).map("im0", "entropy") for out in ("given", "taken"))
    np.testing.assert_array_equal(taken, given)
    capsys.readouterr()
    assert run("predict", "other", "--calibration", "fit", "--normalization", "none") == 1
    assert "fitted with normalization=" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"resize": -1}, "from 1 to"),
        ({"resize": 0.5}, "whole number"),
        ({"resize": (8, 8, 8)}, "3 values for 2 axes"),
        ({"bgr": "yes"}, "True, False"),
        ({"bgr": True}, "three channels"),
        ({"orientation": "RLS"}, "such as RAS"),
    ],
)
def test_feeding_that_cannot_be_followed(given, message):
    with pytest.raises(su.SegUncertaintyError, match=message):
        su.save_checkpoint(network(channels=1), "ours", classes=3, normalization="unit", **given)


def test_the_flags_a_checkpoint_and_the_evaluator_agree(tmp_path, capsys):
    scene, flags = Scene.make(tmp_path, count=2), ("--resize", 16, 24, "--bgr")
    assert scene.run("evaluate", "out", *flags) == 0
    whole = su.EpistemicEvaluator(network(), samples=4, resize=(16, 24))
    expected = whole.predict(image := scene.tensor("im0").flip(1))
    assert_maps_close(scene.maps("im0"), {name: map[0] for name, map in expected.maps.items()})
    mean = torch.cat(list(whole.sample(image))).mean(dim=0)
    torch.testing.assert_close(nn.functional.interpolate(mean, (20, 45), mode="bilinear"), expected.probs)

    su.save_checkpoint(network(), "weights.pt", classes=3, normalization="unit", resize=(16, 24), bgr=True)
    assert scene.run("calibrate", "fit") == 0
    assert scene.run("predict", "stored", "--calibration", "fit") == 0
    assert_maps_close(scene.maps("im0", "stored"), scene.maps("im0"))
    loaded = su.load_checkpoint("weights.pt", network())
    su.predict(checkpoint=loaded, normalization="unit", images="images", samples=4, out="given")
    assert_maps_close(scene.maps("im0", "given"), scene.maps("im0"))
    capsys.readouterr()
    assert scene.run("predict", "other", "--calibration", "fit", "--resize", 0) == 1
    assert "fitted with resize=16×24" in capsys.readouterr().err
    assert scene.run("predict", "stored", "--calibration", "fit", "--no-bgr") == 1
    assert "blue, green, red (this run" in capsys.readouterr().err


@pytest.mark.parametrize("scaling", [None, "per-image", "imagenet"])
def test_training_sees_what_preprocess_gives_and_fine_tuning_keeps_it(scaling, tmp_path, monkeypatch):
    pixels, mask = (
        PIXELS // np.uint8([1, 2, 4]),
        np.kron(np.eye(3, 5, dtype=np.uint8), np.ones((8, 8), np.uint8)),
    )
    toy.save_pair(tmp_path, "a", pixels, mask)
    seen, batch = [], RandomCrops.batch
    monkeypatch.setattr(RandomCrops, "batch", lambda *given: seen.append(batch(*given)) or seen[-1])
    monkeypatch.setattr(Validation, "__call__", lambda self: seen.append(self._images.inputs.shapes) or {})
    options = {"images": "images", "masks": "masks", "model_factory": toy.factory("network"), "steps": 1}
    options |= {"scale": (1, 1), "flips": "none", "brightness": 0, "crop": (6, 10), "batch_size": 2}
    toy.save_pair(tmp_path / "val", "b", 255 - pixels, mask)
    first = {"classes": 2, "resize": (6, 10), "bgr": True, "normalization": scaling, "out": "run"}
    trained = su.train(**options, **first, val_images="val/images", val_masks="val/masks")
    assert seen.pop() == [(6, 10)]
    tuned = su.train(**options, init="run", out="tuned")
    for checkpoint, (images, labels) in zip((trained, tuned), seen, strict=True):
        assert (checkpoint.resize, checkpoint.bgr) == ((6, 10), True)
        torch.testing.assert_close(images[:1], checkpoint.preprocess(pixels), atol=1e-5, rtol=0)
        np.testing.assert_array_equal(labels[0], mask[2::4, 2::4])
    if scaling != "imagenet":
        assert trained.preprocess(pixels, resize=False).mean(dim=(0, 2, 3)).abs().max() < 1e-4


@pytest.mark.parametrize("key", ["do_reduce_labels", "reduce_labels"])
def test_a_processor_that_reduces_labels_makes_0_void_and_1_the_first_class(key, tmp_path):
    safetensors.torch.save_file(network().state_dict(), "model.safetensors")
    Path("preprocessor_config.json").write_text(json.dumps({key: True, "do_normalize": False}))
    reduced = su.load_checkpoint(tmp_path, network(), classes=["a", "b", "c"])
    assert (reduced.classes.ids, reduced.classes.names[0], reduced.ignore_index) == ((1, 2, 3), "a", 0)
    assert su.load_checkpoint(tmp_path, network(), ignore_index=255).classes.ids == (0, 1, 2)


def test_a_count_that_steps_over_the_void_label_is_refused(tmp_path, capsys):
    assert Scene.make(tmp_path, count=1).run("predict", "out", "--classes", 3, "--ignore", 0) == 1
    assert "does not say whether the network has an output for 0" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("config", "expected"),
    [
        ({"image_mean": [0.5] * 3, "image_std": [0.5] * 3, "rescale_factor": 1 / 255}, [1, -0.6, -1]),
        ({"image_mean": [5, 1, 0], "image_std": 10, "do_rescale": False}, [25, 5, 0]),
        (
            {"image_mean": 0.5, "image_std": 0.5, "do_normalize": False, "rescale_factor": 2 / 255},
            [2, 0.4, 0],
        ),
        ({"do_flip_channel_order": True}, [0, 0.2, 1]),
    ],
)
def test_a_hugging_face_folder_says_how_it_is_normalised(config, expected, tmp_path):
    safetensors.torch.save_file(network().state_dict(), "model.safetensors")
    file, pixel = tmp_path / "preprocessor_config.json", np.uint8([[[255, 51, 0]]])
    file.write_text(json.dumps(config | {"size": {"height": 8, "width": 6}}))
    with warnings.catch_warnings(action="error"):
        loaded = su.load_checkpoint(tmp_path, network())
    assert loaded.preprocess(pixel, resize=False).flatten().tolist() == pytest.approx(expected, abs=1e-6)
    assert loaded.resize == (8, 6)
    file.write_text("damaged")
    assert su.load_checkpoint(tmp_path, network(), normalization="none").preprocess(pixel).max() == 255


def test_an_output_for_the_void_label_gets_advice_that_works(tmp_path, capsys):
    scene = Scene.make(tmp_path, count=1)
    assert scene.run("predict", "out", "--classes", 2, "--ignore", 2) == 1
    assert "void value 2, count that too: give --classes 3" in capsys.readouterr().err
    assert scene.run("predict", "out", "--classes", 3, "--ignore", 2) == 0
    toy.write_pairs(tmp_path / "data")
    options = {
        "images": "data/images",
        "masks": "data/masks",
        "classes": 3,
        "ignore": 2,
        "steps": 1,
        "crop": 16,
    }
    with pytest.raises(su.SegUncertaintyError, match="without an output for it"):
        su.train(model=network(), **options, out="run")
    assert len(su.train(model=network(), init="weights.pt", **options, out="run").classes) == 3
