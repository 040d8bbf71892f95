"""Self-taught second opinions, objects, spot checks, adaptations, selections, and borrowed networks."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch
from PIL import Image

import seg_uncertainty as su
from seg_uncertainty.cli import main
from tests.promises import features, no_masks
from tests.promises.compare import (
    NOISE,
    assert_holds,
    assert_records_match_tables,
    assert_same_results,
    assert_same_table,
    read_arrays,
    read_json,
    read_table,
)
from tests.promises.folders import as_if_made_here, without_bf16
from tests.promises.no_masks import ADAPT, ASK, ASSESS, PROBE, SELECT, SELF_TAUGHT
from tests.results.folders import contents

pytestmark = pytest.mark.slow
# Those of an assessment that hold no sentences, and no checksum of a page.
ASSESSED = (
    *("format", "pixel_accuracy", "miou", "mean_dice", "foreground_dice", "classes", "confusion", "coverage"),
    *("questions", "answered", "unsure", "skipped", "void", "source", "people", "design", "results"),
)


@pytest.fixture(params=no_masks.ARCHIVES, autouse=True)
def unpacked(request, tmp_path, monkeypatch):
    no_masks.unpack(request.param, tmp_path)
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def in_float32():
    with without_bf16():
        yield


def run(line):
    return main(line.split())


def at_home(folder):
    for state in Path(folder).rglob(".state"):
        as_if_made_here(state.parent)


def stamps(paths):
    return {path: (path.stat().st_ino, path.stat().st_mtime_ns) for path in paths}


def assert_same_folders(new, old):
    assert_same_results(new, old)
    for table in ("objects.csv", "counts.csv"):
        if (old / table).exists():
            assert_same_table(new / table, old / table)
    for path in old.glob("suggestions/*"):
        assert (suggested(new, path.name) == suggested(old, path.name)).all()


def suggested(folder, file):
    with Image.open(folder / "suggestions" / file) as labels:
        return np.asarray(labels)


def assert_nearly_the_same_maps(new, old):
    """For features that are rounded to 256 levels or to bf16, where another CPU may round the other way."""
    found, promised = read_arrays(new), read_arrays(old)
    assert promised
    for name, values in promised.items():
        if values.dtype == np.float32:
            assert np.abs(found[name] - values).mean() < NOISE, name
        else:
            np.testing.assert_array_equal(found[name], values, err_msg=name)


@pytest.mark.parametrize("hidden_files", ["kept", "lost"])
def test_each_result_folder_opens_whole_and_is_left_as_it_was(hidden_files):
    folders = [state.parent for state in Path().rglob(".state")]
    for hidden in [*Path().rglob(".state"), *Path().rglob(".second-opinion")] * (hidden_files == "lost"):
        shutil.rmtree(hidden)
    before = contents(Path())
    assert len(folders) > len(no_masks.FOLDERS)
    for folder in folders:
        assert_records_match_tables(su.open_results(folder))
    assert contents(Path()) == before


@pytest.mark.parametrize("name", ["taught", "counted"])
def test_a_folder_of_objects_is_drawn_again_without_its_inputs(name):
    shutil.rmtree("data")
    folder = Path("finished", name)
    kept = {path: path.read_bytes() for path in (*folder.glob("*.csv"), *folder.glob("spot_check.json"))}
    su.heatmaps(folder)
    assert (folder / "report.html").is_file()
    assert {path: path.read_bytes() for path in kept} == kept


@pytest.mark.parametrize("name", [name for name in no_masks.FOLDERS if name not in SELF_TAUGHT])
def test_a_checkpoint_or_calibration_gives_the_same_results(name, in_float32):
    no_masks.write_folder(name, "again")
    assert_same_folders(Path("again"), Path("finished", name))


def test_a_calibration_that_was_fitted_in_bf16_gives_nearly_those_in_this_cpus_precision():
    assert su.load_calibration("bf16-calibration.safetensors").second_opinion.precision == "bf16"
    if not (torch.backends.mkldnn.is_available() and torch.ops.mkldnn._is_mkldnn_bf16_supported()):
        pytest.skip("needs bf16 in oneDNN")
    no_masks.write_folder("bf16", "again")
    assert_nearly_the_same_maps(Path("again"), Path("finished/bf16"))


@pytest.mark.parametrize("cache", ["kept", "deleted"])
@pytest.mark.parametrize("name", SELF_TAUGHT)
def test_a_folder_resumes_with_the_second_opinion_that_it_has(name, cache, in_float32):
    old = Path("finished", name)
    folder = shutil.copytree(old, Path("resumed"))
    at_home(folder)
    if cache == "deleted":
        shutil.rmtree(folder / ".second-opinion/features")
    (folder / "maps/4.npz").unlink()
    done = stamps([folder / PROBE, *folder.glob("maps/*")])
    no_masks.write_folder(name, folder)
    assert stamps(done) == done
    (assert_same_folders if cache == "kept" else assert_nearly_the_same_maps)(folder, old)
    if (old / "spot_check.json").exists():
        assert read_json(folder / "spot_check.json") == read_json(old / "spot_check.json")


def test_a_folders_second_opinion_judges_an_image_that_is_added(in_float32):
    at_home(folder := Path("finished/taught"))
    with Image.open("data/images/0.png") as picture:
        picture.rotate(90).save("data/images/new.png")
    done = stamps([folder / PROBE, *folder.glob("maps/*")])
    no_masks.write_folder("taught", folder)
    assert stamps(done) == done
    assert su.open_results(folder).map("new", "disagreement").std() > 0
    assert "new" in [row["name"] for row in read_table(folder / "objects.csv")[1]]


def test_stored_answers_teach_a_stored_folder(in_float32):
    at_home(folder := Path("finished/taught"))
    features.run(f"{no_masks.FOLDERS['taught']} --device cpu --answers answers.csv", folder)
    found, promised = (
        np.ravel([su.open_results(each).map(name, "error_probability") for name in "01234"])
        for each in (folder, "finished/answered")
    )
    assert np.corrcoef(found, promised)[0, 1] > 0.5  # it is fitted anew


def assert_assessed_as(promised):
    assert run(ASSESS) == 0
    assert_holds(read_json("check/assessment.json"), promised, "assessment.json")


@pytest.mark.parametrize("results", ["kept", "lost"])
def test_a_spot_check_gives_the_same_figures_from_the_same_answers(results):
    promised = read_json("check/assessment.json")
    assert read_json("finished/taught/spot_check.json") == promised
    if results == "lost":
        shutil.rmtree("finished")
    assert_assessed_as({key: promised[key] for key in ASSESSED})
    assert read_json("check/assessment.json").keys() >= promised.keys()


def test_ask_adds_to_a_spot_check_and_its_answers_still_count():
    at_home("finished/taught")
    asked, promised = read_table("check/questions.csv")[1], read_json("check/assessment.json")
    assert run(f"{ASK} {len(asked) + 10}") == 0
    now = read_table("check/questions.csv")[1]
    assert len(now) == len(asked) + 10
    for new, old in zip(now, asked, strict=False):
        assert_holds(new, {key: old[key] for key in ("id", "name", "x", "y")}, "questions.csv")
    assert_assessed_as({key: promised[key] for key in ("pixel_accuracy", "miou", "classes", "answered")})


def test_a_selection_is_replaced_only_with_overwrite():
    at_home("finished/taught")
    before = contents(Path("selection"))
    assert run(SELECT) == 1
    assert contents(Path("selection")).items() >= before.items()
    assert run(f"{SELECT} --count 1 --overwrite") == 0
    assert len([*Path("selection/images").iterdir()]) == 1  # it knew the earlier pictures as its own


def test_a_finished_adaptation_is_scored_again_without_training(in_float32):
    at_home("adapted")
    promised = read_json("adapted/adapt.json")
    done = stamps(map(Path, ("adapted/model.safetensors", f"adapted/teacher/{PROBE}")))
    shutil.rmtree("adapted/scores/answers/after")
    assert run(f"{ADAPT} adapted") == 0
    assert stamps(done) == done
    lasting = promised.keys() - {"version", "format_version", "identity"}
    assert_holds(read_json("adapted/adapt.json"), {key: promised[key] for key in lasting}, "adapt.json")
    weights = safetensors.torch.load_file(Path("adapted", promised["weights"]))
    torch.testing.assert_close(su.load_checkpoint("adapted", features.network()).model.state_dict(), weights)


def test_an_interrupted_adaptation_resumes(in_float32, capsys):
    at_home("interrupted")
    done = stamps([Path("interrupted/teacher", PROBE), *Path("interrupted/teacher/suggestions").iterdir()])
    history = read_table("interrupted/history.csv")[1]
    assert history and not read_json("interrupted/adapt.json")["finished"]
    assert run(f"{ADAPT} interrupted") == 0
    assert "after step 25" in capsys.readouterr().err and stamps(done) == done
    assert read_table("interrupted/history.csv")[1][: len(history)] == history
    found, promised = read_json("interrupted/adapt.json"), read_json("adapted/adapt.json")
    assert found["finished"] and found["scored"] == promised["scored"]
    assert found["miou"]["after"] == pytest.approx(promised["miou"]["after"], abs=0.05)
