"""A map, a predictor and a file format from outside the package reach the files, the metrics and the page."""

import re

import numpy as np
import pytest
import torch
from sklearn.metrics import roc_auc_score

import seg_uncertainty as su
from seg_uncertainty.core.maps import MAPS
from seg_uncertainty.data.formats import FORMATS
from seg_uncertainty.data.result_formats import RESULT_FORMATS, ResultFormat
from tests.manual import examples, read_page

SHAPE = (40, 56)


@pytest.fixture
def added(monkeypatch):
    """What the example in docs/architecture.md adds, for the length of one test."""
    [code] = [code for language, code in examples(read_page("docs/architecture.md")) if language == "python"]
    maps, formats, names = dict(MAPS), list(FORMATS), {}
    exec(code, names)
    yield names
    FORMATS[:] = formats
    for name in MAPS.keys() - maps.keys():
        del MAPS[name]


@pytest.fixture
def data(tmp_path, monkeypatch):
    """Two arrays, and masks that differ from a threshold of 0.5 mostly where the arrays are dark."""
    monkeypatch.chdir(tmp_path)
    generator, pairs = np.random.default_rng(0), {}
    for name in "ab":
        grey = generator.random(SHAPE, np.float32)
        pairs[name] = grey, ((grey > 0.5) ^ (generator.random(SHAPE) > 0.5 + grey)).astype(np.uint8)
        for folder, values in zip(("images", "masks"), pairs[name], strict=True):
            (tmp_path / folder).mkdir(exist_ok=True)
            np.save(f"{folder}/{name}.npy", values)
    return pairs


FLAGS = {"images": "images", "masks": "masks", "classes": 2}


@pytest.mark.parametrize("tile", [None, 16])
def test_they_reach_the_files_the_metrics_and_the_page(added, data, tile):
    results = su.evaluate(model=added["Threshold"](), **FLAGS, map="light", tile=tile, out="out")
    for name, (grey, _) in data.items():
        np.testing.assert_array_equal(results.labels(name), grey > 0.5)
        with np.load(f"out/maps/{name}.npz") as saved:
            assert sorted(saved) == ["confidence", "entropy", "light"]
            np.testing.assert_allclose(saved["light"], grey - 0.5, rtol=1e-3, atol=1e-6)
    grey, truth = (np.concatenate([pair[side].ravel() for pair in data.values()]) for side in range(2))
    # Half of its values are negative, and the low ones are the doubtful ones.
    expected = roc_auc_score((grey > 0.5) != truth, -grey)
    assert results.metrics["error_detection"]["light"]["auroc"] == pytest.approx(expected, abs=1e-3)
    assert expected > 0.8 and results.metrics["classes"][0]["mean_variance"] is None
    assert results.run["ranked_by"] == "soft_dice"
    [row] = [row for row in results.images if row["name"] == "a"]
    assert row["mean_light"] == pytest.approx(data["a"][0].mean() - 0.5, abs=1e-6)
    page = (results.path / "report.html").read_text("utf-8")
    assert re.search(r'<option value="light" selected>Light', page) and MAPS["light"].meaning in page
    assert (results.path / "previews/light/a.jpg").is_file()


def test_the_predictor_can_be_calibrated(added, data):
    model = added["Threshold"]()
    su.calibrate(model=model, **FLAGS, out="fit.safetensors")
    results = su.evaluate(model=model, **FLAGS, calibration="fit.safetensors", map="entropy", out="out")
    scores = results.metrics["error_detection"]
    assert scores["error_probability"]["auroc"] > scores["confidence"]["auroc"] + 0.1


def test_a_format_may_write_results_of_its_own_kind(added, data, monkeypatch):
    class NpyResults(ResultFormat):
        reader = added["NpySource"]
        label_suffix, map_suffix, marker_suffix = ".npy", ".{map}.npy", ".arr"

        def write_results(self, source, files, labels, maps):
            for path, values in ((files.labels, labels), *((files.maps[m], maps[m]) for m in maps)):
                path.parent.mkdir(exist_ok=True)
                np.save(path, values)

        def read_maps(self, paths):
            yield (), {map: np.load(path) for map, path in paths.items()}

    added["NpySource"].kind = "array"
    monkeypatch.setitem(RESULT_FORMATS, "array", NpyResults())
    options = {"model": added["Threshold"](), **FLAGS, "map": "light", "out": "out"}
    results, grey = su.evaluate(**options), data["b"][0]
    np.testing.assert_array_equal(np.load("out/labels/b.npy"), grey > 0.5)
    np.testing.assert_array_equal(results.labels("b"), grey > 0.5)
    np.testing.assert_allclose(
        su.heatmaps("out", map="entropy").map("b", "light"), grey - 0.5, rtol=1e-3, atol=1e-6
    )
    su.evaluate(**options | {"images": "images/a.npy", "overwrite": True})
    assert not list(results.path.rglob("b.*"))


def test_a_map_without_a_record_is_refused_before_anything_is_written(added, data, tmp_path):
    del MAPS["light"]
    with pytest.raises(su.SegUncertaintyError, match="no map 'light'"):
        su.evaluate(model=added["Threshold"](), **FLAGS, map="entropy", out="out")
    assert not (tmp_path / "out").exists()


def test_an_extra_map_cannot_hide_a_field():
    prediction = su.Prediction.from_probs(torch.full((1, 2, 3, 3), 0.5))
    with pytest.raises(su.SegUncertaintyError, match="another name"):
        su.Prediction(**vars(prediction) | {"extra_maps": {"variance": prediction.entropy}})
