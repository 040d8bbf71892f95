"""Pixels on another scale are refused, and scans are brought to training's orientation and spacing."""

from functools import partial
from pathlib import Path

import nibabel
import numpy as np
import pytest
import tifffile
import torch
from nibabel.orientations import axcodes2ornt, ornt_transform

import seg_uncertainty as su
from tests.commands.runs import network

RANDOM = np.random.default_rng(0)
GREY = RANDOM.integers(20, 256, (16, 16))
SCAN = RANDOM.random((12, 10, 6), np.float32)
TRAINING = {"images": "images", "masks": "masks", "classes": 3, "steps": 1, "batch_size": 2}


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for folder in ("images", "masks", "new"):
        Path(folder).mkdir()


def own_labels(model, values):
    with torch.no_grad():
        return model(torch.as_tensor(values, dtype=torch.float32)[None, None]).argmax(dim=1)[0].numpy()


def predict(**options):
    return su.predict(images="new", one_pass=True, out="out", overwrite=True, **options)


@pytest.mark.parametrize(
    ("pixels", "full"), [(np.float32(GREY), 255), (np.int16(GREY * 16), 4080), (np.uint16(GREY * 16), 4080)]
)
def test_pixels_without_a_known_range_need_one(pixels, full, capsys):
    tifffile.imwrite("new/a.tif", pixels)
    model = network(channels=1, kernel=1)
    with pytest.raises(su.SegUncertaintyError, match="--max-value"):
        predict(model=model)
    assert not Path("out").exists()
    np.testing.assert_array_equal(
        predict(model=model, max_value=full).labels("a"), own_labels(model, GREY / 255)
    )


def test_one_dark_image_among_bright_ones_is_taken_as_it_is():
    tifffile.imwrite("new/a.tif", np.uint16(GREY))
    tifffile.imwrite("new/b.tif", np.uint16(GREY * 257))
    model = network(channels=1, kernel=1)
    np.testing.assert_array_equal(predict(model=model).labels("a"), own_labels(model, GREY / 65535))


def test_a_12_bit_file_among_16_bit_ones_is_refused_unless_others_lie_between():
    tifffile.imwrite("new/a.tif", np.uint16(GREY * 257))
    tifffile.imwrite("new/b.tif", np.uint16(GREY * 16))
    model = network(channels=1, kernel=1)
    with pytest.raises(su.SegUncertaintyError, match=r"b\.tif has values up to 4\d+, .*--max-value 65535"):
        predict(model=model)
    tifffile.imwrite("new/c.tif", np.uint16(GREY * 40))
    np.testing.assert_array_equal(predict(model=model).labels("b"), own_labels(model, GREY * 16 / 65535))


@pytest.mark.slow
@pytest.mark.parametrize(("trained", "scale"), [("unit", 1 / 255), ("none", 1)])
def test_an_assumed_normalisation_that_batch_norm_contradicts_is_refused(trained, scale):
    pixels = np.dstack([GREY] * 3).astype(np.uint8)
    tifffile.imwrite("new/a.tif", pixels)
    images = torch.from_numpy(pixels).movedim(-1, 0)[None].float()
    model = torch.nn.Sequential(torch.nn.Conv2d(3, 4, 1), torch.nn.BatchNorm2d(4, momentum=1))
    model(images * scale)
    with pytest.raises(su.SegUncertaintyError, match=f"--normalization {trained} fits"):
        predict(model=model)
    tifffile.imwrite("masks/a.tif", np.uint8(GREY % 4))
    torch.save(model.state_dict(), "weights.pt")
    data = {"images": "new", "masks": "masks"}
    for command in (
        partial(su.distill, images="new"),
        partial(su.place_dropout, **data),
        partial(su.train, init="weights.pt", classes=4, **data),
    ):
        with pytest.raises(su.SegUncertaintyError, match=f"--normalization {trained} fits"):
            command(model=model, out="copy")
    model((images / 255 - 0.45) / 0.225)
    tifffile.imwrite("new/a.tif", pixels // 6)
    assert len(predict(model=model).images) == 1  # darkness is not another normalisation


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::seg_uncertainty.SegUncertaintyWarning")
def test_checkpoints_and_calibrations_remember_which_pixels_are_void():
    pixels = np.float32(GREY / 255)
    pixels[0], pixels[1] = 0, -9999
    for folder in ("images", "new"):
        tifffile.imwrite(f"{folder}/a.tif", pixels)
    tifffile.imwrite("masks/a.tif", np.uint8(GREY % 3))
    voids = {"no_data": 0, "keep_fill_values": True}
    fed = {"model": network(channels=1), "normalization": "per-image"}
    su.train(**fed, **TRAINING, **voids, crop=16, out="run")
    fitted = su.calibrate(**fed, **voids, one_pass=True, images="images", masks="masks", out="fit")
    trained = {"checkpoint": "run", "model": network(channels=1)}

    def void_rows(**options):
        return np.flatnonzero((predict(**options).labels("a") == 255).all(axis=1)).tolist()

    assert void_rows(**trained) == void_rows(model=fed["model"], calibration=fitted) == [0]
    assert void_rows(**trained, keep_fill_values=False) == [0, 1]
    assert void_rows(**trained, no_data=-1) == []


@pytest.mark.parametrize(
    ("trained", "given", "divisor"),
    [
        (np.uint16(GREY * 257), np.uint8(GREY), 1 / 257),
        (np.uint16(GREY * 16), np.uint16(GREY * 256), 16),
        (np.float32(GREY / 255), np.uint8(GREY), 255),
        (np.float32(GREY), np.float32(GREY / 255), 1 / 255),
    ],
)
def test_a_checkpoint_knows_the_scale_of_its_training_images(trained, given, divisor):
    tifffile.imwrite("images/a.tif", trained)
    tifffile.imwrite("masks/a.tif", np.uint8(GREY % 3))
    checkpoint = su.train(model=network(channels=1), **TRAINING, crop=16, out="run")
    tifffile.imwrite("new/a.tif", np.float32(trained))
    usual = predict(checkpoint=checkpoint).map("a", "entropy")
    tifffile.imwrite("new/a.tif", given)
    with pytest.raises(su.SegUncertaintyError, match="--max-value"):
        predict(checkpoint=checkpoint)
    np.testing.assert_allclose(
        predict(checkpoint=checkpoint, max_value=divisor).map("a", "entropy"), usual, atol=1e-4
    )


def write_scan(path, voxels, axes="RAS", spacing=(1, 1, 2)):
    """`voxels` are in RAS order, and keep their place in the patient."""
    turn = ornt_transform(axcodes2ornt("RAS"), axcodes2ornt(axes))
    nibabel.Nifti1Image(voxels, np.diag([*spacing, 1.0])).as_reoriented(turn).to_filename(path)


def in_ras(path):
    return np.asarray(nibabel.as_closest_canonical(nibabel.load(path)).dataobj)


@pytest.mark.parametrize("dims", [2, 3])
def test_scans_are_turned_for_the_network_and_their_results_back(dims):
    model = network(channels=1, dims=dims)
    su.save_checkpoint(model, "ours", classes=3, normalization="none", orientation="RAS")
    slices = np.moveaxis(SCAN, -1, 0)
    expected = own_labels(model, SCAN) if dims == 3 else np.stack([own_labels(model, s) for s in slices], -1)
    orders = ("RAS", "LPS", "PIR", "SLA")
    for axes in orders:
        write_scan(f"images/{axes}.nii.gz", SCAN, axes)
        write_scan(f"masks/{axes}.nii.gz", np.uint8(expected), axes)
    data = {"images": "images", "masks": "masks", "one_pass": True, "size_multiple": 1}
    assert su.evaluate(checkpoint="ours", model=model, **data, out="out").metrics["miou"] == 1
    for axes in orders:
        np.testing.assert_array_equal(in_ras(f"out/labels/{axes}.nii.gz"), expected)
        assert nibabel.aff2axcodes(nibabel.load(f"out/labels/{axes}.nii.gz").affine) == tuple(axes)


def test_a_network_that_saw_two_orientations_as_stored_still_does():
    model = network(channels=1, dims=3)
    su.save_checkpoint(model, "ours", classes=3, normalization="none", orientation=("RAS", "LAS"))
    write_scan("new/a.nii.gz", SCAN, "LAS")
    found = predict(checkpoint="ours", model=model, size_multiple=1).labels("a")
    np.testing.assert_array_equal(found, own_labels(model, SCAN[::-1].copy()))


def test_training_learns_the_same_from_scans_however_they_are_stored():
    weights = []
    for axes in ("LPS", "ASR"):
        for name, own in {"a": axes, "b": "LPS", "c": "LPS"}.items():
            write_scan(f"images/{name}.nii.gz", SCAN, own)
            write_scan(f"masks/{name}.nii.gz", np.uint8(SCAN * 3), own)
        options = TRAINING | {"batch_size": 8, "steps": 2}
        trained = su.train(model=network(channels=1), **options, crop=8, out=axes)
        assert trained.orientation == ("LPS",)
        weights.append(trained.model[0].weight)
    torch.testing.assert_close(*weights)


def test_a_scan_of_another_spacing_is_resampled_to_that_of_training():
    write_scan("images/a.nii.gz", SCAN)
    write_scan("masks/a.nii.gz", np.uint8(SCAN * 3))
    model = network(channels=1, dims=3)
    trained = su.train(model=model, **TRAINING, normalization="none", crop=8, out="run")
    write_scan("new/usual.nii.gz", SCAN)
    write_scan("new/fine.nii.gz", SCAN.repeat(3, axis=2), "SLA", spacing=(1, 1, 2 / 3))
    predict(checkpoint=trained)
    usual, fine = (in_ras(f"out/maps/{name}.entropy.nii.gz") for name in ("usual", "fine"))
    np.testing.assert_allclose(fine[:, :, 1::3], usual, atol=1e-4)
    predict(checkpoint=trained, resize=0)
    assert np.abs(in_ras("out/maps/fine.entropy.nii.gz")[:, :, 1::3] - usual).max() > 0.01
