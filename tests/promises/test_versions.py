"""Every format carries a version, and a newer one is refused in plain words."""

import json
import re
import shutil
import tarfile
import zipfile
from pathlib import Path

import pytest
import safetensors.numpy
import yaml

from seg_uncertainty.cli import main
from tests.promises import features, no_masks
from tests.promises.examples import STORED
from tests.promises.folders import as_if_made_here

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
# The same for the formats whose examples are in archives: the archive's folder, the file, and the commands.
ARCHIVED = {
    "Results by class": (
        "features",
        "finished/by-class/run.json",
        [f"{features.FOLDERS['by-class']} --out finished/by-class", "heatmaps finished/by-class"],
    ),
    "Second opinion of a result folder": (
        "no-masks",
        f"finished/taught/{no_masks.PROBE}",
        [f"{no_masks.FOLDERS['taught']} --device cpu --out finished/taught"],
    ),
    "Spot check": ("no-masks", "check/check.json", [f"{no_masks.ASK} 70", no_masks.ASSESS]),
    "Assessment": ("no-masks", "check/assessment.json", [no_masks.ASSESS]),
    "Adaptation": ("no-masks", "adapted/adapt.json", [f"{no_masks.ADAPT} adapted"]),
    "Selection": ("no-masks", "selection/.selected.json", [f"{no_masks.SELECT} --overwrite"]),
}


def current_version(name):
    """As the manual states it. The code agrees if it reads that version's example and refuses the next."""
    manual = (Path(__file__).parents[2] / "docs" / "formats.md").read_text("utf-8")
    return int(re.search(rf"^\| \[{name}\]\(\S+\) \| (\d+) \|", manual, re.MULTILINE)[1])


def make_newer(path, version):
    """A later release may change everything but the way that its files state their version."""
    record = {"format_version": version, "new_key": 1}
    if path.name == "comparison.json":
        record["format"] = "seg-uncertainty comparison"
    elif path.suffix == ".json" and (kind := json.loads(path.read_bytes()).get("format")):
        record["format"] = kind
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


def archives_of(kind):
    return sorted(STORED.glob(f"*[0-9]-{kind}/{kind}.tar.xz"))


@pytest.mark.slow
@pytest.mark.parametrize("name", ARCHIVED)
def test_a_newer_version_of_an_archived_format_is_refused_and_left_alone(name, tmp_path, monkeypatch, capsys):
    version, (kind, file, commands) = current_version(name), ARCHIVED[name]
    with tarfile.open(archives_of(kind)[-1]) as archive:
        archive.extractall(tmp_path, filter="data")
    monkeypatch.chdir(tmp_path)
    for state in Path().rglob(".state"):
        as_if_made_here(state.parent)
    make_newer(Path(file), version + 1)
    for command in commands:
        assert_refused(command.split(), Path(file), version + 1, capsys)


@pytest.mark.slow
@pytest.mark.parametrize("name", ARCHIVED)
def test_each_version_of_an_archived_format_has_an_example(name, tmp_path):
    (kind, file, _), versions = ARCHIVED[name], set()
    for path in archives_of(kind):
        with tarfile.open(path) as archive:
            archive.extract(file, tmp_path, filter="data")
        versions.add(version_of(tmp_path, file))
    assert versions == set(range(1, current_version(name) + 1))


@pytest.mark.slow
def test_a_result_folders_copy_of_a_newer_assessment_is_left_alone(tmp_path, monkeypatch):
    no_masks.unpack(no_masks.ARCHIVES[-1], tmp_path)
    monkeypatch.chdir(tmp_path)
    make_newer(copy := Path("finished/taught/spot_check.json"), current_version("Assessment") + 1)
    before = copy.read_bytes()
    assert main(no_masks.ASSESS.split()) == main(["heatmaps", "finished/taught"]) == 0
    assert copy.read_bytes() == before
