import json
import pickle
from dataclasses import replace
from pathlib import Path

import pytest
import safetensors.torch
import torch
from hypothesis import given
from hypothesis import strategies as st

from seg_uncertainty.calibration.calibration import (
    apply_calibration,
    check_binding,
    load_calibration,
    serialize,
)
from seg_uncertainty.core.errors import InputError
from tests.calibration.fits import BINDING
from tests.predictions import synthetic

KEY = "seg_uncertainty_calibration"


@pytest.fixture
def path(calibration, tmp_path):
    calibration.save(tmp_path / "new folder" / "é.safetensors")
    return tmp_path / "new folder" / "é.safetensors"


def rewrite(path, record=None, tensors=None):
    with safetensors.safe_open(path, "pt") as file:
        changed = json.loads(file.metadata()[KEY]) | (record or {})
    kept = safetensors.torch.load(path.read_bytes()) | (tensors or {})
    kept = {name: tensor for name, tensor in kept.items() if tensor is not None}
    path.write_bytes(safetensors.torch.save(kept, {KEY: json.dumps(changed)}))


def test_a_loaded_calibration_gives_the_same_maps_and_outlives_its_file(calibration, path):
    loaded, prediction = load_calibration(str(path)), synthetic(seed=1)[0]
    path.write_bytes(bytes(path.stat().st_size))
    expected, found = (vars(apply_calibration(each, prediction)) for each in (calibration, loaded))
    torch.testing.assert_close(found, expected, rtol=0, atol=0)
    assert (loaded.temperature, loaded.risk) == (calibration.temperature, 0.1)
    assert serialize(loaded) == serialize(calibration)


def test_a_calibration_without_label_sets_loads(calibration, path):
    replace(calibration, risk=None, threshold=None).save(path)
    assert apply_calibration(load_calibration(path), synthetic()[0]).label_sets is None


def test_a_newer_version_says_to_upgrade(path):
    rewrite(path, {"format_version": 4}, {"something.new.here": torch.zeros(1)})
    with pytest.raises(InputError, match=r"é.safetensors has format version 4.*upgrade"):
        load_calibration(path)


@pytest.mark.parametrize(
    ("record", "tensors"),
    [
        ({"format_version": "1"}, None),
        ({"temperature": 1.0}, None),
        ({"threshold": None}, None),
        ({"binding": []}, None),
        (None, {"error_model.output": None}),
        (None, {"error_model.output": torch.zeros(3)}),
        (None, {"error_model.output_bias": torch.tensor(torch.nan)}),
        (None, {"error_model.output_bias": torch.zeros((), dtype=torch.bfloat16)}),
        (None, {"stranger": torch.zeros(1)}),
    ],
)
def test_a_changed_file_is_refused(path, record, tensors):
    rewrite(path)
    load_calibration(path)
    rewrite(path, record, tensors)
    with pytest.raises(InputError, match=r"é.safetensors.*damaged"):
        load_calibration(path)


@given(place=st.floats(0, 1, exclude_max=True), bit=st.integers(0, 7), truncate=st.booleans())
def test_a_flipped_bit_or_a_cut_is_noticed(calibration, tmp_path_factory, place, bit, truncate):
    content = bytearray(serialize(calibration))
    index = int(place * len(content))
    content[index] ^= 1 << bit
    path = tmp_path_factory.getbasetemp() / "damaged.safetensors"
    path.write_bytes(content[:index] if truncate else content)
    with pytest.raises(InputError, match=r"damaged\.safetensors"):
        load_calibration(path)


@pytest.mark.parametrize(
    "content",
    [b"", pickle.dumps({"temperature": 1}), safetensors.torch.save({"weight": torch.zeros(2)})],
    ids=["empty", "pickle", "checkpoint"],
)
def test_another_kind_of_file_is_refused(path, content):
    path.write_bytes(content)
    with pytest.raises(InputError, match=r"is not a calibration file; write one with"):
        load_calibration(path)


def test_a_missing_file_or_a_folder_is_named(tmp_path):
    for path in (tmp_path / "absent", tmp_path):
        with pytest.raises(InputError, match=f"no calibration file .*{path.name}"):
            load_calibration(path)


def test_a_save_that_fails_keeps_the_earlier_file(calibration, path, monkeypatch):
    def fill_the_disk(file, content):
        with file.open("wb") as opened:
            opened.write(content[:100])
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(Path, "write_bytes", fill_the_disk)
    with pytest.raises(OSError, match="No space"):
        replace(calibration, temperature=5.0).save(path)
    assert load_calibration(path).temperature == calibration.temperature
    assert list(path.parent.iterdir()) == [path]


@pytest.mark.parametrize(
    ("change", "classes", "message"),
    [
        ({"weights": "1" * 64}, 4, "with other weights;"),
        ({"dropout": "head: Dropout(0.2)"}, 4, "with other dropout layers or rates;"),
        ({"samples": 20}, 4, r"with samples=10 \(this run has 20\);"),
        ({"draws": "stratified"}, 4, r"draws=independent \(this run has stratified\)"),
        ({"flips": "all", "samples": 2}, 4, r"samples=10 .* and flips=none \(this run has all\)"),
        ({}, 5, r"classes=4 \(this run has 5\)"),
    ],
)
def test_a_mismatch_with_the_binding_is_named(path, change, classes, message):
    loaded = load_calibration(path)
    check_binding(loaded, BINDING, 4)
    with pytest.raises(InputError, match=message):
        check_binding(loaded, replace(BINDING, **change), classes)
