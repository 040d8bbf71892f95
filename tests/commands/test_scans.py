"""The commands on DICOM series, NRRD and MetaImage."""

import zipfile

import nibabel
import numpy as np
import pytest

import seg_uncertainty as su
from seg_uncertainty.cli import main
from tests.commands.runs import Scene, grey
from tests.data.reading import noise, write_volume
from tests.data.scans import OBLIQUE, PATIENT, UID, read_seg, to_ras, write_itk, write_seg, write_series

VOXELS = noise(14, 12, 5, dtype=np.int16) // 64 - 256
IDS = np.digitize(VOXELS, [-80, 80]).astype(np.uint8)
SCALE = "--max-value", 100


@pytest.fixture
def scene(tmp_path):
    """One scan in each format, each with a mask in another."""
    scene = Scene.make(tmp_path, count=0, factory="grey")
    scene.slices = write_series(tmp_path / "images" / "a", VOXELS, OBLIQUE, name="IM{}")
    write_seg(tmp_path / "masks" / "a.dcm", scene.slices, {"class_1": IDS == 1, "class_2": IDS == 2})
    for name, image, mask in (("b", ".nii", ".nrrd"), ("c", ".nrrd", ".mhd"), ("d", ".mhd", ".nii")):
        for path, values in ((f"images/{name}{image}", VOXELS), (f"masks/{name}{mask}", IDS)):
            if path.endswith(".nii"):
                write_volume(tmp_path / path, values, to_ras(OBLIQUE))
            else:
                write_itk(tmp_path / path, values, OBLIQUE)
    return scene


def test_every_format_gives_the_same_results_and_none_names_the_patient(scene, capfd):
    assert scene.run("evaluate", "out", *SCALE, "--save-probabilities", "--dicom-seg") == 0
    out = scene.root / "out"
    assert main(["heatmaps", str(out), "--map", "entropy"]) == 0
    results = su.open_results(out)
    assert len(np.unique(results.labels("b"))) > 1
    for name in "acd":
        assert np.array_equal(results.labels(name), results.labels("b"))
        assert np.array_equal(results.map(name, "entropy"), results.map("b", "entropy"))
        assert (out / "overlays" / f"{name}.png").read_bytes() == (out / "overlays" / "b.png").read_bytes()
    errors = [row["error_rate"] for row in results.images]
    assert errors == pytest.approx([(results.labels("b") != IDS).mean()] * 4)
    assert all(row["area"] == pytest.approx(row["pixels"] * 0.75e-3, rel=1e-4) for row in results.areas)
    assert np.array_equal(read_seg(out / "labels" / "a.seg.dcm", scene.slices)[0], results.labels("a"))

    again = su.predict(
        probabilities=out / "probabilities", images=scene.root / "images", out=out.parent / "2"
    )
    assert all(np.array_equal(again.labels(name), results.labels(name)) for name in "abcd")
    assert not list(again.path.rglob("*.dcm"))

    texts = [text.encode() for text in capfd.readouterr()]
    for path in out.rglob("*"):
        if path.suffix == ".npz":
            with zipfile.ZipFile(path) as archive:
                texts += map(archive.read, archive.namelist())
        elif path.is_file() and path.suffix != ".dcm":
            texts.append(path.read_bytes())
    assert PATIENT["PatientID"].encode() in (out / "labels" / "a.seg.dcm").read_bytes()
    assert not any(word in text.lower() for text in texts for word in (b"secret", b"19310204", UID.encode()))


def test_a_run_resumes_and_notices_any_file_of_a_scan(scene, capsys):
    def run(status, done):
        assert scene.run("predict", "out", *SCALE) == status
        log = capsys.readouterr().err
        assert f"{done} of 4 images already done" in log
        return log

    assert scene.run("predict", "out", *SCALE) == 0
    run(0, 4)
    for path in (scene.slices[3], scene.root / "images" / "d.raw"):
        path.write_bytes(path.read_bytes()[:-2] + b"\1\0")
    run(0, 2)
    scene.slices[2].unlink()
    assert "has a gap of 4 mm" in run(3, 3)
    assert not list((scene.root / "out" / "labels").glob("a.*"))


def test_scans_train_and_calibrate(scene):
    folders = {"images": scene.root / "images", "masks": scene.root / "masks", "device": "cpu"}
    su.train(model=grey(), classes=3, steps=2, crop=8, out=scene.root / "run", **folders)
    codes = nibabel.aff2axcodes(to_ras(OBLIQUE))
    assert su.load_checkpoint(scene.root / "run", grey()).orientation == ("".join(codes),)
    assert scene.run("calibrate", "calibration.safetensors", *SCALE) == 0


@pytest.mark.realdata
def test_the_liver_is_mapped_from_its_slices(data, tmp_path):
    folder = data / "dicom" / "liver"
    results = su.evaluate(
        model=grey(),
        images=folder / "ct-3slice",
        masks=folder / "liver.dcm",
        classes="background,liver,other",
        normalization="per-image",
        samples=2,
        dicom_seg=True,
        out=tmp_path,
    )
    labels, slices = results.labels("ct-3slice"), sorted((folder / "ct-3slice").iterdir(), reverse=True)
    assert labels.any() and np.array_equal(
        read_seg(tmp_path / "labels" / "ct-3slice.seg.dcm", slices)[0], labels
    )
    assert sum(row["area"] for row in results.areas) == pytest.approx(
        512 * 512 * 3 * 0.810547**2 / 1000, rel=1e-4
    )
