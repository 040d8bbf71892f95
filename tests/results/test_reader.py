import shutil
import subprocess
import sys

import numpy as np
import pytest
from PIL import Image

import seg_uncertainty as su
from seg_uncertainty.core.classes import VOID
from seg_uncertainty.data.items import Item
from tests.results.folders import CLASSES, complete, geotiff, new_run, picture, running

SHAPES = {"0001": (24, 32), "=scene": (300, 280), "'scan": (8, 9, 5)}


def fields(shape):
    generator = np.random.default_rng(0)
    variance, labels = generator.uniform(0, 0.2, shape).astype(np.float32), generator.integers(0, 3, shape)
    variance[0, 0], labels[0, 0] = np.nan, VOID
    return {"variance": variance, "labels": labels}


@pytest.fixture(scope="module")
def written(tmp_path_factory):
    nibabel, root = pytest.importorskip("nibabel"), tmp_path_factory.mktemp("reader")
    nibabel.Nifti1Image(np.ones(SHAPES["'scan"], np.uint8), np.eye(4)).to_filename(root / "scan.nii")
    items = [
        picture(root, "0001"),
        geotiff(root, "=scene", SHAPES["=scene"]),
        Item("'scan", root / "scan.nii"),
    ]
    complete(root / "out", items, results={name: fields(shape) for name, shape in SHAPES.items()})
    return root / "out"


@pytest.fixture
def out(written, tmp_path):
    return shutil.copytree(written, tmp_path / "out")


@pytest.mark.parametrize("state", ["kept", "lost"])
def test_each_kind_of_result_reads_back(out, state):
    if state == "lost":
        shutil.rmtree(out / ".state")
    results = su.open_results(str(out))
    for name, shape in SHAPES.items():
        expected = fields(shape)
        np.testing.assert_array_equal(results.labels(name), np.take([*CLASSES.ids, 0], expected["labels"]))
        np.testing.assert_array_equal(results.map(name, "entropy"), 4 * expected["variance"])


def test_tables_have_types_and_the_users_own_text(written):
    results = su.open_results(written)
    rows = {row["name"]: row for row in results.images}
    assert rows.keys() == SHAPES.keys() and [row["rank"] for row in results.images] == [1, 2, 3]
    assert (rows["0001"]["pixels"], rows["0001"]["depth"], rows["'scan"]["depth"]) == (24 * 32 - 1, None, 5)
    assert rows["=scene"]["score"] == pytest.approx(np.nanmean(fields(SHAPES["=scene"])["variance"]))
    assert {row["class"] for row in results.regions} <= set(CLASSES) and results.regions
    assert (results.metrics, results.estimate, results.label_errors) == (None, None, [])
    assert sum(row["pixels"] for row in results.areas if row["name"] == "0001") == 24 * 32 - 1


def test_show_draws_what_heatmaps_would(out):
    shown = {name: su.open_results(out).show(name, "confidence") for name in SHAPES}
    results = su.heatmaps(out, map="confidence")
    for name, picture_ in shown.items():
        with Image.open(out / "overlays" / f"{name}.png") as overlay:
            assert picture_.tobytes() == overlay.tobytes() == results.show(name).tobytes()
    assert picture_._repr_png_().startswith(b"\x89PNG")


def test_what_is_not_there_is_named(out):
    results = su.open_results(out)
    (out / "images.csv").write_text("rank,name\n1\n")
    (out / "labels" / "0001.png").write_bytes(b"")
    for read, message in (
        (lambda: results.labels("0002"), "no results of '0002'"),
        (lambda: results.labels("0001"), r"0001\.png"),
        (lambda: results.map("0001", "error_probability"), "needs a --calibration"),
        (lambda: results.show("0001", "doubt"), "no map 'doubt'"),
        (lambda: results.images, "images.csv is damaged"),
        (lambda: su.open_results(out.parent), "no run.json"),
    ):
        with pytest.raises(su.SegUncertaintyError, match=message):
            read()


def test_an_unfinished_run_has_its_maps_but_no_summary(out):
    with running(new_run(out)):
        results = su.open_results(out)
    assert results.map("0001", "variance").shape == SHAPES["0001"]
    with pytest.raises(su.SegUncertaintyError, match="has not finished"):
        assert results.metrics


def test_it_needs_no_torch(written):
    script = "import sys; sys.modules['torch'] = None; import seg_uncertainty as su; "
    script += "print(su.open_results(sys.argv[1]).show('0001').mode)"
    done = subprocess.run([sys.executable, "-c", script, written], capture_output=True, text=True)
    assert done.stdout == "RGB\n", done.stderr
