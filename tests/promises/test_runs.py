"""Each kind of run gives what each release gave, and finishes what that release began."""

import json
import os
import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import seg_uncertainty as su
from seg_uncertainty.cli import main
from tests.promises import runs
from tests.promises.compare import (
    assert_holds,
    assert_same_arrays,
    assert_same_binding,
    assert_same_results,
    read_json,
)
from tests.promises.folders import as_if_made_here

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("name", runs.FOLDERS)
def test_a_command_gives_the_same_labels_and_maps(stored, name):
    assert runs.write_folder(name, "again") == 0
    assert_same_results(Path("again"), Path("finished", name))


@pytest.mark.parametrize("name", runs.FOLDERS)
def test_an_interrupted_command_resumes(stored, name, capsys):
    folder = Path("unfinished", name)
    as_if_made_here(folder)
    done = {path: (path.stat().st_ino, path.stat().st_mtime_ns) for path in folder.glob("maps/*")}
    assert len(done) >= 2
    assert runs.write_folder(name, folder) == 0
    assert "resuming: 2 of 3" in capsys.readouterr().err
    assert {path: (path.stat().st_ino, path.stat().st_mtime_ns) for path in done} == done
    assert_same_results(folder, Path("finished", name))
    assert_page_names_each_input(folder)


def test_a_table_that_was_edited_after_the_run_is_not_replaced(stored, capsys):
    folder = Path("finished/ensemble")
    as_if_made_here(folder)
    table = folder / "images.csv"
    table.write_text(edited := table.read_text() + "my notes\n")
    later = (folder / "run.json").stat().st_mtime + 60
    os.utime(table, (later, later))
    assert runs.write_folder("ensemble", folder) == 1
    assert "images.csv has changed" in capsys.readouterr().err and table.read_text() == edited
    table.rename("notes.csv")
    assert runs.write_folder("ensemble", folder) == 0


@pytest.mark.parametrize("network", runs.NETWORKS)
def test_calibrating_again_gives_the_same_binding(stored, network):
    assert runs.calibrate(network, "again.safetensors") == 0
    new, old = map(runs.calibration_record, ("again.safetensors", f"calibrations/{network}.safetensors"))
    assert_same_binding(new["binding"], old["binding"])


@pytest.mark.parametrize("name", runs.EVALUATORS)
def test_an_evaluator_gives_the_same_for_a_batch(stored, name):
    (arrays, figures), promised = runs.use_evaluator(name), read_json(f"evaluators/{name}.json")
    with np.load(f"evaluators/{name}.npz") as promised_arrays:
        assert_same_arrays(arrays, promised_arrays)
    assert_holds(figures["metrics"], promised["metrics"], "metrics")
    assert_same_binding(figures["binding"], promised["binding"])


@pytest.mark.parametrize("hidden_files", ["kept", "lost"])
def test_heatmaps_draws_the_page_and_the_overlays_of_a_new_run(stored, hidden_files):
    folder = Path("finished/ensemble")
    style = ["--map", "entropy", "--colormap", "Blues", "--limits", "0", "1.5"]
    assert runs.write_folder("ensemble", "new") == 0
    other_style = overlays(Path("new"))
    assert main(["heatmaps", "new", *style]) == 0
    shutil.rmtree("inputs")
    if hidden_files == "lost":
        shutil.rmtree(folder / ".state")
    assert not (folder / "report.html").exists()
    assert main(["heatmaps", folder, *style]) == 0
    assert_page_names_each_input(folder)
    for drawn, same, other in zip(overlays(folder), overlays(Path("new")), other_style, strict=True):
        # Not equal, since without the input its picture comes from a JPEG.
        assert np.abs(drawn - same).mean() < np.abs(drawn - other).mean() / 5


def test_an_unfinished_folder_keeps_the_options_that_are_not_given_again(stored, capsys):
    folder = Path("unfinished/tiled")
    as_if_made_here(folder)
    su.predict(checkpoint="dropout.safetensors", images="inputs/images", device="cpu", out=folder)
    assert "resuming: 2 of 3" in capsys.readouterr().err
    assert_same_results(folder, Path("finished/tiled"))


def overlays(folder):
    pictures = []
    for name in runs.INPUTS:
        with Image.open(folder / "overlays" / f"{name}.png") as overlay:
            pictures.append(np.asarray(overlay.convert("RGB").resize((32, 32)), float))
    return pictures


def assert_page_names_each_input(folder):
    page = (folder / "report.html").read_text("utf-8")
    assert [name for name in runs.INPUTS if name not in page] == []


def test_select_hands_out_the_labels_of_a_finished_folder(stored):
    results = su.open_results("finished/bayesian")
    region = next(row for row in results.regions if row["name"] == "birch")
    Path("marks.csv").write_text("name,region,mark\nbirch,1,fix\ncedar,,fine")
    chosen = su.select(results, count=2, marks="marks.csv", to="coco", out="next")
    assert [row["name"] for row in chosen] == ["birch", "alder"]
    shapes = [s for s in json.loads(Path("next/coco.json").read_text())["annotations"] if s["image_id"] == 1]
    assert [region[key] for key in ("x", "y", "width", "height")] in [shape["bbox"] for shape in shapes]
    labels, drawn = results.labels("birch"), [shape for shape in shapes if "score" not in shape]
    assert drawn and all(shape["area"] == (labels == shape["category_id"]).sum() for shape in drawn)
