"""The tutorial, through its notebook. Its first step is the demo, so this is the demo's test too."""

import csv
import re

import nbformat
import numpy as np
import pytest
from PIL import Image

import seg_uncertainty as su
from tests.data.reading import mask_of
from tests.manual import examples, read_page
from tests.training.toy import history
from tools.docs.tutorial import NOTEBOOK, TILE, execute, notebook


def test_the_notebook_is_the_page_and_holds_no_outputs():
    stored = nbformat.read(NOTEBOOK, 4)
    assert stored == notebook(), "run python -m tools.docs tutorial"
    cells = [re.sub(r"^(%%bash\n|%)", "", cell.source) for cell in stored.cells if cell.cell_type == "code"]
    assert cells == [code.strip() for _, code in examples(read_page("docs/tutorial.md"))]


@pytest.mark.slow
def test_the_demo_finds_its_errors_and_the_tutorial_corrects_them(tmp_path):
    said = {
        command[1]: "".join(output.text for output in cell.outputs)
        for cell in execute(tmp_path).cells
        if cell.cell_type == "code"
        and (command := re.search(r"seg-uncertainty (\w+( --init)?)", cell.source))
    }
    demo = tmp_path.resolve() / "demo-output"
    assert f"Open the report in a browser: {demo / 'results/report.html'}" in said["demo"]
    assert "already trained" in said["train"]

    scored, new = su.open_results(demo / "results"), su.open_results(demo / "new")
    metrics, estimate, found = scored.metrics, scored.estimate, scored.metrics["error_detection"]
    assert metrics["miou"] > 0.6 and found["error_probability"]["auroc"] > 0.9
    assert found["error_probability"]["ap"] > found["single_pass"]["ap"]
    assert estimate["trusted"] and estimate["miou"]["value"] == pytest.approx(metrics["miou"], abs=0.1)
    assert new.metrics is None and new.estimate["miou"] == pytest.approx(estimate["miou"], abs=0.005)
    truth = f"Foreground Dice <strong>{metrics['foreground_dice']:.3f}</strong>"
    assert truth in (demo / "results/report.html").read_text(encoding="utf-8")
    assert 'id="measured"' not in (demo / "new/report.html").read_text(encoding="utf-8")
    with Image.open(demo / "demo.png") as picture:
        assert np.asarray(picture).std() > 20

    chosen = [row["name"] for row in csv.DictReader((demo / "to-fix/selected.csv").read_text().splitlines())]
    assert len(chosen) == 3 and chosen[0] == TILE
    for name in chosen:
        image, mask = (demo / "data/test" / kind / f"{name}.png" for kind in ("images", "masks"))
        corrected = mask_of(image, demo / "corrected.json", str(demo / "data/classes.csv"))
        assert np.array_equal(corrected, Image.open(mask))
    assert "training on 3 images" in said["train --init"] and len(history(demo / "run2")["loss"]) == 10
