"""What `evaluate` draws and says of saved probabilities whose every value is known."""

import json

import numpy as np
import pytest
from matplotlib import colormaps
from PIL import Image

import seg_uncertainty as su

GREY = 100


def write_inputs(folder, probs, mask):
    for name in ("images", "masks", "probs"):
        (folder / name).mkdir()
    Image.new("RGB", mask.shape[::-1], (GREY,) * 3).save(folder / "images/a.png")
    Image.fromarray(mask.astype(np.uint8)).save(folder / "masks/a.png")
    np.save(folder / "probs/a.npy", probs.astype(np.float32))
    return {"images": folder / "images", "probabilities": folder / "probs", "out": folder / "out"}


def guess(folder, classes):
    return write_inputs(folder, np.full((classes, 20, 24), 1 / classes), np.zeros((20, 24)))


def colour(results):
    return np.asarray(Image.open(results.path / "overlays/a.png"))[5, 5, :3]


def doubt_over_grey(opacity):
    top = 255 * np.array(colormaps["inferno"](1.0)[:3])
    return pytest.approx(opacity * top + (1 - opacity) * GREY, abs=5)


@pytest.mark.parametrize("classes", [2, 3])
def test_a_pure_guess_gets_the_most_doubtful_colour_at_the_chosen_opacity(classes, tmp_path):
    results = su.predict(**guess(tmp_path, classes), classes=classes)
    assert colour(results) == doubt_over_grey(0.5)
    results = su.heatmaps(results, map="confidence", opacity=0.8)
    assert colour(results) == doubt_over_grey(0.8)
    assert np.asarray(results.show("a"))[5, 5] == doubt_over_grey(0.8)


def test_a_folder_keeps_its_stored_scales_but_not_limits_that_were_asked_for(tmp_path):
    options = guess(tmp_path, 2) | {"classes": 2}
    path = su.predict(**options).path / "run.json"
    run = json.loads(path.read_text())
    run["scales"]["entropy"]["high"] = 1.5
    path.write_text(json.dumps(run))

    assert su.predict(**options).run["scales"]["entropy"]["high"] == 1.5
    scales = su.heatmaps(path.parent, map="confidence", limits=(0.1, 0.2)).run["scales"]
    assert (scales["entropy"]["high"], scales["confidence"]["low"]) == (1.5, 0.1)
    assert su.heatmaps(path.parent).run["scales"]["confidence"]["low"] == 0.5


def test_the_three_largest_confusions_are_named(tmp_path, capsys):
    confusion = [[40, 5, 0], [20, 10, 1], [0, 9, 15]]
    true, predicted = (np.repeat(axis, np.ravel(confusion)).reshape(10, 10) for axis in np.indices((3, 3)))
    inputs = write_inputs(tmp_path, 0.1 + 0.7 * np.moveaxis(np.eye(3)[predicted], -1, 0), true)
    results = su.evaluate(**inputs, masks=tmp_path / "masks", classes=["sky", "road", "car"])
    assert results.metrics["confusion"] == confusion
    said = "road taken for sky, 20%; car taken for road, 9%; sky taken for road, 5%\n"
    assert said in capsys.readouterr().out
