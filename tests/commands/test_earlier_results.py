"""Results outlive their inputs, and a folder keeps the warnings of the run that made it."""

import json
import os
import shutil

import pytest

import seg_uncertainty as su
from seg_uncertainty.core.errors import warn
from seg_uncertainty.results.folder import ResultFolder
from tests.commands.runs import Scene
from tests.commands.test_resume import before_sampling
from tests.fuzzing import mutations, result_or_one_line
from tests.results.folders import complete, contents, picture


@pytest.fixture
def scene(tmp_path):
    return Scene.make(tmp_path, count=2)


@pytest.mark.parametrize("folder", ["images", "masks"])
def test_results_stay_while_a_drive_is_away_and_count_when_it_is_back(scene, folder, capsys):
    (drive := scene.root / "drive").mkdir()
    link = scene.root / folder / "im1.png"
    link.symlink_to(link.rename(drive / "im1.png"))
    assert scene.run("evaluate") == 0
    before = {name: data for name, data in contents(scene.root / "out").items() if "im1" in name}
    drive.rename(scene.root / "away")
    assert scene.run("evaluate") in (0, 3)
    assert before.items() <= contents(scene.root / "out").items()
    assert scene.json("out/metrics.json")["images"] == 1 and "such as im1" in capsys.readouterr().err
    (scene.root / "away").rename(drive)
    assert scene.run("evaluate") == 0
    assert "2 of 2 images already done" in capsys.readouterr().err


def test_other_files_of_the_same_names_are_refused_and_moved_ones_are_not(scene, capsys):
    assert scene.run("predict") == 0
    moved = shutil.copytree(scene.root / "images", scene.root / "moved")
    assert scene.run("predict", "out", "--images", moved) == 0
    assert "warning" not in capsys.readouterr().err
    scene.add("im1", 7)
    assert scene.run("predict") == 1
    assert f"holds results of {moved / 'im1.png'}" in capsys.readouterr().err


@pytest.mark.filterwarnings("ignore::seg_uncertainty.SegUncertaintyWarning")
def test_warnings_are_kept_for_as_long_as_they_hold(scene, monkeypatch):
    path = scene.root / "images" / "im0.png"
    before_sampling(monkeypatch, lambda name: name == "im0" and warn("im0 is odd"))
    shutil.copy(path, scene.root / "images" / "<b>alone.png")
    for _ in range(2):  # the second run does not open the image again
        assert scene.run("evaluate") == 0
        unpaired, own = scene.json("out/run.json")["warnings"]
        assert "<b>alone.png" in unpaired and own == "im0 is odd"
    page = (scene.root / "out" / "report.html").read_text("utf-8")
    assert "<li>images left out for want of a mask: &lt;b&gt;alone.png</li>" in page
    monkeypatch.undo()
    scene.add("im0", 7)
    os.remove(scene.root / "images" / "<b>alone.png")
    assert scene.run("evaluate") == 0
    assert scene.json("out/run.json")["warnings"] == []


@pytest.mark.filterwarnings("ignore::seg_uncertainty.SegUncertaintyWarning")
@pytest.mark.slow
def test_a_damaged_record_gives_a_result_or_one_line(tmp_path):
    out, items = tmp_path / "out", [picture(tmp_path, "a", (8, 8))]
    complete(out, items)
    sound = su.open_results(out).run | {"stale": [], "warnings": ["one"], "sampling": {"device": "cpu"}}
    uses = (
        lambda: su.open_results(out).show("a", "entropy"),
        lambda: su.heatmaps(out),
        lambda: complete(out, items),
    )
    accepted = 0
    for run in mutations(sound, 150):
        for use in uses:
            (out / "run.json").write_text(json.dumps(run))
            with result_or_one_line(run):
                ResultFolder(out).read_run()
                accepted += 1
                use()
    assert 30 < accepted < 300
