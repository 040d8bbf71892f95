import io
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import seg_uncertainty as su
from tests.data.reading import write_volume
from tests.report.browsing import IN_BROWSER, assert_in_sight, expect, press
from tests.spot_check.scenes import read_rows, true_answers, write_rows

pytestmark = IN_BROWSER
KEYS = {0: "1", 3: "2", 7: "3", 255: "v"}


def download(page):
    with page.expect_download() as downloaded:
        page.click("#download")
    downloaded.value.save_as("downloaded.csv")
    return "downloaded.csv"


def marked_color(page, pane):
    """What the screen shows at the middle of the mark."""
    box = page.locator(f"#{pane} .marker").bounding_box()
    screen = Image.open(io.BytesIO(page.screenshot(scale="css"))).convert("RGB")
    return screen.getpixel((int(box["x"]), int(box["y"])))


def test_answers_by_keyboard_survive_a_reload_and_are_assessed(here, page):
    rows = true_answers()
    page.goto((here / "check/questions.html").as_uri())
    press(page, *(KEYS[row["answer"]] for row in rows[:50]), "u", "u", "z", "Backspace")
    page.reload()
    expect(page.locator("#progress")).to_have_text("50 of 120 answered")
    assert_in_sight(page, "#close", "#wide", "#classes button", "#undo")
    press(page, *(KEYS[row["answer"]] for row in rows[50:]), "1")
    expect(page.locator("#done")).to_be_visible()
    found = su.assess("check", answers=download(page))
    assert found["classes"] == su.assess("check", masks="masks")["classes"]
    assert [{**row, "chance": float(row["chance"])} for row in read_rows("downloaded.csv")] == [
        {**row, "chance": float(row["chance"])} for row in read_rows("check/answers.csv")
    ]

    su.ask("results", count=130, out="check")
    page.reload()
    expect(page.locator("#progress")).to_have_text("120 of 130 answered")
    page.goto((here / "check/assessment.html").as_uri())
    expect(page.locator("#classes")).to_contain_text("=cat <b>")


@pytest.mark.parametrize("page", [(375, 667)], indirect=True)
def test_answers_by_touch(here, page):
    rows = true_answers()[:6]
    page.goto((here / "check/questions.html").as_uri())
    assert_in_sight(page, "#close", "#wide", "#classes button", "#undo")
    for row in rows:
        page.tap(f"[data-key='{KEYS[row['answer']]}']")
    page.tap("text=Unsure")
    page.tap("#undo")
    expected = su.assess("check", answers=write_rows("typed.csv", rows))["classes"]
    assert su.assess("check", answers=download(page))["classes"] == expected


def test_a_volume_shows_the_marked_voxel_and_its_neighbours_and_many_classes_have_a_search(
    page, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    voxels = np.random.default_rng(0).integers(0, 2, (9, 7, 5)).astype(np.uint8)
    for name in ("scan.nii", "labels.nii"):
        write_volume(name, voxels, np.diag([1, 2, 1, 1]))
    su.predict(labels="labels.nii", images="scan.nii", classes=40, out="results")
    rows = su.ask("results", count=6, out="check")
    page.goto(Path("check/questions.html").absolute().as_uri())
    for row in rows:
        column = 255 * voxels[row["x"], row["y"]].astype(int)
        assert marked_color(page, "close")[0] == pytest.approx(column[row["z"]], abs=60)
        press(page, "+", "ArrowUp")
        assert marked_color(page, "close")[0] == pytest.approx(column[min(row["z"] + 1, 4)], abs=60)
        press(page, "Escape", "/", "3", "9", "Enter", "Escape")
    assert [row["answer"] for row in read_rows(download(page))] == ["class_39"] * 6
