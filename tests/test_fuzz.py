"""Whatever our own stored descriptions hold, reading them gives a result or an error of one line."""

import json
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import yaml

import seg_uncertainty as su
from seg_uncertainty.cli import COMMANDS
from seg_uncertainty.cli.flags import parse_options
from seg_uncertainty.core.atomic import parse_safetensors
from seg_uncertainty.core.classes import LabelCode
from seg_uncertainty.training.folder import TrainingFolder
from tests.fuzzing import mutations, result_or_one_line
from tests.promises.examples import STORED, own_network

pytestmark = pytest.mark.filterwarnings("ignore")
PIXELS = np.full((4, 4, 3), 100, np.uint8)
NETWORK = {"mean": [0.5, 0.5, 0.5], "std": 0.25, "resize": [32, 48], "bgr": True, "output_key": "out"}
DATA = {"format_version": 1, "images": "a", "masks": "b", "out": "c", "classes": ["x", "y"], "ignore": 255}
CONFIGS = {
    "evaluate": {"checkpoint": ["a", "b"], "samples": 4, "flips": "all", "tile": [64], "seed": 1}
    | {"limits": [0, 0.5], "memory-budget": "64MiB", "label_map": {"7": 0}, "map": "entropy"},
    "train": {"steps": 5, "crop": [16, 16], "scale": [1, 2], "learning-rate": 0.01, "dropout": 0.1}
    | {"image_pattern": "{name}.png", "mask_pattern": "{name}_L.png", "noise_head": False},
}


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def damaged_copies(path, count):
    """Write `path` again and again as `copy`, with its record mutated."""
    tensors, metadata = parse_safetensors(Path(path).read_bytes())
    [(key, text)] = metadata.items()
    for record in mutations(json.loads(text), count):
        Path("copy").write_bytes(safetensors.torch.save(tensors, {key: json.dumps(record)}))
        yield record


def use(checkpoint):
    """What loads must also work."""
    LabelCode(checkpoint.classes, checkpoint.ignore_index).encode(np.array([-1, 0, 1]))
    assert all(isinstance(name, str) for name in checkpoint.classes)
    assert all(
        len(bytes(color)) == 3 for color in checkpoint.classes.palette + checkpoint.classes.void_colors
    )
    assert str(checkpoint.normalization) and checkpoint.preprocess(PIXELS).isfinite().all()


@pytest.mark.parametrize("command", CONFIGS)
def test_configs(command):
    for config in mutations(DATA | NETWORK | CONFIGS[command], 100):
        Path("config.yaml").write_text(yaml.safe_dump(config), "utf-8")
        with result_or_one_line(config):
            settings = parse_options(COMMANDS[command], command, ["--config", "config.yaml"])
            assert getattr(settings, "memory_budget", None) != 0


def test_the_record_of_a_checkpoint():
    model = su.make_bayesian(su.add_dropout(own_network(), 0.2, where="2"), "3", prior="mixture")
    classes = su.load_checkpoint(STORED / "0.1.0/own.safetensors", own_network()).classes
    classes = type(classes)(classes.names, classes.ids, classes.palette, ((1, 2, 3),))
    feeding = {"ignore_index": 255, "bgr": True, "resize": (6, 8), "output_key": 0, "orientation": "RAS"}
    su.save_checkpoint(model, "ours", classes=classes, normalization="imagenet", **feeding)
    for record in damaged_copies("ours", 400):
        with result_or_one_line(record):
            use(su.load_checkpoint("copy", own_network()))


@pytest.mark.slow
def test_the_record_of_a_checkpoint_that_builds_its_network():
    for record in damaged_copies(STORED / "0.1.0/bayesian.safetensors", 60):
        with result_or_one_line(record):
            use(su.load_checkpoint("copy"))


def test_a_hugging_face_preprocessor():
    safetensors.torch.save_file(own_network().state_dict(), "model.safetensors")
    usual = {"do_normalize": True, "image_mean": [0.5] * 3, "image_std": [0.2] * 3, "rescale_factor": 1 / 255}
    for config in mutations(usual | {"do_flip_channel_order": True, "size": {"height": 8, "width": 8}}, 100):
        Path("preprocessor_config.json").write_text(json.dumps(config))
        with result_or_one_line(config):
            use(su.load_checkpoint(".", own_network()))


@pytest.mark.parametrize("release", ["0.1.0", "0.2.0.dev0"])
def test_the_record_of_a_calibration(release):
    original = su.load_calibration(path := STORED / release / "calibration.safetensors")
    for record in damaged_copies(path, 100):
        with result_or_one_line(record):
            loaded = su.load_calibration("copy")
            assert (loaded.temperature, loaded.binding) == (original.temperature, original.binding)


def test_the_record_of_a_training_run():
    original = json.loads((STORED / "0.1.0/training/train.json").read_bytes())
    Path("model.safetensors").touch()
    Path("train.json").write_text(json.dumps(original))
    folder = TrainingFolder(Path())
    run = folder.read_record()
    for stored in (original, run.model_dump()):
        for record in mutations(stored | {"device": "cpu"}, 300):
            Path("train.json").write_text(json.dumps(record))
            with result_or_one_line(record):
                state = folder.begin(run.model_copy(), folder.read_record())
                assert state != "finished" or record["finished"] is True
