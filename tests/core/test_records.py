import errno

import numpy as np
import pytest
import torch

from seg_uncertainty.core.atomic import atomic_path, write_text
from seg_uncertainty.core.classes import ClassTable
from seg_uncertainty.core.errors import InputError, check_format_version, import_extra
from seg_uncertainty.core.hardware import parse_bytes, resolve_device
from seg_uncertainty.core.normalization import Normalization


@pytest.mark.parametrize(
    ("size", "count"),
    [(1000, 1000), (1e6, 10**6), ("512MiB", 2**29), (" 2 gb ", 2 * 10**9), ("1.5KiB", 1536), ("77", 77)],
)
def test_sizes(size, count):
    assert parse_bytes(size) == count


@pytest.mark.parametrize("size", [0, -1, True, "lots", "", "1,5GB", float("nan"), float("inf")])
def test_bad_sizes(size):
    with pytest.raises(InputError, match="512MiB"):
        parse_bytes(size)


def test_a_failed_write_keeps_the_earlier_file_and_names_it(tmp_path):
    target = tmp_path / "new folder" / "a.nii.gz"
    write_text(target, "earlier")
    with pytest.raises(OSError, match=r"a\.nii\.gz"), atomic_path(target) as partial:
        assert partial.name.endswith(".nii.gz")
        partial.write_text("half")
        raise OSError(errno.ENOSPC, "No space left on device")
    assert [path.read_text() for path in target.parent.iterdir()] == ["earlier"]


def test_a_class_table_survives_json():
    table = ClassTable(("road", "sky"), (7, 23), ((1, 2, 3), (4, 5, 6)))
    assert ClassTable.from_json(table.to_json()) == table == ["road", "sky"]


@pytest.mark.parametrize("classes", [1, 10**9, ["a", "a"], "ab", {-1: "a", 0: "b"}])
def test_bad_classes(classes):
    with pytest.raises(InputError):
        ClassTable.of(classes)


@pytest.mark.parametrize("dtype", [np.uint8, np.uint16])
def test_unsigned_pixels_are_scaled_by_their_full_range(dtype):
    pixels = np.array([[[0], [np.iinfo(dtype).max]]], dtype)
    assert Normalization.of((0.5, 0.25)).apply(pixels).ravel().tolist() == [-2, 2]


def test_no_data_has_no_effect_on_scaling():
    pixels = np.array([[[1.0], [3.0], [np.nan]]])
    scaled = Normalization.of("per-image").apply(pixels, ~np.isnan(pixels[..., 0]))
    assert scaled.ravel().tolist() == [-1, 1, 0]


def test_a_newer_format_is_refused():
    with pytest.raises(InputError, match=r"x.bin has format version 2.*upgrade"):
        check_format_version(2, 1, "x.bin")


def test_a_missing_extra_is_named():
    with pytest.raises(InputError, match="extra 'geo'"):
        import_extra("no_such_module", "geo")


@pytest.mark.parametrize("device", ["gpu", "meta", f"cuda:{torch.cuda.device_count()}"])
def test_bad_devices(device):
    with pytest.raises(InputError, match="cpu"):
        resolve_device(device)
