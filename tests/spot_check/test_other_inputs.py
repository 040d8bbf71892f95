"""Rasters, volumes, slides, overlapping classes and the folders of earlier releases."""

import json
import tarfile
from pathlib import Path

import numpy as np
import pytest

import seg_uncertainty as su
from seg_uncertainty.core.errors import InputError
from tests.data.reading import write_raster, write_volume
from tests.promises.examples import STORED
from tests.spot_check.scenes import read_rows, write_rows

pytestmark = pytest.mark.slow

# Olofsson et al. 2014, table 8, with a row for each mapped class. A pixel here stands for 10,000 of theirs.
STRATA = [20, 15, 320, 645]
SAMPLES = [(66, 0, 5, 4), (0, 55, 8, 12), (1, 0, 153, 11), (2, 1, 9, 313)]


@pytest.fixture
def mapped(tmp_path, monkeypatch):
    rasterio = pytest.importorskip("rasterio")
    monkeypatch.chdir(tmp_path)
    labels = np.repeat(np.arange(4, dtype=np.uint8), STRATA).reshape(1, 25, 40)
    for name in ("labels.tif", "scene.tif"):
        write_raster(name, labels, transform=rasterio.Affine(3000, 0, 44e4, 0, -3000, 4e6))
    su.predict(labels="labels.tif", images="scene.tif", classes=4, out="results")
    return labels[0]


def test_points_from_elsewhere_give_the_published_figures(mapped):
    rows = []
    for stratum, counts in enumerate(SAMPLES):
        pixels = np.resize(np.argwhere(mapped == stratum), (sum(counts), 2)).tolist()
        answers = np.repeat(range(4), counts).tolist()
        rows += [
            {"name": "scene.tif", "x": x, "y": y, "answer": at}
            for (y, x), at in zip(pixels, answers, strict=True)
        ]
    found = su.assess("results", points=write_rows("points.csv", rows), out="csv")
    assert found["pixel_accuracy"]["value"] == pytest.approx(0.9465, abs=5e-5)
    assert 1.96 * found["pixel_accuracy"]["standard_error"] == pytest.approx(0.018, abs=1e-3)
    hectares = [
        [round(row["area"][key] / 1e4) for row in found["classes"]] for key in ("value", "standard_error")
    ]
    assert hectares[0] == [21_158, 11_686, 285_770, 581_386]
    assert hectares[1][0] == 3_142
    assert [round(row["recall"]["value"], 2) for row in found["classes"]] == [0.75, 0.85, 0.93, 0.96]

    shapely, raw = pytest.importorskip("shapely"), pytest.importorskip("pyogrio.raw")
    points = shapely.points([(44e4 + 3000 * row["x"] + 2900, 4e6 - 3000 * row["y"] - 100) for row in rows])
    for name in ("points.gpkg", "points.geojson"):
        answers = [np.array([row["answer"] for row in rows])]
        raw.write(name, shapely.to_wkb(points), answers, ["Answer"], geometry_type="Point", crs="EPSG:32630")
        assert su.assess("results", points=name, out="layer")["classes"] == found["classes"]
    with pytest.raises(InputError, match="line 2 lies outside scene, which is 40×25"):
        su.assess("results", points=write_rows("points.csv", [rows[0] | {"y": 25}]), out="csv")


def test_a_map_is_answered_in_its_geojson(mapped):
    warp = pytest.importorskip("rasterio.warp")
    su.ask("results", count=60, out="check")
    layer = json.loads(Path("check/questions.geojson").read_text())
    for feature in layer["features"]:
        [east], [north] = warp.transform(
            "EPSG:4326", "EPSG:32630", *zip(feature["geometry"]["coordinates"], strict=True)
        )
        column, row = (east - 44e4) / 3000 - 0.5, (4e6 - north) / 3000 - 0.5
        assert (column, row) == pytest.approx(
            (feature["properties"]["x"], feature["properties"]["y"]), abs=1e-4
        )
        feature["properties"]["answer"] = int(mapped[round(row), round(column)])
    Path("check/questions.geojson").write_text(json.dumps(layer))
    su.ask("results", count=70, out="check")
    found = su.assess("check", answers="check/questions.geojson")
    assert (found["answered"], found["design"]["name"]) == (60, "stratified")
    assert [row["area"]["value"] / 9e6 for row in found["classes"]] == pytest.approx(STRATA)
    assert found["pixel_accuracy"]["low"] < 0.97 < found["pixel_accuracy"]["value"] == 1
    assert found["pixel_accuracy"]["standard_error"] > 0


def test_volumes_of_different_voxels_give_millilitres(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    truth = np.zeros((6, 5, 4), np.uint8)
    truth[1:4, :2, 1:] = 1
    for folder, voxels in (("images", truth), ("masks", truth), ("labels", np.roll(truth, 1, 0))):
        Path(folder).mkdir()
        for name, side in (("fine", 10), ("coarse", 20)):
            write_volume(f"{folder}/{name}.nii.gz", voxels, np.diag([side, side, side, 1]))
    su.predict(labels="labels", images="images", classes=2, out="results")
    assert len(su.ask("results", count=300, out="check")) == 2 * truth.size
    found = su.assess("check", masks="masks")["classes"][1]
    assert (found["unit"], found["area"]["value"]) == ("mL", pytest.approx(18 * (1 + 8)))
    assert found["recall"]["value"] == pytest.approx(2 / 3)
    for row in read_rows("check/answers.csv"):
        assert row["answer"] == f"class_{truth[int(row['x']), int(row['y']), int(row['z'])]}"


@pytest.mark.filterwarnings("ignore:the page has reduced pictures")
@pytest.mark.parametrize(
    ("archive", "folders"),
    [
        ("0.1.0-runs/runs.tar.xz", "finished/[3ot]*[dn]"),
        ("0.2.0-features/features.tar.xz", "finished/[bs][ycl]*"),
    ],
)
def test_the_folders_of_earlier_releases_can_be_checked(archive, folders, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with tarfile.open(STORED / archive) as stored:
        stored.extractall(filter="data")
    paths = sorted(Path().glob(folders))
    assert len(paths) >= 3
    for path in paths:
        before = (path / "run.json").read_bytes()
        rows = su.ask(path, count=30, out=path.name)
        answers = write_rows("answers.csv", [{"id": row["id"], "answer": "0"} for row in rows])
        found = su.assess(path.name, answers=answers)
        assert sum(each["answered"] for each in found.get("by_class", {"": found}).values()) == len(rows)
        assert (path / "run.json").read_bytes() == before
