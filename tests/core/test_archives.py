import zipfile

import numpy as np
import pytest

from seg_uncertainty.core.archives import read_array, write_arrays

ARRAYS = {
    "noise": np.random.default_rng(0).random((700, 300), np.float32).T,
    "zeros": np.zeros(3_000_000, np.uint8),
    "none": np.array([], str),
}


@pytest.mark.parametrize("compressed", [True, False])
def test_numpy_reads_what_we_write(tmp_path, compressed):
    write_arrays(tmp_path / "a.npz", ARRAYS, compressed=compressed)
    with np.load(tmp_path / "a.npz") as archive:
        np.testing.assert_equal(dict(archive), ARRAYS)
    assert ((tmp_path / "a.npz").stat().st_size < 1_000_000) == compressed


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_we_read_what_numpy_writes(tmp_path, save):
    save(tmp_path / "a.npz", **ARRAYS)
    np.testing.assert_equal({name: read_array(tmp_path / "a.npz", name) for name in ARRAYS}, ARRAYS)


@pytest.mark.parametrize("place", [61, 70, 200, 5000])
def test_damage_is_noticed(tmp_path, place):
    np.savez_compressed(path := tmp_path / "a.npz", noise=ARRAYS["noise"])
    content = bytearray(path.read_bytes())
    content[place : place + 8] = b"\xff" * 8
    path.write_bytes(content)
    with pytest.raises((zipfile.BadZipFile, ValueError, EOFError)):
        read_array(path, "noise")
