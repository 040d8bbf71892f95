"""Estimates and areas in a result folder, from saved probabilities whose truth is drawn from them."""

import re
import shutil

import nibabel
import numpy as np
import pytest
import rasterio
import torch
from monai.metrics import compute_hausdorff_distance
from PIL import Image
from scipy import ndimage
from scipy.stats import spearmanr
from sklearn.metrics import f1_score

import seg_uncertainty as su
from seg_uncertainty.cli import main
from seg_uncertainty.metrics.overlap import hd95
from tests.promises.examples import STORED

CLASSES = ["Background", "lesion"]


def write_set(root, seeds):
    """A lesion of any size, with an outline of any sharpness."""
    for folder in ("images", "masks", "probabilities"):
        (root / folder).mkdir(parents=True)
    for seed in seeds:
        generator = np.random.default_rng(seed)
        inside = generator.uniform(3, 14) - np.hypot(*np.mgrid[-20:20, -24:24])
        chance = 1 / (1 + np.exp(-inside * generator.uniform(0.5, 2)))
        np.save(root / f"probabilities/{seed}.npy", np.stack([1 - chance, chance]).astype(np.float32))
        Image.fromarray((generator.random(chance.shape) < chance).astype(np.uint8)).save(
            root / f"masks/{seed}.png"
        )
        Image.fromarray(generator.integers(0, 256, chance.shape, np.uint8)).save(root / f"images/{seed}.png")
    return {name: root / name for name in ("images", "masks", "probabilities")} | {"classes": CLASSES}


@pytest.fixture(scope="module")
def fitted(tmp_path_factory):
    root = tmp_path_factory.mktemp("estimates")
    return su.calibrate(**write_set(root, range(30)), out=root / "fit")


@pytest.fixture
def new(tmp_path, fitted):
    return write_set(tmp_path, range(100, 112)) | {"calibration": fitted, "out": tmp_path / "out"}


def test_the_estimates_are_near_the_truth_that_stands_beside_them(new, capsys):
    results = su.evaluate(**new)
    for row in results.images:
        truth = np.asarray(Image.open(new["masks"] / f"{row['name']}.png")).ravel()
        assert row["dice"] == pytest.approx(f1_score(truth, results.labels(row["name"]).ravel()))
        assert row["predicted_dice_low"] < row["predicted_dice"] < row["predicted_dice_high"]
        [area] = [each for each in results.areas if (each["name"], each["class"]) == (row["name"], "lesion")]
        assert (area["true_area"], area["unit"]) == (truth.sum(), "pixels")
    misses = [abs(row["predicted_dice"] - row["dice"]) for row in results.images]
    judged, estimate = results.metrics["estimates"], results.estimate
    assert (
        judged["dice"]["mean_absolute_error"] == pytest.approx(np.mean(misses), abs=1e-6)
        and max(misses) < 0.1
    )
    assert judged["areas"]["corrected_error"] < judged["areas"]["counted_error"]
    assert results.metrics["foreground_dice"] == pytest.approx(results.metrics["dice"]["1"])
    for name in ("pixel_accuracy", "miou", "mean_dice", "foreground_dice"):
        assert (
            estimate[name]["value"] == pytest.approx(results.metrics[name], abs=0.02) and estimate["trusted"]
        )
    sentence = f"foreground Dice {estimate['foreground_dice']['value']:.3f} ("
    assert sentence in capsys.readouterr().out
    assert f"{estimate['miou']['value']:.3f} (" in (results.path / "report.html").read_text("utf-8")


def test_a_half_labelled_mask_does_not_judge_the_areas(new):
    for path in new["masks"].iterdir():
        Image.fromarray(np.where(np.arange(48) < 24, Image.open(path), 255).astype(np.uint8)).save(path)
    assert su.evaluate(**new).metrics["estimates"].keys() == {"error_rate", "dice"}


def test_the_order_and_the_background_change_without_predicting_again(new, capsys):
    del new["masks"]
    first = su.predict(**new)
    assert first.run["ranked_by"] == "predicted_dice" and len(first.images) == 12
    assert '"rankedBy": "predicted_dice"' in (first.path / "report.html").read_text("utf-8")
    for background in (None, "LESION"):
        results = su.predict(**new, rank_by="predicted_dice", background=background)
        dice = [row["predicted_dice"] for row in results.images if not row["unfamiliar"]]
        assert dice == sorted(dice) and (min(dice) > 0.9) == bool(background)
        assert "12 of 12 images already done" in capsys.readouterr().err
    with pytest.raises(su.SegUncertaintyError, match="is no class"):
        su.predict(**new, background="sky")


@pytest.mark.parametrize("change", [lambda x: x // 5 + 100, lambda x: ndimage.gaussian_filter(x, 2)])
def test_faint_or_blurred_images_come_first_however_sure_the_model_is(new, change):
    del new["masks"]
    for count, trusted in ((1, True), (5, False)):
        for seed in range(100, 100 + count):
            pixels = np.random.default_rng(seed).integers(0, 256, (40, 48), np.uint8)
            Image.fromarray(change(pixels)).save(new["images"] / f"{seed}.png")
        results = su.predict(**new)
        first = results.images[: results.estimate["unfamiliar"]]
        assert {row["name"] for row in first} >= set(map(str, range(100, 100 + count)))
        low = 0 if trusted else None
        assert all(row["unfamiliar"] and row["predicted_dice_low"] == low for row in first)
        assert results.estimate["trusted"] == trusted == ("reason" not in results.estimate)


def test_a_calibration_on_copies_shows_no_estimate_anywhere_and_still_gives_the_order(new, tmp_path, capsys):
    trusted = su.evaluate(**new | {"out": tmp_path / "trusted"})
    copies = write_set(tmp_path / "copies", range(3))
    for path in [path for kind in ("images", "masks", "probabilities") for path in copies[kind].iterdir()]:
        for copy in "abc":
            shutil.copy(path, path.with_stem(copy + path.stem))
    fitted = su.calibrate(**copies, out=tmp_path / "fit")
    assert "count as 3 images" in capsys.readouterr().out
    results = su.evaluate(**new | {"calibration": fitted})
    assert results.estimate["miou"] == {"value": None, "low": 0, "high": 1}
    assert "estimates" not in results.metrics and "3 distinct images" in capsys.readouterr().out
    for ours, theirs in ((results.images, trusted.images), (results.areas, trusted.areas)):
        estimated = [key for key in theirs[0] if key.startswith(("predicted_", "estimate", "low", "high"))]
        assert len(estimated) >= 4 and all(row[key] is None for row in ours for key in estimated)
    page = (results.path / "report.html").read_text("utf-8")
    assert "predicted_" not in re.search(r'"columns": \[.*?\]', page)[0]
    dice = [row["dice"] for row in results.images if not row["unfamiliar"]]
    assert spearmanr(range(len(dice)), dice).statistic > 0.7


def test_a_calibration_of_the_first_release_gives_no_estimate_and_says_so(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(shutil.copytree(STORED / "0.1.0", tmp_path / "stored"))
    shutil.unpack_archive("results.zip")
    (own := tmp_path / "stored/results/areas.csv").write_text("mine")
    assert main(["evaluate", "--config", "evaluate.yaml", "--overwrite"]) == 1 and own.read_text() == "mine"
    own.unlink()
    assert main(["evaluate", "--config", "evaluate.yaml", "--rank-by", "predicted_dice"]) == 1
    assert main(["evaluate", "--config", "evaluate.yaml", "--overwrite"]) == 0
    assert "holds no estimates" in capsys.readouterr().err
    results = su.open_results("results")
    assert results.estimate is None and "estimate" not in results.areas[0] and "dice" in results.images[0]


def mapped(folder, **options):
    """The area of the bright class, and its unit."""
    layer = torch.nn.Conv2d(1, 2, 1)
    layer.weight.data, layer.bias.data = torch.tensor([0, 2.0]).view(2, 1, 1, 1), torch.tensor([1.0, 0])
    results = su.predict(
        model=layer, one_pass=True, normalization="none", images=folder, out=folder / "out", **options
    )
    return results.areas[1]["area"], results.areas[1]["unit"]


def zone(south, north, degrees):
    """The area between two latitudes on the WGS 84 ellipsoid, over so many degrees of longitude."""
    a, e = 6378137.0, np.sqrt(0.00669437999014)
    sines = np.sin(np.radians([south, north]))
    q = sines / (1 - (e * sines) ** 2) + np.arctanh(e * sines) / e
    return a**2 * (1 - e**2) / 2 * np.radians(degrees) * (q[1] - q[0])


def mercator_latitude(y):
    return np.degrees(np.arctan(np.sinh(y / 6378137)))


@pytest.mark.parametrize(
    ("crs", "transform", "area", "unit"),
    [
        ("EPSG:32616", (0.5, 0, 733e3, 0, -0.5, 3725e3), 30 * 50 * 0.25, "m²"),
        ("EPSG:2263", (3, 4, 1e6, 4, -3, 2e5), 30 * 50 * 25 * (1200 / 3937) ** 2, "m²"),
        ("EPSG:4326", (0.1, 0, 10, 0, -0.1, 66), zone(63, 66, 5), "m²"),
        (
            "EPSG:3857",
            (100, 0, 0, 0, -100, 9e6),
            zone(*mercator_latitude(np.array([9e6 - 3000, 9e6])), np.degrees(5000 / 6378137)),
            "m²",
        ),
        (None, (2, 0, 5, 0, -2, 5), 30 * 50, "pixels"),
    ],
    ids=["projected", "turned, in feet", "degrees", "Web Mercator", "no CRS"],
)
def test_a_rasters_area_is_that_on_the_ground(tmp_path, crs, transform, area, unit):
    place = {"crs": crs, "transform": rasterio.Affine(*transform)}
    with rasterio.open(tmp_path / "map.tif", "w", "GTiff", 50, 70, 1, dtype="uint8", **place) as file:
        file.write((np.mgrid[:70, :50][:1] < 30).astype(np.uint8))
    assert mapped(tmp_path, tile=32) == (pytest.approx(area, rel=1e-6), unit)


@pytest.mark.parametrize(
    ("spacing", "named", "volume"),
    [
        ((0.5, -0.8, 3), "mm", (0.072, "mL")),
        ((0.5, 0.8, 3), "unknown", (0.072, "mL")),
        ((0.01, 0.01, 0.02), "meter", (120, "mL")),
        ((1, 1, 1), "unknown", (60, "voxels")),
    ],
)
def test_a_volume_is_in_millilitres_where_its_spacing_is_known(tmp_path, spacing, named, volume):
    scan = nibabel.Nifti1Image(np.pad(np.ones((3, 4, 5), np.uint8), 2), np.diag([*spacing, 1]))
    scan.header.set_xyzt_units(named)
    scan.to_filename(tmp_path / "scan.nii")
    assert mapped(tmp_path) == (pytest.approx(volume[0], rel=1e-6), volume[1])


@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_surface_distances_are_monais():
    noise = ndimage.gaussian_filter(np.random.default_rng(0).normal(size=(2, 3, 14, 16, 9)), (0, 0, 2, 2, 2))
    labels, target = noise.argmax(axis=1)
    ours = hd95(labels, target, 4, (0.5, 1.0, 3.0))
    hot = [torch.eye(3)[each].movedim(-1, 0)[None] for each in (labels, target)]
    theirs = compute_hausdorff_distance(*hot, include_background=True, percentile=95, spacing=(0.5, 1.0, 3.0))
    assert ours == [*map(pytest.approx, theirs[0].tolist()), None]
