"""Every format carries a version, and a newer one is refused in plain words."""

import json
import re
import shutil
import zipfile
from pathlib import Path

import pytest
import safetensors.numpy
import yaml

from seg_uncertainty.calibration import calibration
from seg_uncertainty.cli import config, main
from seg_uncertainty.io import checkpoint_record
from seg_uncertainty.io.results import folder as result_folder
from seg_uncertainty.workflows.training import folder as training_folder
from tests.promises.examples import STORED

EVALUATE, TRAIN = ("evaluate", "--config", "evaluate.yaml"), ("train", "--config", "train.yaml")
# The version that this release writes, the example's file that holds it, and the commands that read that.
FORMATS = {
    "Checkpoint": (checkpoint_record.FORMAT_VERSION, "dropout.safetensors", [EVALUATE, TRAIN]),
    "Calibration": (calibration.FORMAT_VERSION, "calibration.safetensors", [EVALUATE]),
    "Config": (config.FORMAT_VERSION, "evaluate.yaml", [EVALUATE]),
    "Result folder": (result_folder.FORMAT_VERSION, "results/run.json", [EVALUATE, ("heatmaps", "results")]),
    "Training folder": (training_folder.FORMAT_VERSION, "training/train.json", [TRAIN]),
}


def make_newer(path, version):
    """A later release may change everything but the way that its files state their version."""
    record = {"format_version": version, "new_key": 1}
    if path.name == "run.json":
        record["format"] = "seg-uncertainty results"
    if path.suffix == ".safetensors":
        with safetensors.safe_open(path, "np") as file:
            (key,) = file.metadata()
        path.write_bytes(safetensors.numpy.save(safetensors.numpy.load_file(path), {key: json.dumps(record)}))
    else:
        path.write_text(json.dumps(record))


def version_of(release, file):
    if file.startswith("results/"):
        with zipfile.ZipFile(release / "results.zip") as archive:
            return json.loads(archive.read(file))["format_version"]
    if file.endswith(".safetensors"):
        with safetensors.safe_open(release / file, "np") as opened:
            return json.loads(*opened.metadata().values())["format_version"]
    return yaml.safe_load((release / file).read_bytes())["format_version"]


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file() and path.stat().st_size}


def assert_refused(command, path, version, capsys):
    before = contents(Path())
    assert main(command) in (1, 2)
    message = capsys.readouterr().err.splitlines()[-1]
    assert re.search(rf"{path.name}.* format version {version}\b.*upgrade seg-uncertainty", message), message
    assert contents(Path()) == before


@pytest.mark.parametrize("name", FORMATS)
def test_a_newer_version_is_refused_and_left_alone(stored, name, capsys):
    version, file, commands = FORMATS[name]
    make_newer(Path(file), version + 1)
    for command in commands:
        assert_refused(command, Path(file), version + 1, capsys)


@pytest.mark.parametrize("lost", [[".state"], [".state", "previews"], [".state/*.npz", "previews"]])
def test_a_newer_result_folder_is_refused_whatever_its_layout(stored, lost, capsys):
    for path in [path for pattern in lost for path in Path("results").glob(pattern)]:
        shutil.rmtree(path) if path.is_dir() else path.unlink()
    make_newer(run := Path("results/run.json"), 99)
    assert_refused(EVALUATE, run, 99, capsys)


@pytest.mark.parametrize("name", FORMATS)
def test_each_version_has_a_stored_example_and_is_in_the_manual(name):
    version, file, _ = FORMATS[name]
    releases = [path for path in STORED.iterdir() if path.is_dir()]
    assert {version_of(release, file) for release in releases} == set(range(1, version + 1))
    manual = (Path(__file__).parents[2] / "docs" / "formats.md").read_text("utf-8")
    assert re.search(rf"^\| \[{name}\]\(\S+\) \| {version} \|", manual, re.MULTILINE)
