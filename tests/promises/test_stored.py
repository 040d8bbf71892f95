"""The files that each release wrote still open, and still mean the same."""

import json
import os
import shutil
import time
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import seg_uncertainty as su
from seg_uncertainty.cli import main
from seg_uncertainty.results.folder import ResultFolder
from tests.promises import examples
from tests.promises.compare import (
    assert_records_match_tables,
    assert_same_arrays,
    assert_same_results,
    assert_same_table,
    read_json,
    stored_rounding,
)
from tests.promises.examples import CLASSES, VOID
from tests.promises.folders import as_if_made_here
from tests.results.folders import contents

INPUTS = ("picture", "raster", "volume")
before_0_3 = pytest.mark.parametrize("stored", ["0.1.0", "0.2.0"], indirect=True)


@pytest.mark.parametrize("name", examples.PREDICTIONS)
def test_checkpoints_and_calibrations_give_the_same_maps(stored, name):
    with np.load(f"expected/{name}.npz") as promised:
        assert promised["variance"].max() > 1e-3
        assert_same_arrays(examples.predict(stored, *examples.PREDICTIONS[name]), promised)


def test_a_checkpoint_keeps_its_classes_and_can_be_saved_again(stored):
    old = su.load_checkpoint("bayesian.safetensors")
    kept = {"classes": old.classes, "normalization": old.normalization, "ignore_index": old.ignore_index}
    su.save_checkpoint(old.model, "again.safetensors", **kept)
    for loaded in (old, su.load_checkpoint("again.safetensors")):
        assert dict(zip(loaded.classes.ids, loaded.classes, strict=True)) == CLASSES
        assert (loaded.ignore_index, loaded.in_channels) == (VOID, 3)
    with np.load("expected/bayesian.npz") as promised:
        assert_same_arrays(examples.predict(stored, "again", None, {}), promised)


@pytest.mark.slow
@pytest.mark.parametrize("name", examples.OUTLINES)
def test_checkpoints_of_our_full_size_networks_give_the_same_maps(stored, name):
    examples.fill_outline(stored, name)
    with np.load(f"expected/{name}.npz") as promised:
        errors = np.abs(examples.predict(stored, name, None, {})["probs"] - promised["probs"])
        # The mean, since rounding can move a pooling index, and with it a few pixels.
        assert errors.mean() < promised["probs"].std(axis=(2, 3)).mean() / 50


def test_a_config_gives_the_same_labels_and_maps(stored):
    assert main(["evaluate", "--config", "evaluate.yaml", "--out", "again"]) == 0
    assert_same_results(Path("again"), Path("results"))


@pytest.mark.parametrize("hidden_files", ["kept", "lost"])
def test_heatmaps_redraws_a_result_folder_without_its_inputs(stored, hidden_files):
    shutil.rmtree("mixed")
    if hidden_files == "lost":
        shutil.rmtree("results/.state")
    assert main(["heatmaps", "results", "--map", "error_probability", "--colormap", "Reds"]) == 0
    for name in INPUTS:
        with Image.open(f"results/overlays/{name}.png") as overlay:
            assert np.asarray(overlay).std() > 10
    assert Path("results/report.html").is_file()  # test_runs.py looks into a page
    assert read_json("results/run.json")["style"]["map"] == "error_probability"


@pytest.mark.parametrize("hidden_files", ["kept", "lost"])
def test_python_opens_a_result_folder_without_its_inputs(stored, hidden_files):
    shutil.rmtree("mixed")
    if hidden_files == "lost":
        shutil.rmtree("results/.state")
    before, results = contents(Path("results")), su.open_results("results")
    assert_records_match_tables(results)
    assert results.metrics == read_json("results/metrics.json")
    estimate = Path("results/estimate.json")
    assert results.estimate == (read_json(estimate) if estimate.exists() else None)
    assert sorted(row["name"] for row in results.images) == sorted(INPUTS)
    for row in results.images:
        labels, entropy = results.labels(row["name"]), results.map(row["name"], "entropy")
        assert np.array_equal(labels == results.run["void"], np.isnan(entropy))
        assert np.nanmean(entropy) == pytest.approx(row["mean_entropy"], rel=1e-5 + stored_rounding(entropy))
        assert np.asarray(results.show(row["name"], "entropy")).std() > 10
    assert contents(Path("results")) == before


def test_a_result_folder_resumes(stored, capsys):
    shutil.copytree("results", "before")
    as_if_made_here(Path("results"))
    assert main(["heatmaps", "results"]) == 0  # the pictures that are not stored
    os.remove("results/.state/picture.npz")
    assert main(["evaluate", "--config", "evaluate.yaml"]) == 0
    assert "resuming: 2 of 3" in capsys.readouterr().err
    assert_same_results(Path("results"), Path("before"))


@before_0_3
def test_a_folder_that_knows_its_inputs_by_size_and_time_refuses_where_those_differ(stored, capsys):
    as_if_made_here(Path("results"))
    Path("mixed/images/picture.png").touch()
    before = contents(Path("results"))
    assert main(["evaluate", "--config", "evaluate.yaml"]) == 1
    assert "picture.png differs in size or time" in capsys.readouterr().err
    assert contents(Path("results")).items() <= before.items() and Path("results/images.csv").exists()


@pytest.mark.parametrize("hidden_files", ["kept", "lost"])
def test_labels_that_were_corrected_later_are_not_replaced(stored, capsys, hidden_files):
    as_if_made_here(Path("results"))
    if hidden_files == "lost":
        shutil.rmtree("results/.state")
    Path("results/maps/picture.npz").unlink()
    labels = Path("results/labels/picture.png")
    labels.write_bytes(corrected := labels.read_bytes() + b"corrected")
    os.utime(labels, (time.time() + 60,) * 2)
    assert main(["evaluate", "--config", "evaluate.yaml"]) == 1
    assert "picture.png has changed" in capsys.readouterr().err and labels.read_bytes() == corrected


def test_an_unfinished_training_run_resumes(stored, capsys):
    identity = read_json("training/train.json")["identity"]
    assert main(["train", "--config", "train.yaml"]) == 0
    assert "after step 3" in capsys.readouterr().err
    assert_same_table(Path("training/history.csv"), Path("expected/history.csv"))
    finished = read_json("training/train.json")
    assert finished["finished"]
    assert all(
        (finished | finished["identity"])[name] == identity[name] for name in identity.keys() - {"multilabel"}
    )
    assert list(su.load_checkpoint("training").classes) == list(CLASSES.values())


@before_0_3
@pytest.mark.parametrize(("scale", "expected"), [(1, None), (0.01, True)])
def test_an_unfinished_folder_of_scaled_rasters_goes_on_reading_their_stored_numbers(stored, scale, expected):
    as_if_made_here(Path("results"))
    folder = ResultFolder("results")
    folder.run.write_text(json.dumps(json.loads(folder.run.read_text()) | {"status": "running"}))
    [raster] = (record for record in map(folder.read_record, folder.names()) if record.kind == "raster")
    with pytest.importorskip("rasterio").open(raster.inputs.images[0].path, "r+") as file:
        file.scales = [scale] * file.count
    run = folder.read_run()
    assert (run.resume_with.get("stored_values"), run.identity.get("stored_values")) == (expected, expected)


@before_0_3
def test_a_training_folder_that_was_given_one_mean_is_still_the_same_run(stored, capsys):
    record = read_json("training/train.json")
    record["identity"] |= {"mean": 0.5, "std": 0.25}
    Path("training/train.json").write_text(json.dumps(record))
    assert main(["train", "--config", "train.yaml", "--mean", "0.5", "--std", "0.25"]) == 0
    assert "after step 3" in capsys.readouterr().err
