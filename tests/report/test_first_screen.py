"""The leading figure, the requirements, the worst classes and the next command."""

import html
import re
import shlex
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

import seg_uncertainty as su
from seg_uncertainty.cli import main
from seg_uncertainty.cli.flags import parse_options
from seg_uncertainty.commands import all_commands
from seg_uncertainty.report.next_step import next_step
from seg_uncertainty.report.page import usual_parts, write_report
from seg_uncertainty.report.scorecard import Score, measured_scorecard

IMAGES = "-it's $(new) <b>"
SAVED = {"probabilities": "saved", "images": IMAGES, "classes": "background,cat,dog"}


@pytest.fixture(autouse=True)
def scene(tmp_path, monkeypatch):
    """Of 400 pixels, 40 are cat and 40 dog. The model finds half of the cat, and all of the dog."""
    monkeypatch.chdir(tmp_path)
    mask = np.zeros((20, 20), np.uint8)
    mask[:2], mask[2:4] = 1, 2
    for folder in (IMAGES, "masks", "saved"):
        Path(folder).mkdir()
    for folder in (IMAGES, "masks"):
        Image.fromarray(mask).save(f"{folder}/a.png")
    mask[0] = 0
    np.save("saved/a.npy", np.float32(0.1 + 0.7 * np.eye(3)[mask]))


def text_of(folder, id):
    page = Path(folder, "report.html").read_text("utf-8")
    part = re.search(rf'<(\w+) id="{id}".*?</\1>', page, re.S)[0]
    return " ".join(html.unescape(re.sub("<.*?>", " ", part)).split())


def parsed(command):
    _, name, *words = shlex.split(command)
    return name, parse_options(all_commands()[name], name, words)


def next_options(folder):
    return parsed("seg-uncertainty" + text_of(folder, "next").split("seg-uncertainty")[1])


def test_small_structures_lead_with_their_dice_and_requirements_outlast_a_redrawing():
    with pytest.raises(su.SegUncertaintyError, match="do not meet"):
        su.evaluate(**SAVED, masks="masks", require=["miou>=0.9", "pixel_accuracy>90%"], out="out")
    assert main(["heatmaps", "out", "--map", "confidence"]) == 0
    assert text_of("out", "quality").startswith(f"Foreground Dice {(2 / 3 + 1) / 2:.3f} The overlap")
    assert text_of("out", "requirements") == (
        f"Not met mIoU ≥ 0.9 : it is {(320 / 340 + 0.5 + 1) / 3:.3f}, measured against the masks. "
        "Met Pixel accuracy > 90% : it is 95.0%, measured against the masks."
    )
    assert text_of("out", "worst").endswith("cat 0.500 dog 1.000")
    name, options = next_options("out")
    assert (name, options.masks, options.images) == ("calibrate", Path("masks"), Path(IMAGES))


def test_without_a_background_the_miou_leads_unless_other_figures_are_given():
    results = su.evaluate(**SAVED | {"classes": "grass,cat,dog"}, masks="masks", out="out")
    assert text_of("out", "quality").startswith("mIoU 0.814")
    checked = replace(
        measured_scorecard(results), basis="checked", figures={"miou": Score(0.7, 0.6, 0.8)}, coverage=0.95
    )
    write_report(results, usual_parts(results, checked))
    assert text_of("out", "quality").startswith("mIoU 0.700 95% interval 0.600 to 0.800")
    assert text_of("out", "by-masks").startswith("Measured against the masks, it is 0.814")
    name, options = next_options("out")
    assert (name, options.second_opinion, options.answers) == ("predict", True, Path("answers.csv"))


def test_after_answers_from_masks_the_next_step_says_where_they_are():
    su.ask(su.predict(**SAVED, out="out"), count=50, out="check")
    su.assess("check", masks="masks")
    assert "answers.csv is in the spot check's folder" in text_of("out", "next")
    assert next_options("out")[1].answers == Path("PATH/TO/answers.csv")


@pytest.mark.parametrize(
    ("settings", "identity", "basis", "commands"),
    [
        ({"calibration": "fit"}, {"calibration": "0"}, "estimated", ["ask", "assess"]),
        ({"checkpoint": ["run"], "probabilities": [], "samples": 5}, {}, "checked", ["adapt"]),
        ({"checkpoint": ["a.onnx"], "probabilities": []}, {"calibration": "0"}, "checked", ["select"]),
        ({"calibration": "fit"}, {"calibration": "0"}, "measured", ["predict"]),
    ],
)
def test_each_later_step_is_a_command_that_the_program_takes(settings, identity, basis, commands):
    results = su.evaluate(**SAVED, masks="masks", out="out")
    scorecard, run = replace(measured_scorecard(results), basis=basis), results.run_record
    results.run_record = run.replace(settings=run.settings | settings, identity=run.identity | identity)
    if basis != "measured":
        results.metrics = None
    assert [parsed(command)[0] for command in next_step(results, scorecard).commands] == commands


def test_the_next_command_repeats_the_options_and_hides_what_it_cannot_give(tmp_path):
    su.predict(**SAVED, no_data=-1, limits=(0, 1), compact=True, overwrite=True, out="my results")
    assert "not known yet" in text_of("my results", "quality")
    name, options = next_options("my results")
    given = su.open_results("my results").run["settings"]
    changes = {"second_opinion": True, "overwrite": False, "out": "my results-second-opinion"}
    assert (name, options.to_json()) == ("predict", given | changes)

    classes = {0: "background", 1: "cat", 2: "dog"}
    su.predict(**SAVED | {"images": tmp_path / IMAGES, "classes": classes}, out=tmp_path / "out")
    options = next_options("out")[1]
    assert (options.images, options.classes) == (Path("PATH/TO", IMAGES), "PATH/TO/classes")

    network = {"model": torch.nn.Conv2d(3, 3, 1), "classes": 3, "one_pass": True, "normalization": "unit"}
    su.predict(**network, images=IMAGES, out="live")
    assert "--model-factory PATH/TO/model_factory" in text_of("live", "next")
