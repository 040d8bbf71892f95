"""Coloured squares with spoilt masks, judged by a tiny random encoder or by saved probabilities."""

import copy
import json
import shutil

import nibabel
import numpy as np
import pytest
import rasterio
from PIL import Image

import seg_uncertainty as su
from seg_uncertainty.auditing.inspection import Audit
from seg_uncertainty.cli import main
from seg_uncertainty.second_opinion import probe, references
from seg_uncertainty.second_opinion.encoder import Encoder
from tests.commands.test_second_opinion import CLASSES, COLORS, squares, write_set
from tests.second_opinion.encoders import tiny_encoder


@pytest.fixture(scope="module", autouse=True)
def short_fits():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(probe, "_STEPS", (60, 60))
        yield


@pytest.fixture(scope="module")
def encoder(tmp_path_factory):
    return tiny_encoder(tmp_path_factory.mktemp("encoder"))


def test_each_mask_is_judged_by_a_probe_that_saw_neither_it_nor_its_neighbours(
    tmp_path, encoder, monkeypatch, capsys
):
    data = write_set(tmp_path, range(8)) | {
        "classes": CLASSES,
        "opinion_model": encoder,
        "out": tmp_path / "out",
    }
    wrong = squares(5)
    true = wrong[14, 14]
    wrong[14:28, 14:28] = (true + 1) % 3
    Image.fromarray(wrong).save(tmp_path / "masks/05.png")
    encoded, lessons, features, fit = [], [], Encoder.features, references.fit_probe
    monkeypatch.setattr(Encoder, "features", lambda *given: encoded.append(1) or features(*given))
    monkeypatch.setattr(references, "fit_probe", lambda *given: lessons.append(given[1]) or fit(*given))
    results = su.audit(**data)
    assert len(encoded) == 8
    masks = [
        np.asarray(Image.open(tmp_path / f"masks/{seed:02}.png"))[7::14, 7::14].tolist() for seed in range(8)
    ]
    seen = [[masks.index(labels[8::16, 8::16].tolist()) for labels in lesson] for lesson in lessons]
    assert seen == [[seed for seed in range(8) if seed // 2 != fold] for fold in range(4)]
    first = results.label_errors[0]
    assert results.images[0]["name"] == first["name"] == "05"
    assert (first["class_id"], first["labelled_id"]) == (true, (true + 1) % 3)
    assert [first[key] for key in ("x", "y", "width", "height")] == pytest.approx([14] * 4, abs=2)
    assert "Look first at 05" in capsys.readouterr().out

    before = results.images
    assert su.audit(**data).images == before and len(lessons) == 4
    Image.fromarray(squares(5)).save(tmp_path / "masks/05.png")
    mended = {row["name"]: row["suspicion"] for row in su.audit(**data).images}
    assert mended["05"] < before[0]["suspicion"] / 10
    assert len(lessons) == 5 and all(map(np.array_equal, lessons[4], lessons[2]))


@pytest.mark.slow
def test_annotations_name_the_classes(tmp_path, encoder):
    data = write_set(tmp_path, range(4))
    for path in data["masks"].iterdir():
        path.unlink()
        box = {"label": "car", "shape_type": "rectangle", "points": [[14, 14], [27, 27]]}
        document = {"imagePath": path.name, "imageHeight": 42, "imageWidth": 56, "shapes": [box]}
        path.with_suffix(".json").write_text(json.dumps(document))
    results = su.audit(**data, opinion_model=encoder, out=tmp_path / "out")
    found = {row["name"]: row["pixels"] for row in results.metrics["classes"]}
    assert found == {"background": 4 * (42 * 56 - 14**2), "car": 4 * 14**2}
    named = su.audit(**data, classes="background,car", opinion_model=encoder, out=tmp_path / "named")
    assert named.images == results.images and named.run["identity"] == results.run["identity"]


def test_among_empty_masks_only_the_wrong_ones_stand_out_and_one_mask_is_too_few(tmp_path, capsys):
    folders = {part: tmp_path / part for part in ("images", "masks", "probabilities")}
    for folder in folders.values():
        folder.mkdir()
    for name in ("a", "b", "c", "missing", *"12345"):
        found = np.zeros((24, 30), np.uint8)
        found[4:16, 4:16] = name.isalpha()
        mask = np.roll(found, 1, 1) * (name != "missing")
        for part in ("images", "masks"):
            Image.fromarray(mask).save(folders[part] / f"{name}.png")
        np.save(folders["probabilities"] / name, 0.1 + 0.8 * np.stack([1 - found, found]))
    results = su.audit(**folders, classes=2, out=tmp_path / "out")
    scores = {row["name"]: row["suspicion"] for row in results.images}
    assert scores.pop("missing") > 5 and [round(scores[name]) for name in "abc12345"] == [1] * 3 + [0] * 5
    su.audit(**folders, image_pattern="miss*", classes=2, out=tmp_path / "one")
    assert "1 mask cannot show what is usual" in capsys.readouterr().out


def test_the_summary_names_a_class_that_the_judge_never_finds(tmp_path, capsys):
    data = write_set(tmp_path, range(3))
    (saved := tmp_path / "saved").mkdir()
    for seed in range(3):
        np.save(saved / f"{seed:02}", 0.1 + 0.7 * np.stack([squares(seed) % 2 == k for k in range(3)]))
    su.audit(**data, classes=CLASSES, probabilities=saved, out=tmp_path / "out")
    assert "poor at finding blue, with an IoU under 0.3: there, right masks may" in capsys.readouterr().out


def test_rasters_with_no_data_a_broken_file_and_a_class_of_one_fold(tmp_path, encoder):
    place = {"driver": "GTiff", "height": 42, "width": 56, "transform": rasterio.Affine(1, 0, 5, 0, -1, 5)}
    for folder in ("images", "masks"):
        (tmp_path / folder).mkdir()
    for seed in range(5):
        mask = squares(seed) % (3 if seed == 4 else 2)
        pixels = 20 * np.moveaxis(COLORS[mask], -1, 0).astype(np.float32)
        pixels[:, :5] = np.nan
        for folder, bands in (("images", pixels), ("masks", mask[None])):
            path = tmp_path / folder / f"{seed}.tif"
            with rasterio.open(path, "w", **place, crs=32616, count=len(bands), dtype=bands.dtype) as file:
                file.write(bands)
    (tmp_path / "images/1.tif").write_bytes(b"broken")
    flags = ["--images", tmp_path / "images", "--masks", tmp_path / "masks", "--classes", ",".join(CLASSES)]
    assert main(["audit", *flags, "--opinion-model", encoder, "--out", tmp_path / "out"]) == 3
    results = su.open_results(tmp_path / "out")
    assert len(results.images) == 4 and len(results.run["failed"]) == 1
    assert ["teaches blue" in each for each in results.run["warnings"]] == [False, True]
    assert (np.isnan(results.map("0", "label_doubt")) == (np.arange(42) < 5)[:, None]).all()


def organ(seed):
    """Two small touching structures, in 2% of a scan."""
    mask, (x, y, z) = np.zeros((24, 28, 20), np.uint8), np.random.default_rng(seed).integers(7, 11, 3)
    mask[x : x + 5, y : y + 5, z : z + 5], mask[x : x + 5, y + 5 : y + 10, z : z + 5] = 1, 2
    return mask


@pytest.fixture(scope="module")
def scans(tmp_path_factory):
    """The model is never surer than 0.7, and its outlines are a voxel off here and there."""
    root, masks = tmp_path_factory.mktemp("scans"), {str(seed): organ(seed) for seed in range(7)}
    true = organ(9)
    added = true.copy()
    added[1:5, 2:6, 3:7] = 2
    masks |= {"swapped": np.sign(true), "missing": true % 2, "added": added, "other": organ(9)[::-1, ::-1]}
    masks |= {"shifted": np.roll(true, (2, -1), (0, 2)), "void": np.full_like(true, 255)}
    for folder in ("images", "masks", "probabilities"):
        (root / folder).mkdir()
    for seed, (name, mask) in enumerate(masks.items()):
        labels = mask if name.isdigit() else true
        found = np.where(np.random.default_rng(seed).random(true.shape) < 0.2, np.roll(labels, 1, 0), labels)
        np.save(root / f"probabilities/{name}.npy", np.where(np.arange(3) == found[..., None], 0.7, 0.15))
        for folder, values in (("images", 100 * labels), ("masks", mask)):
            nibabel.save(nibabel.Nifti1Image(values, np.eye(4)), root / folder / f"{name}.nii")
    data = {name: root / name for name in ("images", "masks", "probabilities")}
    return su.audit(**data, axes="xyzk", out=root / "out")


def test_all_five_kinds_come_first_in_scans_with_small_structures(scans):
    names = [row["name"] for row in scans.images]
    assert set(names[:5]) == {"swapped", "missing", "added", "shifted", "other"}
    assert (names[-1], scans.images[-1]["score"]) == ("void", None)
    found = {row["name"]: row for row in reversed(scans.label_errors)}
    assert found.keys() <= set(names[:5])
    pairs = {
        name: (found[name]["labelled_id"], found[name]["class_id"])
        for name in ("swapped", "missing", "added")
    }
    assert pairs == {"swapped": (1, 2), "missing": (0, 2), "added": (2, 0)}
    assert [found["added"][key] for key in ("x", "y", "z", "width", "height", "depth")] == [1, 2, 3, 4, 4, 4]
    shifts = {
        row["name"]: [row[f"shift_{axis}"] for axis in "xyz"] for row in scans.images if row["shift_gain"]
    }
    assert shifts["shifted"] == [2, 0, -1] and shifts.keys() <= {"shifted", "other"}


def test_the_verdict_advises_only_masks_that_stand_out_and_names_a_shift(scans):
    def said(scores):
        records = [
            each.replace(columns=each.columns.updated({"score": score}))
            for each, score in zip(scans.records(), scores, strict=False)
        ]
        results = copy.copy(scans)
        results.records = lambda: iter(records)
        return " ".join(Audit().page_parts(results).verdict)

    first, second = (row["name"] for row in scans.images[:2])
    assert f"Look first at {first}, {second}." in said([9, 6, 4, 1, 1])
    assert "Look first" not in said([4, 3, 2, 1, 1])
    assert "The mask of shifted seems shifted by +2 along x and -1 along z" in said([9] * 5)


def test_the_map_is_the_log_of_the_odds_and_is_not_scored_against_its_own_mask(scans):
    assert np.unique(scans.map("added", "label_doubt")) == pytest.approx([0, np.log(0.7 / 0.15)], rel=1e-3)
    assert not scans.map("void", "label_doubt").any()
    assert "label_doubt" not in scans.metrics["error_detection"]


def test_the_other_commands_take_an_audit(scans, tmp_path):
    folder = shutil.copytree(scans.path, tmp_path / "copy")
    assert su.heatmaps(folder, colormap="viridis").run["style"]["map"] == "label_doubt"
    assert su.select(folder, count=1, out=tmp_path / "next")[0]["name"] in ("other", "shifted")
    assert "stand out from the others" in (folder / "report.html").read_text("utf-8")
    for name in ("missing", "void"):
        start, mask = (
            nibabel.load(path).get_fdata()
            for path in (folder / f"suggestions/{name}.nii.gz", scans.path.parent / f"masks/{name}.nii")
        )
        np.testing.assert_array_equal(start, mask)


@pytest.mark.parametrize(
    ("flags", "status", "message"),
    [
        (["--classes", 3], 1, "takes 4 images or more"),
        ([], 2, "add --classes"),
        (["--probabilities", "a", "--opinion-model", "b"], 2, "leave out --opinion-model"),
        (["--classes", 3, "--axes", "kyx"], 2, "--axes describes"),
        (["--classes", 3, "--output", "logits"], 2, "--output describes"),
    ],
)
def test_what_cannot_work_is_refused_before_a_file_is_written(tmp_path, capsys, flags, status, message):
    data = write_set(tmp_path, range(3))
    arguments = ["audit", "--images", data["images"], "--masks", data["masks"], "--out", tmp_path / "out"]
    assert main([*arguments, *flags]) == status
    assert message in capsys.readouterr().err and not (tmp_path / "out").exists()


def test_labels_in_one_fold_alone_are_refused(tmp_path, encoder):
    data = write_set(tmp_path, range(4))
    for seed in range(3):
        Image.fromarray(np.full((42, 56), 255, np.uint8)).save(tmp_path / f"masks/{seed:02}.png")
    with pytest.raises(su.SegUncertaintyError, match="no others to learn from"):
        su.audit(**data, classes=3, opinion_model=encoder, out=tmp_path / "out")
