"""The files that each release wrote still open, and still mean the same."""

import csv
import json
import os
import shutil
from pathlib import Path

import nibabel
import numpy as np
import pytest
import rasterio
from PIL import Image

import seg_uncertainty as su
from seg_uncertainty.cli import main
from tests.promises import examples
from tests.promises.examples import CLASSES, VOID

INPUTS = ("picture", "raster", "volume")


def assert_holds(found, promised, where="the file"):
    """Everything promised is there, to within rounding and a near tie. Keys may be added."""
    if isinstance(promised, dict):
        for key, value in promised.items():
            assert key in found, f"{where} has lost {key}"
            assert_holds(found[key], value, f"{where}: {key}")
    elif isinstance(promised, list):
        assert len(found) == len(promised), where
        for pair in zip(found, promised, strict=True):
            assert_holds(*pair, where)
    else:
        assert found == (pytest.approx(promised, abs=0.01) if isinstance(promised, float) else promised), (
            where
        )


def read_json(path):
    return json.loads(Path(path).read_bytes())


def read_table(path):
    with open(path, encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))


def read_arrays(results):
    """Every label and map, read as a user's program would."""
    with Image.open(results / "labels/picture.png") as labels, np.load(results / "maps/picture.npz") as maps:
        arrays = {"picture": np.asarray(labels), "palette": labels.getpalette(), **maps}
    for path in results.glob("*/raster.tif"):
        with rasterio.open(path) as raster:
            name = path.parent.name
            arrays[f"{name} place"] = [raster.crs.to_epsg(), raster.nodata, *raster.transform]
            arrays |= {f"{name} {band}": raster.read(n) for n, band in enumerate(raster.descriptions, 1)}
    for path in results.glob("*/volume*.nii.gz"):
        volume = nibabel.load(path)
        arrays |= {path.name: np.asarray(volume.dataobj), f"{path.name} place": volume.affine}
    return {name: np.asarray(values) for name, values in arrays.items()}


def assert_same_arrays(found, promised):
    for name, values in promised.items():
        assert found[name].dtype == values.dtype, name
        np.testing.assert_allclose(1.0 * found[name], 1.0 * values, rtol=1e-3, atol=1e-4, err_msg=name)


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


def test_a_config_gives_the_same_result_folder(stored):
    assert main(["evaluate", "--config", "evaluate.yaml", "--out", "again"]) == 0
    old, new = stored / "results", stored / "again"
    assert_same_arrays(read_arrays(new), read_arrays(old))
    assert_holds(read_json(new / "metrics.json"), read_json(old / "metrics.json"))
    run = read_json(old / "run.json")
    assert run.keys() <= read_json(new / "run.json").keys()
    lasting = ("format", "status", "classes", "void", "images", "failed", "ranked_by", "scales")
    assert_holds(read_json(new / "run.json"), {key: run[key] for key in lasting})
    for table in ("images.csv", "regions.csv", "label_errors.csv"):
        before, now = (
            (folder / table).read_text("utf-8").splitlines()[0].split(",") for folder in (old, new)
        )
        assert now[: len(before)] == before


@pytest.mark.parametrize("hidden_files", ["kept", "lost"])
def test_heatmaps_redraws_a_result_folder_without_its_inputs(stored, hidden_files):
    shutil.rmtree("mixed")
    if hidden_files == "lost":
        shutil.rmtree("results/.state")
    assert main(["heatmaps", "results", "--map", "error_probability", "--colormap", "Reds"]) == 0
    for name in INPUTS:
        with Image.open(f"results/overlays/{name}.png") as overlay:
            assert np.asarray(overlay).std() > 10
        assert name in Path("results/report.html").read_text("utf-8")
    assert read_json("results/run.json")["style"]["map"] == "error_probability"


def test_a_result_folder_resumes(stored, capsys):
    def as_if_made_here(record):
        for key in ("image", "mask"):
            path, _, changed = record[key]
            os.utime(path, ns=(changed, changed))
            record[key] = [str(Path(path).resolve()), os.stat(path).st_size, os.stat(path).st_mtime_ns]

    examples.edit_records(stored / "results", as_if_made_here)
    assert main(["heatmaps", "results"]) == 0  # the pictures that are not stored
    metrics = read_json("results/metrics.json")
    os.remove("results/.state/picture.npz")
    assert main(["evaluate", "--config", "evaluate.yaml"]) == 0
    assert "resuming: 2 of 3" in capsys.readouterr().err
    assert_holds(read_json("results/metrics.json"), metrics)
    assert sorted(row["name"] for row in read_table("results/images.csv")) == sorted(INPUTS)


def test_an_unfinished_training_run_resumes(stored, capsys):
    assert main(["train", "--config", "train.yaml"]) == 0
    assert "after step 3" in capsys.readouterr().err
    found, promised = read_table("training/history.csv"), read_table("expected/history.csv")
    for column in promised[0]:
        before, now = ([float(row[column]) for row in rows] for rows in (promised, found))
        assert now == pytest.approx(before, rel=2e-3), column
    assert list(su.load_checkpoint("training").classes) == list(CLASSES.values())
