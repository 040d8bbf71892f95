"""Each public data set goes through a short `train` and `evaluate` by flags alone."""

import json
import shutil

import numpy as np
import pytest
from PIL import Image
from sklearn.metrics import jaccard_score

from seg_uncertainty.cli import main
from tests.data.test_public_masks import READINGS
from tests.public_sets import SETS, options

pytestmark = [pytest.mark.slow, pytest.mark.realdata]

SHORT = "--model unet --encoder tu-test_resnet --pretrained false --steps 2 --batch-size 2 --crop 64"
# Training reads every file. Sampling the large sets in full would add minutes and show nothing more.
PART = {"membrane": "1*", "dubai": "*/images/*_001.jpg", "hippocampus": "*_00*", "camseq": "*59.png"}


def flags(given):
    return [part for name, value in given.items() for part in (f"--{name.replace('_', '-')}", value)]


def train_and_evaluate(given, out, **evaluated):
    assert main(["train", *flags(given), *SHORT.split(), "--out", out / "run"]) == 0
    given = {name: value for name, value in given.items() if name != "classes"} | evaluated
    sampling = ["--checkpoint", out / "run" / "model.safetensors", "--samples", 2]
    assert main(["evaluate", *sampling, *flags(given), "--out", out / "results"]) == 0
    return sampling, json.loads((out / "results" / "metrics.json").read_text())


def written_labels(path):
    if path.suffix == ".gz":
        return np.asarray(pytest.importorskip("nibabel").load(path).dataobj)
    return np.asarray(Image.open(path))


@pytest.mark.parametrize("name", SETS)
def test_metrics_match_the_written_labels_and_an_independent_reading(data, tmp_path, name):
    given = options(data, name)
    part = {"image_pattern": PART[name]} if name in PART else {}
    if name == "dubai":
        part["mask_pattern"] = "*/masks/*_001.png"
    _, metrics = train_and_evaluate(given, tmp_path, **part)
    folder = tmp_path / "results" / "labels"
    files = sorted(path for path in folder.rglob("*") if path.is_file())
    truth, labels = [], []
    for path in files:
        stem = given["images"] / path.relative_to(folder).with_suffix("")
        image = min(stem.parent.glob(f"{stem.name}.*"))
        expected, written = READINGS[name][2](image).astype(int), written_labels(path)
        truth.append(expected[expected >= 0])
        labels.append(written[expected >= 0])
    truth, labels = np.concatenate(truth), np.concatenate(labels)
    assert len(files) == metrics["images"] and (name in PART or len(files) == READINGS[name][0])
    assert metrics["pixels"] == len(truth)
    assert metrics["miou"] == pytest.approx(jaccard_score(truth, labels, average="macro"))


@pytest.mark.parametrize("name", ["floods_s1", "floods_s2"])
def test_rasters_keep_their_georeferencing_and_no_data_stays_void(data, tmp_path, name):
    rasterio = pytest.importorskip("rasterio")
    given = options(data, name)
    (original,) = given["images"].iterdir()
    (tmp_path / "images").mkdir()
    # Both rasters declare a no-data value, and neither holds it.
    with rasterio.open(shutil.copyfile(original, tmp_path / "images" / original.name), "r+") as file:
        bands, grid = file.read(), (file.crs, file.transform)
        bands[:, :100, :200] = file.nodata
        file.write(bands)
    hole = np.zeros(bands.shape[1:], bool)
    hole[:100, :200] = True
    sampling, metrics = train_and_evaluate(given | {"images": tmp_path / "images"}, tmp_path)
    assert metrics["pixels"] == ((READINGS[name][2](original) >= 0) & ~hole).sum()
    assert main(["predict", *sampling, "--images", tmp_path / "images", "--out", tmp_path / "predicted"]) == 0
    for out in ("results", "predicted"):
        for kind in ("labels", "maps"):
            with rasterio.open(tmp_path / out / kind / original.name) as file:
                assert (file.crs, file.transform) == grid
                assert ((file.read_masks() == 0) == hole).all()
                assert np.isfinite(file.read()[:, ~hole]).all()


def test_the_published_dubai_table_gets_the_colours_found(data, tmp_path, capsys):
    given = options(data, "dubai", classes="dubai/classes.json")
    assert main(["train", *flags(given), *SHORT.split(), "--out", tmp_path]) != 0
    message = capsys.readouterr().err
    assert "#8429F6" in message and "#3C1098" in message and "Traceback" not in message
