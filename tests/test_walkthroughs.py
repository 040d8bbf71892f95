"""The page for each kind of user leads from their files to their answer."""

import csv
import json
import pickle
import shlex
from pathlib import Path

import numpy as np
import pytest
import torch

import seg_uncertainty as su
from seg_uncertainty.second_opinion import probe
from tests.data.reading import write_raster
from tests.data.scans import write_itk
from tests.manual import examples, read_page, run_commands
from tests.second_opinion.encoders import tiny_encoder
from tests.training.toy import blocks, save_pair, write_pairs

pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def fenced(page, language):
    return [code for kind, code in examples(read_page(f"docs/{page}.md")) if kind == language]


def follow(page, *, masks=None, more=None):
    """Run the page's commands. Where a person answers a spot check, `masks` answer for them."""
    for line in "".join(fenced(page, "bash")).replace("\\\n", " ").splitlines():
        if " assess " in line:
            su.assess("check", masks=masks)
            Path("check/answers.csv").rename("answers.csv")
        if not line.startswith("#"):
            run_commands(line, more)


def rows(path):
    with open(path, encoding="utf-8") as file:
        return list(csv.DictReader(file))


def read_json(path):
    return json.loads(Path(path).read_text(encoding="utf-8"))


def holds(figure, truth):
    return float(figure["low"]) <= truth <= float(figure["high"])


def test_a_borrowed_network(monkeypatch):
    import transformers as hf

    page = "borrowed-network"
    words = shlex.split(fenced(page, "bash")[0])
    # A folder with the hub's name stands in for the download.
    folder = words[words.index("--checkpoint") + 1]
    names = dict(enumerate(["road", "sky", "car", "truck", "bus"]))
    sizes = {"depths": [1] * 4, "hidden_sizes": [8, 16, 20, 32], "decoder_hidden_size": 16}
    hf.SegformerForSemanticSegmentation(hf.SegformerConfig(**sizes, id2label=names)).save_pretrained(folder)
    hf.SegformerImageProcessor(size={"height": 64, "width": 64}).save_pretrained(folder)
    write_pairs(Path())
    Path("images").rename("photos")
    Path("classes.txt").write_text("road\nvehicle\nother\n")
    Path("map.csv").write_text(*fenced(page, "text"))
    monkeypatch.setattr(probe, "_STEPS", (20, 20))
    encoder = ["--opinion-model", str(tiny_encoder(Path("encoder")))]

    follow(page, masks="masks", more={"predict": encoder, "adapt": [*encoder, "--steps", "2"]})

    data = {"images": "photos", "classes": "classes.txt"}
    results = su.open_results("results")
    assert results.run["style"]["map"] == "disagreement" and Path("results/report.html").is_file()
    assessment = read_json("check/assessment.json")
    assert [row["name"] for row in assessment["classes"]] == ["road", "vehicle", "other"]
    truth = su.evaluate(labels="results/labels", **data, masks="masks", out="truth")
    assert holds(assessment["miou"], truth.metrics["miou"])
    adaptation = read_json("adapted/adapt.json")
    assert adaptation["verified"] and adaptation["scored"] == assessment["answered"] // 3
    again = su.predict(checkpoint="adapted", one_pass=True, class_map="map.csv", **data, out="again")
    assert len(again.images) == 2


def write_case(name, rng, split, outputs, shift):
    """A scan with a box, its mask, and what nnU-Net saves if it draws the box `shift` voxels aside."""
    mask = np.zeros((24, 20, 12), np.uint8)
    x, y, z = rng.integers(2, [7, 7, 4])
    mask[x : x + 10, y : y + 10, z : z + 6] = 1
    write_itk(Path(f"images{split}/{name}_0000.nii.gz"), rng.normal(100.0 * mask, 20).astype(np.float32))
    write_itk(Path(f"labels{split}/{name}.nii.gz"), mask)
    if outputs:
        labels = np.roll(mask, shift, axis=0)
        organ = np.where(labels == mask, 0.02 + 0.96 * labels, 0.3 + 0.4 * labels).T
        write_itk(Path(outputs, f"{name}.nii.gz"), labels)
        np.savez_compressed(f"{outputs}/{name}.npz", probabilities=np.float32([1 - organ, organ]))
        Path(outputs, f"{name}.pkl").write_bytes(pickle.dumps({"sitk_stuff": {}, "spacing": [2, 0.75, 0.5]}))


def test_the_outputs_of_nnunet():
    rng = np.random.default_rng(0)
    for index in range(16):
        write_case(f"old_{index:02}", rng, "Tr", "fold_0/validation" if index < 14 else None, 1 + index % 4)
    shifts = {f"new_{index}": shift for index, shift in enumerate([2, 1, 4, 2, 3, 3])}
    for name, shift in shifts.items():
        write_case(name, rng, "Ts", "predicted", shift)
    dataset = {
        "channel_names": {"0": "MR"},
        "labels": {"background": 0, "organ": 1},
        "file_ending": ".nii.gz",
    }
    for path in ("dataset.json", "predicted/dataset.json"):
        Path(path).write_text(json.dumps(dataset))
    Path("fold_0/validation/summary.json").write_text("{}")

    follow("nnunet")

    scans = rows("results/images.csv")
    true_dice = [1 - shifts[scan["name"].removesuffix("_0000")] / 10 for scan in scans]
    assert true_dice == sorted(true_dice)
    assert [float(scan["predicted_dice"]) for scan in scans] == pytest.approx(true_dice, abs=0.05)
    assert {scan["unfamiliar"] for scan in scans} == {"False"}
    assert {row["unit"] for row in rows("results/areas.csv")} == {"mL"}
    assert {path.name for path in Path("to-fix/slicer").glob("*.seg.nrrd")} == {
        f"{scan['name']}.seg.nrrd" for scan in scans[:5]
    }


def test_a_land_cover_map():
    rng = np.random.default_rng(0)
    ids = np.uint8([10, 40, 80])
    truth = blocks(rng, (120, 120))
    mapped = np.where((truth == 1) & (blocks(rng, truth.shape) == 0), 0, truth)  # cropland taken for forest
    write_raster("scene.tif", np.uint16(500.0 * truth + rng.integers(1, 200, (4, *truth.shape))))
    write_raster("map.tif", ids[mapped][None])
    write_raster("truth.tif", ids[truth][None])
    Path("classes.csv").write_text(*fenced("land-cover", "text"))

    follow("land-cover", masks="truth.tif")

    assessment = read_json("check/assessment.json")
    assert holds(assessment["pixel_accuracy"], (mapped == truth).mean())
    forest, cropland, _ = assessment["classes"]
    for index, row in enumerate([forest, cropland]):
        assert holds(row["area"], 100 * (truth == index).sum()) and not holds(row["area"], row["mapped_area"])
    assert Path("check/questions.geojson").is_file()
    page = Path("check/assessment.html").read_text(encoding="utf-8")
    assert all(words in page for words in ("Pixel accuracy", "Precision", "Recall", "Estimated area"))


def test_counting(monkeypatch):
    import segmentation_models_pytorch as smp

    rng = np.random.default_rng(0)
    true_counts = {}
    for split, count in {"val": 24, "new": 3}.items():
        for index in range(count):
            mask, image = np.zeros((2, 64, 64), np.uint8)
            *cells, speck = 16 * np.c_[np.divmod(rng.permutation(16)[: rng.integers(4, 8)], 4)] + 4
            for y, x in cells:
                mask[y : y + 8, x : x + 8], image[y : y + 8, x : x + 8] = 1, 220
            image[speck[0] : speck[0] + 2, speck[1] : speck[1] + 2] = 125
            save_pair(Path(), str(index), np.dstack([image] * 3), mask)
            true_counts[split, str(index)] = len(cells)
        Path("images").rename(split)
        Path("masks").rename(f"{split}_masks")
    torch.save(smp.Unet("resnet18", encoder_weights=None, classes=2).state_dict(), "unet.pt")
    # In place of training: this U-Net takes whatever is bright for a cell, and so each faint speck too.
    monkeypatch.setattr(smp.Unet, "forward", lambda _, x: torch.cat([-x[:, :1], x[:, :1]], dim=1) * 2)

    follow("counting")

    counted, calibrated = rows("counted/counts.csv"), rows("calibrated/counts.csv")
    assert all(int(row["count"]) == true_counts["new", row["name"]] + 1 for row in counted)
    assert sum(float(row["estimate"]) for row in counted) < sum(int(row["count"]) for row in counted)
    assert all((float(row["doubt"]) > 0.5) == (row["pixels"] == "4") for row in rows("counted/objects.csv"))
    assert "Doubtful objects" in Path("counted/report.html").read_text(encoding="utf-8")
    assert len(calibrated) == 3
    for row in calibrated:
        assert holds(row, true_counts["new", row["name"]]) and not holds(row, int(row["count"]))
