import numpy as np
import tifffile

import seg_uncertainty as su
from seg_uncertainty.results.fields import FieldCollector
from tests.commands.runs import Scene, network


def test_a_picture_whose_maps_do_not_fit_is_not_told_to_lower_the_tile(tmp_path, monkeypatch):
    def add(*arguments):
        raise MemoryError

    scene = Scene.make(tmp_path, 1)
    monkeypatch.setattr(FieldCollector, "add", add)
    assert scene.run("predict") == 3
    (failure,) = scene.json("out/run.json")["failed"]
    assert "held whole" in failure["error"] and "--tile" not in failure["error"]


def bordered(root, fill):
    """One float picture, whose top rows hold `fill`."""
    scene = Scene.make(root, 1)
    pixels = scene.tensor("im0")[0].permute(1, 2, 0).numpy().copy()
    pixels[:6] = fill
    (root / "images" / "im0.png").unlink()
    tifffile.imwrite(root / "images" / "im0.tif", pixels, photometric="rgb")
    return scene


def test_no_data_gives_the_results_of_nan_and_is_part_of_the_run(tmp_path, capsys):
    for name in ("nan", "fill"):
        (tmp_path / name).mkdir()
    nan, fill = bordered(tmp_path / "nan", np.nan), bordered(tmp_path / "fill", np.finfo(np.float32).min)
    assert nan.run("evaluate") == fill.run("evaluate", "out", "--no-data", "-3.4e38") == 0
    assert "warning" not in capsys.readouterr().err
    assert np.isnan(fill.maps("im0")["entropy"][:6]).all()
    np.testing.assert_equal(fill.maps("im0"), nan.maps("im0"))
    assert fill.json("out/metrics.json") == nan.json("out/metrics.json")
    shown = [np.asarray(su.open_results(scene.root / "out").show("im0")) for scene in (fill, nan)]
    np.testing.assert_array_equal(*shown)
    assert fill.run("evaluate", "out", "--no-data", "-3.401e38") != 0
    assert "no_data was -3.4e+38, now -3.401e+38" in capsys.readouterr().err


def test_an_undeclared_fill_value_is_no_data(tmp_path):
    scene = bordered(tmp_path, -9999)
    assert scene.run("predict") == 0
    entropy = scene.maps("im0")["entropy"]
    assert np.isnan(entropy[:6]).all() and np.isfinite(entropy[6:]).all()


def test_training_leaves_no_data_out_of_its_statistics(tmp_path):
    scene = bordered(tmp_path, -9999)
    data = {"images": tmp_path / "images", "masks": tmp_path / "masks", "classes": 3}
    options = {"steps": 1, "batch_size": 2, "crop": 32, "device": "cpu", **data}
    checkpoint = su.train(model=network(), out=tmp_path / "run", **options)
    expected = tifffile.imread(scene.root / "images" / "im0.tif")[6:].mean(axis=(0, 1), dtype=float)
    np.testing.assert_allclose(checkpoint.normalization.mean, expected)
