"""Resuming, refusing and surviving: nothing is lost, and nothing old is shown as new."""

import errno
import json
import os
import resource
import shutil
import tracemalloc
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from PIL import Image, ImageOps

import seg_uncertainty as su
from seg_uncertainty.core.classes import ClassTable
from seg_uncertainty.core.errors import InputError, SegUncertaintyWarning
from seg_uncertainty.data.formats import open_image
from seg_uncertainty.data.items import Item
from seg_uncertainty.metrics.suite import MetricSuite
from tests.predictions import synthetic
from tests.results.folders import (
    CLASSES,
    complete,
    contents,
    geotiff,
    maps_from,
    new_run,
    picture,
    rows,
    running,
    windows,
    write,
    writing,
)


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


@pytest.fixture
def items(tmp_path):
    return [picture(tmp_path, name) for name in ("a", "sub/b")]


def repaint(path):
    """Give a picture other content."""
    with Image.open(path) as image:
        other = ImageOps.invert(image.convert("RGB"))
    other.save(path)


@contextmanager
def file_size_limit(size):
    """Writes past it fail as on a full disk, in C libraries too."""
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


@pytest.mark.parametrize("lost", ["maps/a.npz", "labels/a.png", "overlays/a.png", ".state/a.npz"])
def test_only_what_is_lost_is_done_again(out, items, lost):
    complete(out, items)
    (out / lost).write_bytes(b"")
    assert complete(out, items) == ["a"]
    assert complete(out, items) == []


def test_a_changed_image_or_mask_is_done_again(out, items, tmp_path):
    items[1] = replace(items[1], mask=picture(tmp_path, "mask").image)
    complete(out, items)
    for path, name in ((items[0].image, "a"), (items[1].mask, "sub/b")):
        os.utime(path, (1, 1))
        assert complete(out, items) == []
        repaint(path)
        assert complete(out, items) == [name]


def test_the_metrics_are_pooled_over_the_finished_items_only(out, items):
    run, suite = new_run(out), MetricSuite(3)
    suite.update(*synthetic(images=1, classes=3))
    with running(run):
        run.finish([])
        assert not (out / "metrics.json").exists()
        write(run, items[1], state=suite.state() | {"record": np.arange(3)})
        run.finish(items, failed=[{"file": "a.png", "error": "damaged"}])
    assert json.loads((out / "metrics.json").read_text()) == suite.compute(CLASSES)


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"identity": {"samples": 5}}, "samples was 20, now 5"),
        ({"classes": ClassTable.of(3)}, "classes changed"),
    ],
)
def test_other_settings_are_refused_and_nothing_changes(out, items, change, named):
    complete(out, items, scored=True)
    before = contents(out)
    with pytest.raises(InputError, match=f"{named}.*--overwrite"):
        complete(out, items, **change)
    assert contents(out) == before


def test_other_settings_are_accepted_while_nothing_is_done(out, items):
    complete(out, [])
    assert complete(out, items, identity={"samples": (5, Path("x"))}) == ["a", "sub/b"]
    assert complete(out, items, identity={"samples": (5, Path("x"))}) == []


def test_overwrite_removes_our_files_and_only_those(out, items, tmp_path):
    complete(out, items, scored=True, results={"a": {"target": np.ones((24, 32), int)}})
    theirs = ["notes.txt", "labels/mine.png", "labels/a.tif", "maps/sub/x.npz"]
    for name in theirs:
        (out / name).write_text("mine")
    fresh = [picture(tmp_path, "c")]
    complete(out, fresh, identity={"samples": 5}, overwrite=True)
    complete(tmp_path / "clean", fresh, identity={"samples": 5})
    assert contents(out).keys() == {*contents(tmp_path / "clean"), *theirs}


@pytest.mark.parametrize("overwrite", [False, True])
def test_a_data_sets_own_labels_are_never_replaced(out, items, overwrite):
    (out / "labels").mkdir(parents=True)
    (out / "labels/a.png").write_text("truth")
    with pytest.raises(InputError, match="not a result folder"):
        complete(out, items, overwrite=overwrite)
    assert contents(out) == {"labels/a.png": b"truth"}


@pytest.mark.parametrize("overwrite", [False, True])
@pytest.mark.parametrize("change", [{"mask": "labels/a.png"}, {"image": "overlays/b.png"}])
def test_an_input_is_never_replaced_by_a_result(out, items, change, overwrite):
    complete(out, items)
    before = contents(out)
    item = replace(items[0], **{key: out / path for key, path in change.items()})
    with pytest.raises(InputError, match="is an input, and results would replace it"):
        complete(out, [item], overwrite=overwrite)
    assert contents(out) == before


def test_a_folder_of_inputs_may_be_named_lock(out, tmp_path):
    assert complete(out, [picture(tmp_path, "lock/a")]) == ["lock/a"]
    assert (out / "labels/lock/a.png").is_file()


@pytest.mark.parametrize(
    ("record", "message"),
    [
        ("{", "damaged"),
        ("[]", "damaged"),
        ('{"format": "seg-uncertainty results", "format_version": 99}', "upgrade"),
    ],
)
def test_a_damaged_or_newer_record_needs_overwrite(out, items, record, message):
    complete(out, items)
    (out / "run.json").write_text(record)
    with pytest.raises(InputError, match=message):
        complete(out, items)
    assert complete(out, items, overwrite=True) == ["a", "sub/b"]


def test_a_folder_in_use_is_refused(out, items):
    with running(new_run(out)), pytest.raises(InputError, match="in use"):
        complete(out, items, overwrite=True)
    assert complete(out, items) == ["a", "sub/b"]


def test_old_results_are_never_shown_as_new(out, items):
    complete(out, items, scored=True)
    items[0].image.write_bytes(b"damaged")
    run, failed = new_run(out), [{"file": "a.png", "error": "damaged"}]
    with running(run):
        assert sorted(path.name for path in out.glob("*.*") if path.is_file()) == ["run.json"]
        assert json.loads((out / "run.json").read_text())["status"] == "running"
        run.finish(items, failed=failed)
    assert not list(out.rglob("a.*"))
    assert [row["name"] for row in rows(out / "images.csv")] == ["sub/b"]
    assert json.loads((out / "run.json").read_text())["failed"] == failed


def test_results_of_other_inputs_are_kept_but_not_listed(out, items):
    complete(out, items)
    with pytest.warns(SegUncertaintyWarning, match="sub/b"):
        complete(out, items[:1])
    assert [row["name"] for row in rows(out / "images.csv")] == ["a"]
    assert complete(out, items) == []


def test_a_killed_runs_leftovers_are_removed(out, items):
    complete(out, items)
    (out / ".state/sub/b.npz").unlink()
    (out / "maps/.partial-0123.npz").write_text("half")
    complete(out, items[:1])
    assert not [*out.rglob("b.*"), *out.rglob(".partial-*"), *out.rglob("sub")]


def test_a_failure_at_any_write_leaves_a_folder_that_resumes(out, items, tmp_path, monkeypatch):
    complete(tmp_path / "clean", items[:1])
    clean, move, left = contents(tmp_path / "clean"), Path.replace, [0]

    def failing(self, target):
        left[0] -= 1
        if left[0] == 0:
            raise OSError(errno.ENOSPC, "No space left on device")
        return move(self, target)

    of_the_command = ("report.html", "run.json")  # they name --out
    monkeypatch.setattr(Path, "replace", failing)
    for step in range(1, len(clean) - 1):
        left[0] = step
        with pytest.raises(OSError, match="No space"):
            complete(out, items[:1], overwrite=True)
        complete(out, items[:1])
        found = contents(out)
        assert found.keys() == clean.keys()
        assert [name for name in clean if found[name] != clean[name] and name not in of_the_command] == []


@pytest.mark.parametrize("kind", ["picture", "raster", "volume"])
def test_a_full_disk_is_an_error_that_names_the_file(out, tmp_path, kind):
    if kind == "volume":
        scan = pytest.importorskip("nibabel").Nifti1Image(np.ones((60, 60, 30), np.uint8), np.eye(4))
        scan.to_filename((item := Item("x", tmp_path / "x.nii")).image)
    elif kind == "raster":
        pytest.importorskip("rasterio")
        item = geotiff(tmp_path, "x", (300, 300))
    else:
        item = picture(tmp_path, "x", (300, 300))
    with open_image(item.image) as source:
        results = {"x": {"variance": np.random.default_rng(0).uniform(0, 0.2, source.shape), "side": 200}}
    with file_size_limit(200_000), pytest.raises(OSError, match=r"maps.x\.") as caught:
        complete(out, [item], results=results)
    assert caught.value.errno == errno.EFBIG
    assert contents(out).keys() <= {"run.json", ".state/.lock"}
    assert complete(out, [item], results=results) == ["x"]


def test_an_abandoned_raster_leaves_nothing(out, tmp_path):
    pytest.importorskip("rasterio")
    item, run = geotiff(tmp_path, "x", (40, 40)), new_run(out)
    with running(run), open_image(item.image) as source, writing(run, item, source) as writer:
        writer.add((slice(0, 20), slice(0, 40)), np.zeros((20, 40), int), maps_from(np.zeros((20, 40))))
    assert contents(out).keys() <= {"run.json", ".state/.lock"}


@pytest.mark.slow
def test_arrays_do_not_grow_with_the_raster(out, tmp_path):
    pytest.importorskip("rasterio")
    peaks, run = [], new_run(out)
    for side in (2048, 4096):
        item = geotiff(tmp_path, f"r{side}", (side, side))
        tracemalloc.start()
        with running(run), open_image(item.image) as source, writing(run, item, source) as writer:
            for window in windows(source.shape, 512):
                writer.add(window, np.zeros((512, 512), int), maps_from(np.full((512, 512), 0.1)))
            writer.finish()
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[1] <= 1.2 * peaks[0]


def test_a_folder_without_its_state_is_still_known_as_ours(out, items):
    complete(out, items)
    shutil.rmtree(out / ".state")
    for _ in range(2):
        with pytest.raises(InputError, match="other settings"):
            complete(out, items, identity={"samples": 5})
    assert complete(out, items[:1], identity={"samples": 5}, overwrite=True) == ["a"]
    assert not list(out.rglob("b.*"))


def test_an_input_that_changes_during_the_run_is_reported(out, items):
    run = new_run(out)
    with running(run):
        write(run, items[0])
        repaint(items[0].image)
        with pytest.warns(SegUncertaintyWarning, match="1 image changed"):
            run.finish(items[:1])
    assert rows(out / "images.csv") == []


def test_a_name_too_long_fails_alone(out, items):
    fits, long = (replace(items[0], name="x" * length) for length in (251, 252))
    run = new_run(out)
    with running(run):
        write(run, fits)
        with pytest.raises(OSError, match="too long"):
            write(run, long)
        run.finish([fits, long], failed=[{"file": "x", "error": "too long"}])
    assert [row["name"] for row in rows(out / "images.csv")] == [fits.name]


def test_other_content_of_the_same_size_and_time_is_done_again(out, tmp_path):
    item = picture(tmp_path, "a", suffix=".bmp")
    complete(out, [item])
    before = item.image.stat()
    repaint(item.image)
    os.utime(item.image, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert item.image.stat().st_size == before.st_size
    assert complete(out, [item]) == ["a"]


def test_moved_inputs_keep_their_corrected_labels_and_get_their_new_path(out, items, tmp_path):
    complete(out, items)
    repaint(out / "labels/a.png")
    corrected = (out / "labels/a.png").read_bytes()
    (tmp_path / "in").rename(tmp_path / "archive")
    moved = [replace(item, image=tmp_path / "archive" / f"{item.name}.png") for item in items]
    assert complete(out, moved) == []
    assert (out / "labels/a.png").read_bytes() == corrected
    assert {row["file"] for row in rows(out / "images.csv")} == {str(item.image) for item in moved}


@pytest.mark.parametrize("state", ["kept", "lost"])
def test_another_picture_of_the_same_name_needs_overwrite(out, items, tmp_path, state):
    complete(out, items)
    if state == "lost":
        shutil.rmtree(out / ".state")
    other, before = picture(tmp_path / "june", "a", (20, 20)), contents(out)
    with pytest.raises(InputError, match="another picture with the same name"):
        complete(out, [other])
    assert contents(out) == before
    assert complete(out, [other], overwrite=True) == ["a"]


@pytest.mark.parametrize(
    "edited", ["labels/a.png", "maps/a.npz", "overlays/a.png", "images.csv", "report.html"]
)
@pytest.mark.parametrize("cause", ["input changed", "preview lost", "state lost", "state damaged"])
def test_a_file_that_was_edited_is_not_replaced_until_it_is_moved_away(out, items, edited, cause):
    complete(out, items)
    with (out / edited).open("ab") as file:
        file.write(b"mine")
    {
        "input changed": lambda: repaint(items[0].image),
        "preview lost": (out / "previews/thumbnail/a.jpg").unlink,
        "state lost": lambda: shutil.rmtree(out / ".state"),
        "state damaged": lambda: (out / ".state/a.npz").write_text("?"),
    }[cause]()
    before = contents(out)
    with pytest.raises(InputError, match=f"{edited} has changed since it was written"):
        complete(out, items)
    assert contents(out) == before
    (out / edited).unlink()
    assert "a" in complete(out, items)


@pytest.mark.parametrize("edited", ["overlays/a.png", "report.html"])
def test_another_style_does_not_replace_an_edited_picture_or_page(out, items, edited):
    complete(out, items)
    su.heatmaps(out, colormap="gray")
    with (out / edited).open("ab") as file:
        file.write(b"mine")
    before = contents(out)
    for restyle in (lambda: su.heatmaps(out), lambda: complete(out, items, map="entropy")):
        with pytest.raises(InputError, match=f"{edited} has changed"):
            restyle()
    assert contents(out) == before
    su.heatmaps(out, overwrite=True)
    assert not (out / edited).read_bytes().endswith(b"mine") and complete(out, items) == []


def test_a_new_input_does_not_replace_a_file_of_the_users(out, items, tmp_path):
    complete(out, items)
    (out / "labels/c.png").write_text("mine")
    with pytest.raises(InputError, match=r"c\.png exists, was not written by this command"):
        complete(out, [*items, picture(tmp_path, "c")])
    assert (out / "labels/c.png").read_text() == "mine"
