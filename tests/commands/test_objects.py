"""Saved probabilities of squares, some of which are false, missed, or joined at a corner."""

import shutil

import nibabel
import numpy as np
import pytest
from PIL import Image

import seg_uncertainty as su
from seg_uncertainty.cli import main

REAL, CORNERED, FALSE, MISSED = np.s_[2:10, 2:10], np.s_[10:14, 10:14], np.s_[20:23, 4:9], np.s_[20:28, 20:28]


def write(root, name, probability, mask):
    for folder in ("images", "masks", "probabilities"):
        (root / folder).mkdir(parents=True, exist_ok=True)
    noise = np.random.default_rng(list(name.encode())).integers(0, 256, mask.shape, np.uint8)
    Image.fromarray(noise).save(root / f"images/{name}.png")
    Image.fromarray(mask).save(root / f"masks/{name}.png")
    np.save(root / f"probabilities/{name}.npy", np.stack([1 - probability, probability]).astype(np.float32))
    return {folder: root / folder for folder in ("images", "masks", "probabilities")}


@pytest.fixture(scope="module")
def scored(tmp_path_factory):
    root = tmp_path_factory.mktemp("objects")
    probability, mask = np.full((32, 32), 0.02), np.zeros((32, 32), np.uint8)
    write(root, "empty", probability, mask)
    probability[REAL] = probability[CORNERED] = 0.95
    probability[FALSE], mask[REAL], mask[MISSED], mask[20, 4] = 0.55, 1, 1, 1
    data = write(root, "a", probability, mask)
    return data, su.evaluate(**data, objects=True, out=root / "out")


def test_each_piece_has_a_row_and_the_doubtful_one_is_not_counted(scored):
    results = scored[1]
    keys = (
        "name",
        "object",
        "class_id",
        "kind",
        "pixels",
        "area",
        "unit",
        "x",
        "y",
        "width",
        "height",
        "false",
    )
    assert [[row[key] for key in keys] for row in results.objects] == [
        ["a", 1, 1, "predicted", 80, 80, "pixels", 2, 2, 12, 12, False],
        ["a", 2, 1, "predicted", 15, 15, "pixels", 4, 20, 5, 3, True],
    ]
    assert results.objects[0]["doubt"] < 0.1 < 0.5 < results.objects[1]["doubt"]
    counts = {
        row["name"]: [row[key] for key in row if key not in ("name", "class")] for row in results.counts
    }
    assert counts == {"a": [1, 2, 1, 3], "empty": [1, 0, 0, 0]}
    assert [(each.object, each.window) for each in results.record("a").objects] == [(2, FALSE)]
    figures = results.metrics["objects"]
    assert [figures[key] for key in ("precision", "recall", "f1")] == pytest.approx([1 / 2, 2 / 3, 4 / 7])
    assert (figures["count_error"], figures["estimate_error"], figures["classes"][0]["id"]) == (0.5, 1, 1)


def test_a_large_doubtful_object_is_listed_before_a_speck(tmp_path):
    probability = np.full((32, 32), 0.02)
    probability[REAL], probability[FALSE], probability[0, 30] = 0.95, 0.55, 0.51
    data = write(tmp_path, "a", probability, np.zeros((32, 32), np.uint8))
    results = su.evaluate(**data, objects=True, out=tmp_path / "out")
    assert [each.window for each in results.record("a").objects] == [FALSE, np.s_[0:1, 30:31]]


def test_a_resumed_run_keeps_its_objects_and_another_background_is_refused(scored, tmp_path, capsys):
    data, out = scored[0], shutil.copytree(scored[1].path, tmp_path / "out")
    assert su.evaluate(**data, objects=True, rank_by="entropy", out=out).objects == scored[1].objects
    assert "The labels hold 2 objects, and the corrected count is 1" in capsys.readouterr().out
    flags = [each for name, path in data.items() for each in (f"--{name}", path)]
    assert main(["evaluate", *flags, "--objects", "--background", "1", "--out", out]) == 1
    assert "background" in capsys.readouterr().err


def test_a_scan_has_volumes_slices_and_places_in_the_patient(tmp_path):
    labels = np.zeros((12, 12, 6), np.uint8)
    labels[4:6, 4:6, 1:4] = labels[2:9, 2:9, 3] = 1
    (tmp_path / "labels").mkdir()
    for path in (tmp_path / "a.nii", tmp_path / "labels/a.nii"):
        scan = nibabel.Nifti1Image(labels, np.diag([-2, 2, 5, 1]))
        scan.header.set_xyzt_units("mm")
        nibabel.save(scan, path)
    results = su.predict(
        images=tmp_path / "a.nii", labels=tmp_path / "labels", classes=2, objects=True, out=tmp_path / "out"
    )
    [row], [count] = results.objects, results.counts
    assert (row["area"], row["unit"]) == (pytest.approx(57 * 0.02), "mL")
    assert [row[key] for key in ("z", "depth", "slice", "ras_x", "ras_y", "ras_z")] == [1, 3, 3, -10, 10, 15]
    assert row["doubt"] is None and count["count"] == count["estimate"] == 1


@pytest.mark.slow
def test_a_calibration_learns_which_objects_are_false_and_gives_intervals(tmp_path):
    """The surest squares are the false ones, which only masks can show."""
    rng = np.random.default_rng(0)
    for number in range(27):
        probability, mask = np.full((32, 32), 0.02), np.zeros((32, 32), np.uint8)
        for place, is_real in zip(rng.permutation(16)[:6], rng.random(6) < 0.5, strict=True):
            top, left = 8 * (place // 4), 8 * (place % 4)
            probability[top : top + 6, left : left + 6] = 0.7 if is_real else 0.97
            mask[top : top + 6, left : left + 6] = is_real
        if number < 24:
            known = write(tmp_path / "known", f"{number:02}", probability, mask)
        else:
            new = write(tmp_path / "new", f"{number:02}", probability, mask)
    su.calibrate(**known, out=tmp_path / "fit.safetensors")
    results = su.evaluate(**new, calibration=tmp_path / "fit.safetensors", objects=True, out=tmp_path / "out")
    assert all((row["doubt"] > 0.5) == row["false"] for row in results.objects)
    given = [row for row in results.counts if row["low"] is not None]
    assert given and all(row["low"] <= row["true_count"] <= row["high"] <= row["low"] + 2 for row in given)
