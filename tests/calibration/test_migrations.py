"""Files of the earlier versions are checked as they are stored, and upgraded as they are opened."""

import hashlib
import json
import shutil

import pytest
import safetensors
import torch

from seg_uncertainty.calibration import migrations
from seg_uncertainty.calibration.calibration import Calibration, load_calibration
from seg_uncertainty.core.errors import InputError
from tests.calibration.test_file import KEY, rewrite
from tests.promises.examples import STORED

OVERLAPPING = "0.2.0.dev0-multilabel"


@pytest.fixture(params=["0.1.0", "0.2.0.dev0", "0.2.0", OVERLAPPING])
def old(request, tmp_path):
    return shutil.copy(STORED / request.param / "calibration.safetensors", tmp_path / "old")


def record_of(path):
    with safetensors.safe_open(path, "pt") as file:
        return json.loads(file.metadata()[KEY])


def test_it_is_known_by_its_own_bytes_and_saved_in_the_newest_version(old, tmp_path):
    loaded = load_calibration(old)
    assert loaded.sha256 == hashlib.sha256(old.read_bytes()).hexdigest()
    loaded.save(tmp_path / "new")
    assert record_of(tmp_path / "new")["format_version"] == 3
    stored = record_of(old).get("classes", [record_of(old)])
    for again, record in zip(load_calibration(tmp_path / "new").by_class, stored, strict=True):
        assert isinstance(again, Calibration) and again.temperature == record["temperature"]


@pytest.mark.parametrize("change", ["temperature", "version", "tensor", "stranger"])
def test_an_edited_one_is_refused(old, change):
    record = record_of(old)
    prefix = "1/" if "classes" in record else ""
    tensors = {
        "tensor": {f"{prefix}error_model.output_bias": torch.tensor(1.0)},
        "stranger": {f"{prefix}error_model.more": torch.zeros(1)},
    }
    if change == "temperature":
        record.get("classes", [record])[-1]["temperature"] = 1.0
    if change == "version":
        record["format_version"] = 3
    rewrite(old, record, tensors.get(change))
    with pytest.raises(InputError, match="damaged"):
        load_calibration(old)


@pytest.mark.parametrize("saved_again", [False, True])
def test_a_file_that_lost_a_class_is_refused(tmp_path, saved_again):
    path = shutil.copy(STORED / OVERLAPPING / "calibration.safetensors", tmp_path / "fit")
    if saved_again:
        load_calibration(path).save(path)
    rewrite(path, {"classes": record_of(path)["classes"][:1]})
    with pytest.raises(InputError, match="damaged"):
        load_calibration(path)


@pytest.mark.parametrize(
    ("areas", "kept"),
    [
        ([[500, 300]] * 5 + [[503, 297]] * 5 + [[100, 700]], 2),
        ([[500, 300]] * 4 + [[100 + 50 * n, 700 - 50 * n] for n in range(7)], 11),
        ([[800, 0]] * 11, 11),
    ],
    ids=["one clip", "a few alike", "empty masks"],
)
def test_masks_that_nearly_all_have_the_same_areas_count_once(areas, kept):
    counts = torch.tensor(areas).double()[:, None].expand(-1, 3, -1)
    stored = {"held_out.true": counts, "held_out.expected": counts, "familiarity.center": torch.zeros(3)}
    _, tensors = migrations.upgrade(2, {"binding": {}}, stored)
    assert len(tensors["held_out.true"]) == len(tensors["held_out.expected"]) == kept
