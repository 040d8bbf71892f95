"""What the page of a comparison shows of the images that changed, and where it leads."""

import base64
import io
import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import seg_uncertainty as su
from seg_uncertainty.comparison.changes import A_IS_RIGHT, B_IS_RIGHT, change_in

NAME = "a #1 ü"
ONLY_IN_A, ONLY_IN_B = np.s_[4:12, 4:12], np.s_[26:36, 26:36]


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    """Each run finds one of two cats. In the image `empty`, A alone finds one that is not there."""
    root = tmp_path_factory.mktemp("changes")
    for folder, cats in (
        ("a", [ONLY_IN_A]),
        ("b", [ONLY_IN_B]),
        ("masks", [ONLY_IN_A, ONLY_IN_B]),
        ("images", []),
    ):
        (root / folder).mkdir()
        masks = np.zeros((40, 40), np.uint8)
        for cat in cats:
            masks[cat] = 1
        Image.fromarray(masks).save(root / folder / f"{NAME}.png")
        Image.fromarray(masks * np.uint8(folder == "a")).save(root / folder / "empty.png")
    data = {"images": root / "images", "masks": root / "masks", "classes": "background,cat"}
    return [su.evaluate(labels=root / each, **data, out=root / f"run {each}") for each in "ab"]


def test_the_picture_of_the_change_says_which_run_is_right(runs):
    change = change_in(NAME, *runs)
    picture = np.asarray(Image.open(io.BytesIO(base64.b64decode(change.pictures["change"]))).resize((40, 40)))
    for (row, column), color in (((8, 8), A_IS_RIGHT), ((30, 30), B_IS_RIGHT), ((20, 20), (0, 0, 0))):
        np.testing.assert_allclose(picture[row, column], 0.8 * np.array(color), atol=6)
    assert (change.classes, change.is_close_up) == (("background", "cat"), False)
    assert change_in("empty", *runs).is_close_up


def test_the_page_links_to_both_runs_and_words_an_empty_mask(runs, monkeypatch):
    out = runs[0].path.parent / "compared"
    su.compare(*runs, out=out)
    page = (out / "comparison.html").read_text("utf-8")
    for side in "ab":
        assert f'href="../run%20{side}/report.html#image=a%20%231%20%C3%BC&amp;' in page
    assert "<b>B</b>: nothing to find, and nothing found" in page
    # A link into the user's home would give its name away.
    monkeypatch.setattr(Path, "home", lambda: runs[0].path)
    su.compare(*runs, out=out)
    assert "../run%20a" not in (out / "comparison.html").read_text("utf-8")


def test_a_run_whose_previews_are_damaged_still_compares(runs, tmp_path):
    copy = shutil.copytree(runs[0].path, tmp_path / "copy")
    (copy / "previews/grids/empty.js").write_text("cut")
    su.compare(copy, runs[1], out=tmp_path / "compared")
    assert (tmp_path / "compared/comparison.html").read_text("utf-8").count("own thumbnails") == 1
