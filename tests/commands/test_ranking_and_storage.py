"""--rank-by, --keep-maps and --compact, for each kind of input."""

import numpy as np
import pytest
from PIL import Image

import seg_uncertainty as su
from seg_uncertainty.report.verdict import better_ranking
from tests.commands.runs import MAPS, network
from tests.results.folders import contents, geotiff

NAMES = ("picture", "raster", "volume")


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    nibabel, rasterio = pytest.importorskip("nibabel"), pytest.importorskip("rasterio")
    root, generator = tmp_path_factory.mktemp("kinds"), np.random.default_rng(0)
    (images := root / "in").mkdir()

    def patches(*shape):
        levels = np.kron(generator.integers(1, 246, shape, np.uint8), np.ones((8,) * len(shape), np.uint8))
        return levels + generator.integers(0, 10, levels.shape, np.uint8)

    Image.fromarray(patches(12, 16)).save(images / "picture.png")
    with rasterio.open(geotiff(images, "raster", (256, 256)).image, "r+") as file:
        file.nodata = 0
        file.write(patches(32, 32) * np.tri(256, dtype=np.uint8), 1)
    nibabel.Nifti1Image(patches(4, 4, 1), np.eye(4)).to_filename(images / "volume.nii")
    common = {"model": network(channels=1), "normalization": "unit", "samples": 4, "plan": False}
    return lambda out, **options: su.predict(**common, images=images, out=root / out, **options)


@pytest.fixture(scope="module")
def usual(run):
    return run("usual")


@pytest.mark.parametrize("map", ["entropy", "confidence"])
def test_the_chosen_map_orders_the_images_and_finds_the_regions(run, map):
    results = run(map, rank_by=map)
    doubt = {name: abs((map == "confidence") - results.map(name, map).astype(float)) for name in NAMES}
    expected = sorted(((np.nanmean(values), name) for name, values in doubt.items()), reverse=True)
    assert [(pytest.approx(row["score"], abs=2e-4), row["name"]) for row in results.images] == expected
    assert results.run["ranked_by"] == map and len(results.regions) >= 3
    for row in results.regions:
        assert 0.1 < row["score"] / row["pixels"] <= np.nanmax(doubt[row["name"]]) + 1e-5


def test_a_finished_folder_is_ranked_again_without_sampling(run, usual, capsys):
    run("again")
    for options, expected in (({"rank_by": "confidence"}, run("fresh", rank_by="confidence")), ({}, usual)):
        capsys.readouterr()
        found = run("again", **options)
        assert "3 of 3 images already done" in capsys.readouterr().err
        assert (found.images, found.regions) == (expected.images, expected.regions)
        assert found.run["ranked_by"] == expected.run["ranked_by"]


def test_only_the_kept_maps_are_stored_and_shown(run, usual, capsys):
    results = run("kept", keep_maps=["entropy", "confidence"])
    assert (results.run["maps"], results.run["style"]["map"]) == (["entropy", "confidence"], "entropy")
    assert (results.images, results.regions) == (usual.images, usual.regions)
    assert not [name for name in contents(results.path) if "variance" in name]
    for name in NAMES:
        np.testing.assert_array_equal(results.map(name, "confidence"), usual.map(name, "confidence"))
    assert su.heatmaps(results, map="confidence").run["style"]["map"] == "confidence"
    with pytest.raises(su.SegUncertaintyError, match=r"no variance map.*--keep-maps"):
        results.map("picture", "variance")
    with pytest.raises(su.SegUncertaintyError, match="keep_maps was"):
        run("kept")
    with pytest.raises(su.SegUncertaintyError, match="must include it"):
        run("kept", keep_maps="entropy", map="confidence")
    capsys.readouterr()
    assert run(
        "kept", keep_maps=["confidence", "entropy"], map="entropy", rank_by="mutual_information"
    ).images
    assert "already done" not in capsys.readouterr().err


def test_maps_are_rounded_by_default_and_the_figures_are_not(run, usual):
    exact = run("exact", full_precision=True)
    for name in NAMES:
        for map in MAPS:
            assert usual.map(name, map).dtype == np.float32
            np.testing.assert_allclose(usual.map(name, map), exact.map(name, map), rtol=1e-3, atol=0)
        assert not np.array_equal(usual.map(name, "entropy"), exact.map(name, "entropy"), equal_nan=True)
    assert (usual.images, usual.metrics) == (exact.images, exact.metrics)
    with pytest.raises(ValueError, match="give one of them"):
        run("both", full_precision=True, compact=True)


def test_compact_maps_are_the_exact_ones_in_half_precision(run):
    results, usual = run("compact", compact=True), run("full", full_precision=True)
    for name in NAMES:
        for map in MAPS:
            np.testing.assert_array_equal(results.map(name, map), usual.map(name, map).astype(np.float16))
        sizes = [
            sum(path.stat().st_size for path in each.path.glob(f"maps/{name}*")) for each in (results, usual)
        ]
        assert sizes[0] < 0.8 * sizes[1]
    assert results.images == usual.images
    assert su.heatmaps(results, limits="auto").run["scales"]["variance"]["high"] > 0


def test_a_clearly_better_order_is_pointed_out():
    figures = {"variance": 0.30, "entropy": 0.50, "confidence": 0.48, "single_pass": 0.9}
    metrics = {"error_detection": {name: {"ap": ap, "auroc": 0.8} for name, ap in figures.items()}}
    assert "AP 0.300 against 0.500). Add --rank-by entropy" in better_ranking(metrics, "variance")
    assert better_ranking(metrics, "confidence") is better_ranking(None, "variance") is None
