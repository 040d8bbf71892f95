"""--labels with no calibration and no second opinion: metrics, areas and a page, and no maps."""

import shutil

import numpy as np
import pytest
from PIL import Image
from sklearn.metrics import jaccard_score

import seg_uncertainty as su
from seg_uncertainty.core.errors import InputError
from tests.commands.test_large_inputs import AFFINE, nibabel, write_raster

TRUTH = np.tile(np.arange(30, dtype=np.uint8) // 10, (24, 1))
GIVEN = {"a": np.roll(TRUTH, 1, axis=1), "b": np.roll(TRUTH, 6, axis=1)}


@pytest.fixture(autouse=True)
def folders(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, labels in GIVEN.items():
        grey = np.full((24, 30, 3), 100 + ord(name), np.uint8)
        for folder, pixels in {"images": grey, "masks": TRUTH, "vendor": labels}.items():
            (tmp_path / folder).mkdir(exist_ok=True)
            Image.fromarray(pixels).save(tmp_path / folder / f"{name}.png")


def scored(out="out", labels="vendor", **more):
    return su.evaluate(labels=labels, images="images", masks="masks", out=out, **more)


def test_they_are_scored_and_ranked_by_their_errors(capsys):
    results = scored()
    given = np.stack(list(GIVEN.values())).ravel()
    expected = jaccard_score(np.tile(TRUTH.ravel(), 2), given, average="macro")
    assert results.metrics["miou"] == pytest.approx(expected)
    assert results.metrics["ece"] is None and not results.metrics["error_detection"]
    assert [(row["name"], row["score"]) for row in results.images] == [("b", 0.6), ("a", 0.1)]
    assert {row["pixels"] for row in results.areas} == {240}
    assert not (results.path / "maps").exists() and "mean_confidence" not in results.images[0]
    said = capsys.readouterr().out
    assert "Most errors: b, a" in said and "ECE" not in said and "calibrate" not in said
    assert "Pixel accuracy</td><td>65.0%" in (results.path / "report.html").read_text()


def test_overlays_show_the_classes_and_are_drawn_again():
    results = su.predict(labels="vendor", images="images", classes="background,cat,dog", out="out")
    np.testing.assert_array_equal(results.labels("a"), GIVEN["a"])
    su.heatmaps("out", opacity=1)
    overlay = np.asarray(Image.open("out/overlays/a.png"))
    middle = overlay[len(overlay) // 2]
    assert tuple(middle[len(middle) // 2]) == results.classes.palette[1]
    assert tuple(middle[len(middle) // 6]) == (197, 197, 197)
    np.testing.assert_array_equal(su.open_results("out").show("a"), overlay)


def test_a_second_run_resumes(capsys):
    scored()
    assert scored(opacity=0.2).images[0]["name"] == "b"
    assert "2 of 2 images already done" in capsys.readouterr().err


def test_what_needs_a_map_says_why():
    scored()
    for attempt in (
        lambda: scored("other", map="entropy"),
        lambda: scored("other", rank_by="confidence"),
        lambda: su.heatmaps("out", map="confidence"),
        lambda: su.select("out", count=1, out="chosen"),
    ):
        with pytest.raises(InputError, match=r"show no doubt.*--second-opinion"):
            attempt()


def test_two_folders_compare():
    shutil.copytree("masks", "perfect")
    first, second = scored(), scored("better", labels="perfect")
    comparison = su.compare(first, second, out="compared")
    assert comparison["miou"]["difference"] == pytest.approx(1 - first.metrics["miou"])


def test_volumes_and_rasters(tmp_path):
    labels = np.zeros((8, 9, 10), np.uint8)
    labels[2:5, 2:5, 8] = 1
    shifted = AFFINE.copy()
    shifted[0, 3] += 500
    for folder, affine in {"scans": AFFINE, "found": shifted}.items():
        (tmp_path / folder).mkdir()
        nibabel.save(nibabel.Nifti1Image(labels, affine), tmp_path / folder / "scan.nii")
        write_raster(tmp_path / folder / "map.tif", (TRUTH[None] > 0).astype(np.uint8))
    results = su.predict(labels="found", images="scans", mask_position="ignore", out="out")
    su.heatmaps("out", opacity=0.3)
    np.testing.assert_array_equal(results.labels("scan"), labels)
    np.testing.assert_array_equal(results.labels("map"), TRUTH > 0)
    assert results.record("scan").view.slices[0] == 8


def test_an_annotation_beside_a_mask_of_pixels_must_be_chosen(tmp_path):
    shape = '{"label": "class_1", "shape_type": "rectangle", "points": [[0, 0], [30, 24]]}'
    drawn = f'{{"shapes": [{shape}], "imagePath": "a.png", "imageHeight": 24, "imageWidth": 30}}'
    (tmp_path / "masks" / "b.json").write_text('{"camera": "left"}')
    assert scored("with notes").metrics["images"] == 2
    (tmp_path / "masks" / "a.json").write_text(drawn)
    with pytest.raises(InputError, match=r"a\.json.*--mask-pattern"):
        scored()
    assert scored(mask_pattern="*.png").metrics["pixel_accuracy"] == pytest.approx(0.65)
