"""What `select` may replace in its folder, and what it leaves there."""

from pathlib import Path

import pytest

import seg_uncertainty as su
from seg_uncertainty.core.job import locked
from seg_uncertainty.data.listing import list_files
from tests.handoff.made_up import blocks, picture, results_of


@pytest.fixture
def select(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    inputs = [(picture(tmp_path, name, blocks(seed)), 0.5 - seed / 10) for seed, name in enumerate("abc")]
    results = results_of(tmp_path / "results", inputs)
    return lambda **options: su.select(results, **{"count": 2, "out": "next"} | options)


def files(folder="next"):
    found = (path for path in Path(folder).rglob("*") if path.is_file())
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in found}


def assert_refused(select, cause, **options):
    before = files()
    with pytest.raises(su.SegUncertaintyError, match=cause):
        select(**options)
    assert files() == before


def test_a_list_is_replaced_only_while_it_is_as_we_wrote_it(select):
    select(count=1)
    assert len(select()) == 2 == files()["selected.csv"].count(b".png")
    Path("next/selected.csv").write_bytes(files()["selected.csv"] + b"3,mine\n")
    assert_refused(select, "has changed.*--overwrite")
    Path("next/.selected.json").unlink()
    assert_refused(select, "was not written by this command.*--overwrite")
    select(overwrite=True)
    assert b"mine" not in files()["selected.csv"]


def test_only_overwrite_replaces_an_export_and_then_all_of_it(select):
    select(to="cvat", count=3)
    Path("next/notes.txt").write_text("mine")
    for to in (None, "cvat", "geojson"):
        assert_refused(select, "may hold corrections.*--overwrite", to=to)
    select(to="coco", count=1, overwrite=True)
    assert files().keys() == {".selected.json", "selected.csv", "coco.json", "images/a.png", "notes.txt"}


def test_not_even_overwrite_removes_a_folder_with_other_files(select):
    select(to="coco")
    Path("next/images/mine.png").write_text("mine")
    assert_refused(select, "holds files that select did not write", to="coco", overwrite=True)


def test_a_folder_in_use_is_refused(select):
    with locked(Path("next")):
        assert_refused(select, "in use by another run")


@pytest.mark.parametrize("moved", range(3))
def test_the_same_command_finishes_a_folder_that_a_stop_left(select, monkeypatch, moved):
    rename, left = Path.rename, iter(range(moved))

    def stopping(path, target):
        if next(left, None) is None:
            raise KeyboardInterrupt
        return rename(path, target)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Path, "rename", stopping)
        select(to="coco")
    Path("next/.partial-selection/images").mkdir(parents=True)  # as after a kill
    Path("next/.partial-selection/images/c.png").write_text("a copy")
    select(to="coco")
    assert files().keys() == {".selected.json", "selected.csv", "coco.json", "images/a.png", "images/b.png"}


@pytest.mark.parametrize("out", ["in", "in/next"])
def test_its_copies_are_not_taken_for_new_images(select, out):
    def listed(folder):
        return [file.relative for file in list_files(Path(folder), None, "image")]

    select(to="coco", out=out)
    assert listed("in") == ["a.png", "b.png", "c.png"]
    assert listed(f"{out}/images") == ["a.png", "b.png"]
    if out == "in/next":
        assert listed(out) == ["images/a.png", "images/b.png"]
