import json
import shutil
import subprocess
import sys

import numpy as np
import pytest
from PIL import Image

import seg_uncertainty as su
from seg_uncertainty.cli import main
from seg_uncertainty.commands.heatmaps import heatmaps
from seg_uncertainty.core.errors import InputError
from seg_uncertainty.data.items import Item
from seg_uncertainty.report import previews as module
from tests.results.folders import complete, contents, geotiff, picture

RAMP = np.linspace(0, 1, 32)
RESULTS = {"a": {"variance": 0.002 + 0.01 * RAMP}, "b": {"variance": 0.002 + 0.1 * RAMP}}


@pytest.fixture
def items(tmp_path):
    return [picture(tmp_path, name) for name in RESULTS]


@pytest.fixture
def out(tmp_path, items):
    complete(tmp_path / "out", items, results=RESULTS)
    return tmp_path / "out"


def pictures(folder):
    return {
        name: data for name, data in contents(folder).items() if name.startswith(("overlays", "previews"))
    }


def test_redrawing_equals_drawing_for_every_kind_of_input(tmp_path, items):
    nibabel, _ = pytest.importorskip("nibabel"), pytest.importorskip("rasterio")
    nibabel.Nifti1Image(np.ones((8, 9, 32), np.uint8), np.eye(4)).to_filename(tmp_path / "scan.nii")
    items += [Item("scan", tmp_path / "scan.nii"), geotiff(tmp_path, "scene", (20, 32))]
    results = RESULTS | {"scan": RESULTS["a"], "scene": RESULTS["b"]}
    style = {"map": "entropy", "colormap": "Viridis", "limits": (0.0, 0.5)}
    complete(tmp_path / "one", items, results=results)
    complete(tmp_path / "two", items, results=results, **style)
    before = contents(tmp_path / "one")
    heatmaps(tmp_path / "one", **style)
    assert pictures(tmp_path / "one") == pictures(tmp_path / "two")
    after = contents(tmp_path / "one")
    one, two = (su.open_results(tmp_path / name).run for name in ("one", "two"))
    assert (one["style"], one["scales"]) == (two["style"], two["scales"])
    assert after["records.jsonl"] == (tmp_path / "two/records.jsonl").read_bytes()
    assert after["overlays/a.png"] != before["overlays/a.png"]
    assert all(
        after[name] == before[name] for name in before if name.startswith(("maps", "labels", "images.csv"))
    )


@pytest.mark.parametrize("limits", [None, "auto"])
def test_one_value_has_one_colour_across_the_run(out, limits):
    heatmaps(out, limits=limits)
    first, second = (np.asarray(Image.open(out / f"overlays/{name}.png")) for name in "ab")
    np.testing.assert_array_equal(first[:, :7], second[:, :7])  # both maps start at 0.002
    np.testing.assert_array_equal(first[168:], second[168:])  # the colour bar
    assert first[:168, -7:].mean() < second[:168, -7:].mean()
    scale = json.loads((out / "run.json").read_text())["scales"]["variance"]
    assert (scale["low"], scale["high"]) == pytest.approx((0.002, 0.102) if limits else (1e-4, 0.3), rel=0.02)


def test_a_run_resumed_in_another_style_has_one_style(out, items, tmp_path):
    items.append(picture(tmp_path, "c"))
    assert complete(out, items, results=RESULTS, colormap="gray") == ["c"]
    complete(tmp_path / "clean", items, results=RESULTS, colormap="gray")
    assert pictures(out) == pictures(tmp_path / "clean")


def test_an_interrupted_redraw_is_repaired_by_the_next_run(out, items, monkeypatch):
    before, draw = pictures(out), module._draw_maps

    def interrupted(*arguments):
        draw(*arguments)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(module, "_draw_maps", interrupted)
        heatmaps(out, colormap="gray")
    assert complete(out, items) == []
    assert pictures(out) == before


def test_it_needs_neither_the_inputs_nor_the_hidden_state_nor_torch(out, tmp_path):
    shutil.rmtree(out / ".state")
    shutil.rmtree(tmp_path / "in")
    moved = out.rename(tmp_path / "moved")
    script = "import sys; from seg_uncertainty.cli import main; sys.modules['torch'] = None; sys.exit(main())"
    command = [sys.executable, "-c", script, "heatmaps", moved, "--map", "confidence", "--limits", "0.8,1"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "2 overlays of confidence, on a scale from 0.8 to 1" in done.stdout


@pytest.mark.parametrize("damage", ["missing", "cut", "resized"])
def test_damaged_maps_are_named_and_the_rest_are_drawn(out, items, capsys, damage):
    path, before = out / "maps/a.npz", pictures(out)
    if damage == "resized":
        np.savez(path, **{name: values[:3] for name, values in np.load(path).items()})
    elif damage == "cut":
        path.write_bytes(path.read_bytes()[:999])
    else:
        path.unlink()
    assert main(["heatmaps", out, "--limits", "auto"]) == 3
    assert str(path) in capsys.readouterr().err
    assert pictures(out)["overlays/a.png"] == before["overlays/a.png"]
    assert pictures(out)["overlays/b.png"] != before["overlays/b.png"]
    assert "The pictures of a could not be drawn again" in (out / "report.html").read_text("utf-8")
    path.unlink(missing_ok=True)
    assert complete(out, items, results=RESULTS) == ["a"]
    assert pictures(out) == before and "stale" not in su.open_results(out).run


def test_without_any_maps_nothing_is_touched(out):
    shutil.rmtree(out / "maps")
    before = contents(out)
    with pytest.raises(InputError, match="maps are gone"):
        heatmaps(out, colormap="gray")
    assert contents(out) == before


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"map": "error_probability"}, "needs a --calibration"),
        ({"colormap": "viridus"}, "try viridis"),
        ({"limits": (1.0, 0.0)}, "lower first"),
        ({"limits": (-1e308, 1e308)}, "1e30"),
        ({"limits": (1e-60, 1.0)}, "1e-30"),
    ],
)
def test_a_bad_option_changes_nothing(out, options, message):
    before = contents(out)
    with pytest.raises(InputError, match=message):
        heatmaps(out, **options)
    assert contents(out) == before


def test_a_damaged_listing_is_named(out):
    (out / "records.jsonl").write_text("{")
    with pytest.raises(InputError, match=r"list of records .* is damaged"):
        su.heatmaps(out, overwrite=True)


def test_another_folder_is_refused_and_left_alone(tmp_path):
    with pytest.raises(InputError, match=r"no run\.json"):
        heatmaps(tmp_path)
    assert not list(tmp_path.iterdir())
