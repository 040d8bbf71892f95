"""Distilled and exported networks, second opinions, audits, and the results of scans, slides and classes."""

import shutil
import tarfile
from pathlib import Path

import numpy as np
import onnx
import pytest

import seg_uncertainty as su
from tests.promises import examples, features
from tests.promises.compare import (
    assert_holds,
    assert_records_match_tables,
    assert_same_arrays,
    assert_same_image_figures,
    read_json,
)
from tests.promises.examples import STORED
from tests.promises.folders import as_if_made_here, without_bf16
from tests.results.folders import contents

pytestmark = pytest.mark.slow
ARCHIVES = sorted(path.name for path in STORED.glob("*-features"))


@pytest.fixture(params=ARCHIVES, autouse=True)
def unpacked(request, tmp_path, monkeypatch):
    with tarfile.open(STORED / request.param / "features.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    monkeypatch.chdir(tmp_path)
    features.replace_folder(features.PLACE, str(Path.cwd()))
    with without_bf16():
        yield


def parts(folder):
    results = su.open_results(folder)
    return list(results.by_class.values()) if results.by_class else [results]


def arrays(results, maps):
    names = [row["name"] for row in results.images]
    labels = {name: results.labels(name) for name in names}
    return labels | {f"maps/{name} {map}": results.map(name, map) for name in names for map in maps}


def name_saved_output(record):
    """The stored records of 0.2 leave it out, since it held a path of the machine that made them."""
    if "inputs" not in record:
        record["saved"] = [[[f"probabilities/{record['name']}.npy", 0, 0], "kyx", "probabilities"]]


def assert_same_folders(new_folder, old_folder):
    for new, old in zip(parts(new_folder), parts(old_folder), strict=True):
        assert_same_arrays(arrays(new, old.run["maps"]), arrays(old, old.run["maps"]))
        assert_same_image_figures(new.path, old.path)


@pytest.mark.parametrize("name", features.FOLDERS)
def test_a_command_gives_the_same_labels_and_maps(name):
    features.write_folder(name, "again")
    assert_same_folders("again", f"finished/{name}")


@pytest.mark.parametrize("name", features.FOLDERS)
def test_a_folder_resumes_and_does_only_what_it_lacks(name, capsys):
    shutil.copytree(f"finished/{name}", "resumed")
    su.heatmaps(shutil.copytree("resumed", "drawn"))  # for the pictures that are not stored
    shutil.copytree(
        "drawn",
        "resumed",
        dirs_exist_ok=True,
        ignore=lambda _, names: [
            each for each in names if each in (".state", "run.json", "records.jsonl", "report.html")
        ],
    )
    for results in parts("resumed"):
        if "probabilities" in results.run["identity"]:
            examples.edit_records(results.path, name_saved_output)
        as_if_made_here(results.path)
        count = len(results.images)
        if count > 1:
            results.folder.state(results.images[0]["name"]).unlink()
    capsys.readouterr()
    features.write_folder(name, "resumed")
    assert f"resuming: {max(1, count - 1)} of {count}" in capsys.readouterr().err
    assert_same_folders("resumed", f"finished/{name}")


@pytest.mark.parametrize("hidden_files", ["kept", "lost"])
def test_each_folder_opens_whole_and_is_left_as_it_was(hidden_files):
    for state in Path("finished").glob("**/.state") if hidden_files == "lost" else ():
        shutil.rmtree(state)
    before = contents(Path("finished"))
    for name in features.FOLDERS:
        for results in parts(f"finished/{name}"):
            assert_records_match_tables(results)
    assert contents(Path("finished")) == before


def test_each_folder_opens_and_is_drawn_again_without_its_inputs():
    for inputs in ("data", "scans", "probabilities", "spoilt"):
        shutil.rmtree(inputs)
    Path("slide.tif").unlink()
    for name in features.FOLDERS:
        su.heatmaps(f"finished/{name}")
        for results in parts(f"finished/{name}"):
            assert ("stand" in (results.path / "report.html").read_text("utf-8").split("<h1>")[-1][:40]) == (
                name == "audit"
            )
            assert_records_match_tables(results)
            assert np.asarray(results.show(results.images[0]["name"])).std() > 10


@pytest.mark.parametrize("hidden_files", ["kept", "lost"])
def test_folders_compare_as_they_did(hidden_files):
    for state in Path("finished").glob("*/.state") if hidden_files == "lost" else ():
        shutil.rmtree(state)
    found = su.compare("finished/distilled", "finished/opinion", out="again")
    promised = read_json("comparison/comparison.json")
    assert_holds(found, {key: promised[key] for key in ("verdict", "miou", "classes")}, "comparison.json")


@pytest.mark.filterwarnings("ignore::seg_uncertainty.core.errors.SegUncertaintyWarning")
def test_an_audits_marks_go_to_select():
    chosen = su.select("finished/audit", count=8, marks="marks.csv", to="coco", out="next")
    assert chosen[0]["name"] == "5" and "0" not in [row["name"] for row in chosen]


@pytest.mark.parametrize("unpacked", ARCHIVES[:1], indirect=True)
def test_a_new_export_keeps_the_input_the_outputs_and_the_metadata():
    """Exporting is slow, so one export is held to those of all releases."""
    features.run(f"export {features.STUDENT}", "again.onnx")
    new = onnx.load("again.onnx")
    for name in ARCHIVES:
        with tarfile.open(STORED / name / "features.tar.xz") as archive:
            old = onnx.load_from_string(archive.extractfile("student.onnx").read())
        assert new.graph.input[0].name == old.graph.input[0].name
        assert {each.name for each in old.graph.output} <= {each.name for each in new.graph.output}
        assert {each.key for each in old.metadata_props} <= {each.key for each in new.metadata_props}
