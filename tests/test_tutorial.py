"""Every command of the tutorial runs. Its first step is the demo, so this is the demo's test too."""

import json
import re
from pathlib import Path

import nbformat
import numpy as np
import pytest
from PIL import Image

import seg_uncertainty as su
from seg_uncertainty.second_opinion import probe
from tests.manual import examples, read_page, run_commands
from tests.second_opinion.encoders import tiny_encoder
from tools.docs.tutorial import NOTEBOOK, notebook

EXAMPLES = examples(read_page("docs/tutorial.md"))


def test_the_notebook_is_the_page_and_holds_no_outputs():
    stored = nbformat.read(NOTEBOOK, 4)
    assert stored == notebook(), "run python -m tools.docs tutorial"
    cells = [re.sub(r"^(%%bash\n|%)", "", cell.source) for cell in stored.cells if cell.cell_type == "code"]
    assert cells == [code.strip() for _, code in EXAMPLES]


def read_json(path):
    return json.loads(Path(path).read_text(encoding="utf-8"))


def check_the_demo(said):
    """In its folder."""
    results, checked = su.open_results("results"), read_json("check/assessment.json")
    truth = results.metrics
    assert truth["miou"] > 0.75 and truth["error_detection"]["entropy"]["auroc"] > 0.85
    assert checked["answered"] == 300 and checked["miou"]["value"] == pytest.approx(truth["miou"], abs=0.1)
    row = "mIoU +{value:.3f} +{low:.3f} to {high:.3f} +{truth:.3f}"
    assert re.search(row.format(**checked["miou"], truth=truth["miou"]), said)

    doubts = {false: [row["doubt"] for row in results.objects if row["false"] == false] for false in (0, 1)}
    assert np.mean(doubts[1]) > np.mean(doubts[0])

    page = Path("results/report.html").resolve()
    assert said.splitlines()[-1] == f"Open the review page in a browser: {page}"
    for section in ("top-objects", "checked", "measured"):
        assert f'id="{section}"' in page.read_text(encoding="utf-8")
    with Image.open("demo.png") as picture:
        assert np.asarray(picture).std() > 20


def keep_two_images(split):
    for kind in ("images", "masks"):
        for file in sorted(Path("data", split, kind).iterdir())[2:]:
            file.unlink()


@pytest.mark.slow
def test_the_demo_ends_on_a_spot_check_and_the_tutorial_goes_on_to_adapt(tmp_path, monkeypatch, capsys):
    (_, demo), (_, change_folder), *steps = EXAMPLES
    monkeypatch.chdir(tmp_path)
    run_commands(demo)
    monkeypatch.chdir(change_folder.removeprefix("cd ").strip())
    check_the_demo(capsys.readouterr().out)

    # The other steps are cut short, and download nothing.
    keep_two_images("test")
    keep_two_images("val")
    monkeypatch.setattr(probe, "_STEPS", (20, 20))
    encoder = ["--opinion-model", str(tiny_encoder(tmp_path / "encoder"))]
    for language, code in steps:
        if language == "python":
            exec(code, {})
        else:
            run_commands(code, {"evaluate": encoder, "adapt": [*encoder, "--steps", "2"]})

    assert "disagreement" in su.open_results("second").metrics["error_detection"]
    assert len(list(Path("second/suggestions").iterdir())) == 2
    assert read_json("second-check/assessment.json")["answered"] == 300
    adapted = read_json("adapted/adapt.json")
    assert (adapted["teacher"], adapted["basis"], adapted["scored"]) == ("answers", "masks", 2)
    assert su.load_checkpoint("adapted").classes.names == ("background", "nucleus")
