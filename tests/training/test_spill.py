"""Data that outgrows the cache gives the same batches."""

import resource

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from seg_uncertainty.data.items import Item
from seg_uncertainty.training import examples
from seg_uncertainty.training.history import History
from seg_uncertainty.training.train import train_network
from tests.data.test_channel_files import write
from tests.training import toy
from tests.training.test_resuming import assert_same_run, disturbed, interrupt


@given(
    shape=st.lists(st.integers(1, 9), min_size=3, max_size=4),
    dtype=st.sampled_from(["bool", "uint8", "int16", "float64"]),
    volume=st.booleans(),
    seed=st.integers(0, 99),
)
def test_any_window_comes_back_as_it_was(shape, dtype, volume, seed):
    rng, file = np.random.default_rng(seed), examples.Spill()
    arrays = [rng.integers(3, size=shape).astype(dtype) for _ in range(3)]
    window = tuple(slice(rng.integers(size), size) for size in shape[: 2 + volume])
    for array, stored in zip(arrays, [file.add(array, volume=volume) for array in arrays], strict=True):
        np.testing.assert_array_equal(stored[window], array[window], strict=True)


def write_volumes(folder):
    rng = np.random.default_rng(0)
    for name in range(5):
        voxels = rng.random((20, 18, 5), np.float32)
        voxels[: 2 * name] = np.nan
        write(folder / "images" / f"{name}.nii.gz", voxels)
        write(folder / "masks" / f"{name}.nii.gz", toy.blocks(rng, voxels.shape))


@pytest.mark.parametrize("room", ["enough", "none", "runs out"])
@pytest.mark.parametrize("write_data", [write_volumes, lambda folder: toy.write_pairs(folder, count=5)])
def test_the_batches_are_the_same_and_each_file_is_decoded_once(tmp_path, monkeypatch, write_data, room):
    write_data(tmp_path)
    run = toy.settings(tmp_path, rotate=20.0)
    expected = list(toy.crops_of(run).batches(range(6), workers=0))
    monkeypatch.setattr(examples, "CACHE_BYTES", 0)
    monkeypatch.setattr(examples, "DISK_SHARE", 0.5 * (room != "none"))
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    with monkeypatch.context() as patch:
        patch.setattr(examples, "note", (notes := []).append)
        patch.setattr("seg_uncertainty.training.dataset.note", lambda _: None)
        try:
            resource.setrlimit(
                resource.RLIMIT_FSIZE, (25_000 if room == "runs out" else limits[0], limits[1])
            )
            crops = toy.crops_of(run)
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert len(notes) == (room != "enough")
    if room == "enough":
        monkeypatch.delattr(Item, "open")
    torch.testing.assert_close(list(crops.batches(range(6), workers=2)), expected, rtol=0, atol=0)


def test_a_run_resumes_exactly_whatever_is_cached(tmp_path, monkeypatch):
    monkeypatch.setattr(History, "write_curve", lambda *_: None)
    toy.write_pairs(tmp_path, count=4)
    train_network(toy.settings(tmp_path, out=tmp_path / "whole", steps=7, save_every=3))
    monkeypatch.setattr(examples, "CACHE_BYTES", 0)
    disturbed(run := toy.settings(tmp_path, steps=7, save_every=3), 5, interrupt, KeyboardInterrupt)
    train_network(run)
    assert_same_run(tmp_path / "whole", tmp_path / "run")
