"""Distilled and exported networks, second opinions, audits, and the results of scans, slides and classes."""

import shutil
import tarfile
from pathlib import Path

import numpy as np
import onnx
import pytest

import seg_uncertainty as su
from tests.promises import features
from tests.promises.compare import (
    TABLES,
    assert_holds,
    assert_identical,
    assert_same_arrays,
    assert_same_table,
    read_json,
)
from tests.promises.examples import STORED

pytestmark = pytest.mark.slow


@pytest.fixture(params=sorted(path.name for path in STORED.glob("*-features")), autouse=True)
def unpacked(request, tmp_path, monkeypatch):
    with tarfile.open(STORED / request.param / "features.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    monkeypatch.chdir(tmp_path)
    features.replace_folder(features.PLACE, str(Path.cwd()))


def parts(folder):
    results = su.open_results(folder)
    return list(results.by_class.values()) if results.by_class else [results]


def arrays(results, maps):
    names = [row["name"] for row in results.images]
    labels = {name: results.labels(name) for name in names}
    return labels | {f"{name} {map}": results.map(name, map) for name in names for map in maps}


@pytest.mark.parametrize("name", features.FOLDERS)
def test_a_command_writes_the_same_folder(name):
    features.write_folder(name, "again")
    for new, old in zip(parts("again"), parts(f"finished/{name}"), strict=True):
        assert_same_arrays(arrays(new, old.run["maps"]), arrays(old, old.run["maps"]))
        assert_identical(new.run["identity"], old.run["identity"], "identity")
        assert_holds(new.estimate, old.estimate, "estimate.json: mean_error_probability")
        for table in (*TABLES, "areas.csv"):
            if (old.path / table).exists():
                assert_same_table(new.path / table, old.path / table, old.run["ranked_by"])


def test_each_folder_opens_and_is_drawn_again_without_its_inputs():
    for inputs in ("data", "scans", "probabilities", "spoilt"):
        shutil.rmtree(inputs)
    Path("slide.tif").unlink()
    for name in features.FOLDERS:
        su.heatmaps(f"finished/{name}")
        for results in parts(f"finished/{name}"):
            assert (results.path / "report.html").is_file()
            assert np.asarray(results.show(results.images[0]["name"])).std() > 10


def test_folders_compare_as_they_did():
    found = su.compare("finished/distilled", "finished/opinion", out="again")
    promised = read_json("comparison/comparison.json")
    assert_holds(found, {key: promised[key] for key in ("verdict", "miou", "classes")}, "comparison.json")


@pytest.mark.filterwarnings("ignore:.*has changed since the audit", "ignore:--count is 8")
def test_an_audits_marks_go_to_select():
    chosen = su.select("finished/audit", count=8, marks="marks.csv", to="coco", out="next")
    assert chosen[0]["name"] == "5" and "0" not in [row["name"] for row in chosen]


def test_a_new_export_keeps_the_input_the_outputs_and_the_metadata():
    features.run(f"export {features.STUDENT}", "again.onnx")
    new, old = onnx.load("again.onnx"), onnx.load("student.onnx")
    assert new.graph.input[0].name == old.graph.input[0].name
    assert {each.name for each in old.graph.output} <= {each.name for each in new.graph.output}
    assert {each.key for each in old.metadata_props} <= {each.key for each in new.metadata_props}
