"""Every format carries a version, and a newer one is refused in plain words."""

import json
import re
import shutil
import zipfile
from pathlib import Path

import pytest
import safetensors.numpy
import yaml

from seg_uncertainty.cli import main
from tests.promises.examples import STORED

EVALUATE, TRAIN = ("evaluate", "--config", "evaluate.yaml"), ("train", "--config", "train.yaml")
# The example's file that holds each format's version, and the commands that read that.
FORMATS = {
    "Checkpoint": ("dropout.safetensors", [EVALUATE, TRAIN]),
    "Calibration": ("calibration.safetensors", [EVALUATE]),
    "Config": ("evaluate.yaml", [EVALUATE]),
    "Result folder": ("results/run.json", [EVALUATE, ("heatmaps", "results")]),
    "Training folder": ("training/train.json", [TRAIN]),
    "Comparison": ("comparison.json", [("compare", "results", "results", "--out", ".")]),
}


def current_version(name):
    """As the manual states it. The code agrees if it reads that version's example and refuses the next."""
    manual = (Path(__file__).parents[2] / "docs" / "formats.md").read_text("utf-8")
    return int(re.search(rf"^\| \[{name}\]\(\S+\) \| (\d+) \|", manual, re.MULTILINE)[1])


def make_newer(path, version):
    """A later release may change everything but the way that its files state their version."""
    record = {"format_version": version, "new_key": 1}
    if kind := {"run.json": "results", "comparison.json": "comparison"}.get(path.name):
        record["format"] = f"seg-uncertainty {kind}"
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
    version, (file, commands) = current_version(name), FORMATS[name]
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
def test_each_version_has_a_stored_example(name):
    file = FORMATS[name][0]
    holder = "results.zip" if file.startswith("results/") else file
    folders = [path for path in STORED.iterdir() if (path / holder).exists()]
    versions = {version_of(folder, file) for folder in folders}
    assert versions == set(range(1, current_version(name) + 1))
