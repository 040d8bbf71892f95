"""What a result folder holds, read back by other libraries."""

import json
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from PIL import Image

from seg_uncertainty.core.classes import VOID, ClassTable
from seg_uncertainty.data.items import Item
from seg_uncertainty.results.reader import Results
from tests.results.folders import complete, geotiff, maps_from, new_run, picture, rows, running, write


def scene(shape):
    """Random labels and variances, with a corner of no-data."""
    rng = np.random.default_rng(1)
    labels, variance = rng.integers(0, 3, shape), rng.uniform(0, 0.2, shape).astype(np.float32)
    labels[:5, :7], variance[:5, :7] = VOID, np.nan
    return {"labels": labels, "variance": variance}


def user_ids(labels):
    return np.select([labels == 0, labels == 1, labels == 2], [1, 5, 9], 0)


def test_a_picture_keeps_the_users_ids_and_colours(tmp_path):
    made, out = scene((24, 32)), tmp_path / "out"
    complete(out, [picture(tmp_path, "sub/é b.1")], results={"sub/é b.1": {**made, "side": 10}})
    labels = Image.open(out / "labels/sub/é b.1.png")
    assert labels.mode == "P"
    np.testing.assert_array_equal(labels, user_ids(made["labels"]))
    preview = (
        Image.open(out / "previews/labels/sub/é b.1.png").convert("RGBA").resize((32, 24), Image.NEAREST)
    )
    for shown in (labels.convert("RGB"), preview):
        assert (np.asarray(shown)[made["labels"] == 0][:, :3] == (255, 0, 0)).all()
    np.testing.assert_array_equal(np.asarray(preview)[..., 3] == 0, made["labels"] == VOID)
    saved = np.load(out / "maps/sub/é b.1.npz")
    for name, values in maps_from(made["variance"]).items():
        np.testing.assert_array_equal(saved[name], values, strict=True)
    (row,) = rows(out / "images.csv")
    assert float(row["score"]) == pytest.approx(np.nanmean(made["variance"], dtype=float), rel=1e-6)
    assert (row["pixels"], row["width"], row["height"]) == (str(24 * 32 - 35), "32", "24")
    assert json.loads((out / "run.json").read_text())["classes"][0] == {
        "id": 1,
        "name": "road",
        "color": "#ff0000",
    }


@pytest.mark.parametrize(
    ("ids", "ignore", "void", "mode"),
    [
        (range(300), None, 65535, "I;16"),
        (range(256), None, 65535, "I;16"),
        ((0, 1000), 255, 255, "I;16"),
        ((0, 255), None, 254, "P"),
        ((0, 1), -1, 255, "P"),
        ((0, 1), 11, 11, "P"),
    ],
)
def test_any_ids_and_void_can_be_written(tmp_path, ids, ignore, void, mode):
    classes = ClassTable.of({id: f"c{id}" for id in ids})
    labels = np.arange(24 * 32).reshape(24, 32) % (len(ids) + 1) - 1
    results = {"a": {"labels": labels, "target": labels, "variance": np.where(labels < 0, np.nan, 0.1)}}
    complete(tmp_path / "out", [picture(tmp_path, "a")], classes=classes, ignore=ignore, results=results)
    saved = Image.open(tmp_path / "out/labels/a.png")
    assert saved.mode == mode
    np.testing.assert_array_equal(saved, np.where(labels < 0, void, np.array(ids)[labels]))


def test_no_name_overwrites_another(tmp_path):
    names = ["a.jpg", "a.png", "a", "a/b", "b/a", "lock", "index", "a.pic", "scales/variance", ".hidden"]
    items = [Item(name, picture(tmp_path, str(number)).image) for number, name in enumerate(names)]
    results = {name: {"variance": 0.01 * (number + 1)} for number, name in enumerate(names)}
    complete(tmp_path / "out", items, results=results)
    for name in names:
        assert np.load(tmp_path / f"out/maps/{name}.npz")["variance"][0, 0] == np.float32(
            results[name]["variance"]
        )
    assert [row["name"] for row in rows(tmp_path / "out/images.csv")] == names[::-1]
    assert complete(tmp_path / "out", items) == []


@pytest.mark.parametrize("shape", [(1, 1), (1, 700), (700, 2)])
def test_thin_and_wholly_void_pictures_are_written(tmp_path, shape):
    items, out = [picture(tmp_path, name, shape) for name in ("empty", "full")], tmp_path / "out"
    target = np.ones(shape, int)
    results = {
        "empty": {"labels": VOID, "variance": np.nan, "target": VOID * target},
        "full": {"target": target},
    }
    complete(out, items, results=results)
    assert [(r["name"], r["score"], r["error_rate"]) for r in rows(out / "images.csv")] == [
        ("full", "0.01", "1.0"),
        ("empty", "", ""),
    ]
    assert "NaN" not in (out / "records.jsonl").read_text()
    assert Image.open(out / "overlays/full.png").width >= 224


def test_tables_rank_and_box_what_was_planted(tmp_path):
    items = [picture(tmp_path, name, (60, 90)) for name in ("calm", "weak", "strong")]
    weak, strong, target = np.zeros((60, 90)), np.zeros((60, 90)), np.zeros((60, 90), int)
    weak[5:15, 60:80], strong[30:50, 10:22], target[40:50, 50:75] = 0.05, 0.2, 2
    results = {
        "calm": {"variance": 0, "target": target},
        "weak": {"variance": weak},
        "strong": {"variance": strong},
    }
    complete(out := tmp_path / "out", items, results=results, rank_by="variance")
    assert [row["name"] for row in rows(out / "images.csv")] == ["strong", "weak", "calm"]
    keys = ("rank", "name", "x", "y", "width", "height", "class_id")
    assert [[row[key] for key in keys] for row in rows(out / "regions.csv")] == [
        ["1", "strong", "10", "30", "12", "20", "1"],
        ["2", "weak", "60", "5", "20", "10", "1"],
    ]
    (error,) = rows(out / "label_errors.csv")
    assert [error[key] for key in (*keys, "labelled")] == ["1", "calm", "50", "40", "25", "10", "1", "car"]
    assert [row["region"] for row in (*rows(out / "regions.csv"), error)] == ["1", "1", "1"]
    record = next(Results(out).records())
    box = record.view.box(record.regions[0].start, record.regions[0].stop, record.shape)
    assert box == pytest.approx([10 / 90, 30 / 60, 12 / 90, 20 / 60], abs=1e-4)


def test_a_geotiff_keeps_its_place_and_its_no_data(tmp_path):
    rasterio = pytest.importorskip("rasterio")
    item, made = geotiff(tmp_path, "scene", (300, 530)), scene((300, 530))
    complete(tmp_path / "out", [item], results={"scene": {**made, "side": 112}})
    with (
        rasterio.open(item.image) as source,
        rasterio.open(tmp_path / "out/labels/scene.tif") as labels,
        rasterio.open(tmp_path / "out/maps/scene.tif") as maps,
    ):
        for saved in (labels, maps):
            assert (saved.crs, saved.transform) == (source.crs, source.transform)
            np.testing.assert_array_equal(saved.read_masks(1) == 0, made["labels"] == VOID)
        np.testing.assert_array_equal(labels.read(1), user_ids(made["labels"]))
        assert labels.colormap(1)[5] == (0, 255, 0, 255)
        expected = maps_from(made["variance"])
        assert maps.descriptions == tuple(expected)
        np.testing.assert_array_equal(maps.read(), list(expected.values()))


def test_a_geotiff_keeps_its_control_points(tmp_path):
    rasterio = pytest.importorskip("rasterio")
    points = [
        rasterio.control.GroundControlPoint(r, c, 10 + c / 99, 50 - r / 99)
        for r, c in ((0, 0), (0, 9), (9, 0))
    ]
    complete(tmp_path / "out", [geotiff(tmp_path, "radar", (20, 30), gcps=points, crs="EPSG:4326")])
    with rasterio.open(tmp_path / "out/maps/radar.tif") as saved:
        assert [(p.row, p.col, p.x, p.y) for p in saved.gcps[0]] == [(p.row, p.col, p.x, p.y) for p in points]
        assert saved.gcps[1] == "EPSG:4326"


def test_a_large_raster_is_drawn_reduced_with_boxes_at_full_size(tmp_path):
    pytest.importorskip("rasterio")
    variance = np.zeros((90, 5000), np.float32)
    variance[30:60, 4200:4500] = 0.2
    item, out = geotiff(tmp_path, "strip", variance.shape), tmp_path / "out"
    complete(out, [item], results={"strip": {"variance": variance, "side": 448}})
    assert Image.open(out / "overlays/strip.png").width == 1667
    (row,) = rows(out / "regions.csv")
    assert [row[key] for key in ("x", "y", "width", "height")] == ["4200", "30", "300", "30"]


@pytest.mark.parametrize("kind", ["Nifti1Image", "Nifti2Image"])
def test_a_volume_keeps_its_affine_and_shows_its_most_uncertain_slices(tmp_path, kind):
    nibabel = pytest.importorskip("nibabel")
    affine = np.array([[0, -1.5, 0, 10], [2, 0, 0, -20], [0, 0, -3, 5], [0, 0, 0, 1]])
    scan = getattr(nibabel, kind)(np.random.default_rng(0).uniform(0, 9e4, (20, 16, 12)), affine)
    scan.set_data_dtype("int16")  # stored with a slope, which the results must not inherit
    scan.set_qform(affine, code=1)
    scan.to_filename(tmp_path / "scan.nii")
    made = scene((20, 16, 12))
    made["variance"] *= 1e-3
    made["variance"][8:14, 9:14, 7:10] = [0.1, 0.12, 0.11]
    made["labels"][7:15, 8:15, 7:10] = 1
    complete(
        out := tmp_path / "out",
        [Item("scan", tmp_path / "scan.nii")],
        results={"scan": {**made, "side": 9}},
        rank_by="variance",
    )
    for path, expected in (
        ("labels/scan", user_ids(made["labels"])),
        ("maps/scan.variance", made["variance"]),
    ):
        saved = nibabel.load(out / f"{path}.nii.gz")
        np.testing.assert_array_equal(saved.dataobj, expected)
        np.testing.assert_allclose([saved.affine, saved.get_qform()], [affine, affine], atol=1e-5)
    (record,) = Results(out).records()
    assert record.view.slices[:3] == [8, 9, 7]
    (row,) = rows(out / "regions.csv")
    assert [int(row[key]) for key in ("x", "y", "z", "width", "height", "depth")] == [8, 9, 7, 6, 5, 3]
    shown = np.asarray(Image.open(out / "previews/variance/scan.jpg").convert("L"))
    box = record.view.box(record.regions[0].start, record.regions[0].stop, record.shape)
    left, top, width, height = (np.tile(record.view.preview_size, 2) * box).round().astype(int)
    assert shown[top + 2 : top + height - 2, left + 2 : left + width - 2].min() > 150


@pytest.mark.slow
def test_rasters_written_at_once_do_not_disturb_each_other(tmp_path):
    rasterio = pytest.importorskip("rasterio")
    # Together they overflow the block cache that GDAL shares between files.
    made, run = scene((1200, 1200)), new_run(tmp_path / "out")
    items = [geotiff(tmp_path, name, (1200, 1200)) for name in "abcd"]
    with running(run), ThreadPoolExecutor(4) as threads:
        list(threads.map(lambda item: write(run, item, **made, side=224), items))
    for name in "abcd":
        with rasterio.open(tmp_path / f"out/maps/{name}.tif") as maps:
            np.testing.assert_array_equal(maps.read(1), made["variance"])
