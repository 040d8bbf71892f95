"""--probabilities and --labels through the commands. tests/data/test_saved.py has the forms of the files."""

import os
import pickle
import shutil
from dataclasses import replace

import numpy as np
import pytest
import torch
from PIL import Image
from sklearn.metrics import jaccard_score

import seg_uncertainty as su
from seg_uncertainty.cli import main
from seg_uncertainty.core.binding import Binding
from seg_uncertainty.data import inputs
from seg_uncertainty.data.saved import arrays
from seg_uncertainty.inference.saved import SavedPredictor
from tests.calibration.fits import fit
from tests.commands.runs import Scene, assert_maps_close, network, reference
from tests.commands.test_large_inputs import AFFINE, nibabel, rasterio, write_raster
from tests.commands.test_ranks import launch
from tests.predictions import synthetic


class Saved(Scene):
    def fold(self, folder, seed, names=("im0", "im1")):
        """One network's probabilities, by name."""
        (self.root / folder).mkdir(exist_ok=True)
        with torch.no_grad():
            found = {name: network(seed=seed)(self.tensor(name))[0].softmax(dim=0) for name in names}
        for name, probs in found.items():
            np.save(self.root / folder / f"{name}_probs.npy", probs.numpy())
        return found

    def words(self, command, out, folders, *more):
        words = [
            command,
            "--images",
            self.root / "images",
            "--out",
            self.root / out,
            "--device",
            "cpu",
            *more,
        ]
        words += ["--masks", self.root / "masks"] * (command != "predict")
        return [*map(str, words), *(f"--probabilities={self.root / folder}" for folder in folders)]

    def saved(self, command, out, folders, *more):
        return main(self.words(command, out, folders, *more))


@pytest.fixture
def scene(tmp_path):
    return Saved.make(tmp_path, count=2)


def assert_same_metrics(found, expected):
    for key in ("pixels", "miou", "mean_dice", "pixel_accuracy", "nll", "ece"):
        assert found[key] == pytest.approx(expected[key], abs=1e-5), key
    assert list(found["error_detection"]) == list(expected["error_detection"])
    for name, figures in expected["error_detection"].items():
        assert found["error_detection"][name]["ap"] == pytest.approx(figures["ap"], abs=1e-3)


@pytest.mark.slow
def test_a_unet_gives_the_same_in_one_pass_and_as_saved_probabilities(scene):
    smp = pytest.importorskip("segmentation_models_pytorch")
    torch.manual_seed(0)
    model, root = smp.Unet("resnet18", encoder_weights=None, classes=3).eval(), scene.root
    data = {"images": root / "images", "masks": root / "masks"}
    live = {"model": model, "normalization": "unit", "one_pass": True, "classes": 3}
    once = su.evaluate(**live, **data, save_probabilities=True, out=root / "once")
    again = su.evaluate(probabilities=root / "once" / "probabilities", **data, out=root / "again")
    assert_same_metrics(again.metrics, once.metrics)
    for name in ("im0", "im1"):
        assert len(np.unique(once.labels(name))) > 1
        np.testing.assert_array_equal(again.labels(name), once.labels(name))
        np.testing.assert_allclose(again.map(name, "entropy"), once.map(name, "entropy"), atol=1e-5)


def test_our_own_read_back_with_no_flags_and_are_not_tempered(scene):
    random, images = np.random.default_rng(0), scene.root / "images"
    assert scene.run("calibrate", "fit.safetensors") == 0
    bands = random.random((3, 40, 50), np.float32)
    bands[:, :5] = np.nan
    write_raster(images / "map.tif", bands)
    nibabel.save(nibabel.Nifti1Image(random.random((3, 3, 3), np.float32), AFFINE), images / "cube.nii")
    for name in ("tiny.png", "tiny.bmp"):
        Image.fromarray(random.integers(0, 256, (3, 3, 3), np.uint8)).save(images / name)
    flags = "--calibration", scene.root / "fit.safetensors", "--save-probabilities"
    assert scene.run("predict", "ours", *flags) == scene.saved("predict", "back", ["ours/probabilities"]) == 0
    ours, back = (su.open_results(scene.root / out) for out in ("ours", "back"))
    assert len(back.images) == 6 and not back.run["warnings"]
    for name in (row["name"] for row in ours.images):
        np.testing.assert_array_equal(back.labels(name), ours.labels(name))
        np.testing.assert_allclose(back.map(name, "confidence"), ours.map(name, "confidence"), atol=1e-6)
    assert scene.saved("predict", "ours", ["ours/probabilities"], "--overwrite") == 1
    assert (scene.root / "ours" / "probabilities" / "im0.npy").exists()


@pytest.mark.parametrize("tile", [None, 16])
def test_three_folders_give_the_variance_of_float64(scene, tile):
    folds = [scene.fold(name, seed) for seed, name in enumerate("abc")]
    for name, probs in folds[2].items():  # each folder is read in its own way
        np.save(scene.root / "c" / f"{name}_probs.npy", probs.log().permute(1, 2, 0).numpy() + 1)
    folders = [scene.root / name for name in "abc"]
    results = su.predict(
        probabilities=folders, images=scene.root / "images", tile=tile, out=scene.root / "out"
    )
    for name in ("im0", "im1"):
        labels, maps = reference(torch.stack([fold[name] for fold in folds]))
        assert_maps_close(scene.maps(name), maps)
        np.testing.assert_array_equal(results.labels(name), labels)


@pytest.mark.parametrize("fault", ["missing", "size", "classes", "cut"])
def test_folders_that_differ_fail_for_that_file_alone(scene, fault, capsys):
    scene.fold("a", 0)
    probs, path = scene.fold("b", 1)["im1"].numpy(), scene.root / "b" / "im1_probs.npy"
    np.save(path, {"size": probs[:, 1:], "classes": np.concatenate([probs, 0 * probs])}.get(fault, probs))
    if fault in ("missing", "cut"):
        path.unlink() if fault == "missing" else os.truncate(path, 500)
    assert scene.saved("evaluate", "out", "ab") == 3 and scene.finished() == ["im0"]
    [failure] = scene.json("out/run.json")["failed"]
    assert str(path.parent) in failure["error"] and "im1" in failure["error"]
    assert failure["error"] in capsys.readouterr().err


def test_a_changed_file_has_its_input_done_again_and_another_folder_is_refused(scene, capsys):
    scene.fold("a", 0)
    assert scene.saved("predict", "out", "a") == scene.saved("predict", "out", "a") == 0
    assert "2 of 2 images already done" in capsys.readouterr().err
    changed = scene.fold("a", 1, ["im1"])["im1"]
    assert scene.saved("predict", "out", "a") == 0 and "1 of 2 images already done" in capsys.readouterr().err
    np.testing.assert_allclose(scene.maps("im1")["confidence"], changed.amax(dim=0), rtol=1e-3, atol=1e-6)
    scene.fold("b", 2)
    assert scene.saved("predict", "out", "b") == 1 and "probabilities" in capsys.readouterr().err


def test_a_calibration_is_bound_to_the_classes_and_the_number_of_folders(scene, capsys):
    for seed, name in enumerate("abc"):
        scene.fold(name, seed)
    assert scene.saved("calibrate", "fit.safetensors", "ab") == 0
    said = capsys.readouterr().out
    assert "check only that there are 3 classes and 2 folders" in said
    assert said.endswith("fit.safetensors --probabilities DIR --probabilities DIR\n")
    flags = "--calibration", scene.root / "fit.safetensors"
    assert scene.saved("predict", "out", "abc", *flags) == scene.run("predict", "out", *flags) == 1
    assert scene.saved("predict", "out", "bc", *flags) == 0
    assert np.isfinite(scene.maps("im0")["error_probability"]).all()


def test_a_large_raster_is_read_in_windows(tmp_path, monkeypatch):
    scene, random = Saved.make(tmp_path, count=0), np.random.default_rng(0)
    samples = random.dirichlet([1] * 3, (2, 70, 90)).transpose(0, 3, 1, 2).astype(np.float32)
    image = random.random((1, 70, 90), np.float32)
    image[:, :20] = -1
    write_raster(tmp_path / "images" / "map.tif", image, nodata=-1)
    for folder in "ab":
        (tmp_path / folder).mkdir()
    write_raster(tmp_path / "a" / "map.tif", samples[0])
    np.save(tmp_path / "b" / "map.npy", samples[1])
    monkeypatch.setattr(inputs, "_HELD_VALUES", 0)
    monkeypatch.setattr("seg_uncertainty.data.saved.folders._ASKED_VALUES", 3000)
    sizes = []
    for kind in (arrays.SavedArray, arrays._SavedRaster):
        monkeypatch.setattr(kind, "read", lambda *a, read=kind.read: sizes.append((v := read(*a)).size) or v)
    assert scene.saved("predict", "out", "ab", "--tile", 32) == 0 and max(sizes) == 3 * 32 * 32
    with rasterio.open(tmp_path / "out" / "maps" / "map.tif") as file:
        found = dict(zip(file.descriptions, file.read(), strict=True))
    maps = reference(torch.from_numpy(samples))[1]
    assert_maps_close(found, {name: np.where(image[0] < 0, np.nan, values) for name, values in maps.items()})


def test_many_folders_make_the_tiles_smaller(scene, monkeypatch):
    folds = [scene.fold(name, seed)["im0"] for seed, name in enumerate("abcdefghijklmn")]
    monkeypatch.setattr("seg_uncertainty.pipeline.sources.saved._TILE_VALUES", 42 * 32 * 32)
    widths, predict = [], SavedPredictor.predict
    monkeypatch.setattr(SavedPredictor, "predict", lambda s, x: widths.append(x.shape[-1]) or predict(s, x))
    assert scene.saved("predict", "out", "abcdefghijklmn") == 0 and set(widths) == {32}
    assert_maps_close(scene.maps("im0"), reference(torch.stack(folds))[1])


def check_nnunet(root, cases, channels):
    """Write `(scan, labels)` as nnU-Net lays out its inputs and predictions, and see that they line up."""
    for folder in ("scans", "truth", "predicted"):
        (root / folder).mkdir()
    for name, (scan, labels) in cases.items():
        for channel in range(channels):
            nibabel.save(nibabel.Nifti1Image(scan, AFFINE), root / "scans" / f"{name}_{channel:04}.nii.gz")
        for folder in ("truth", "predicted"):
            nibabel.save(nibabel.Nifti1Image(labels, AFFINE), root / folder / f"{name}.nii.gz")
        probs = 0.1 + 0.7 * np.eye(3, dtype=np.float32)[labels]
        np.savez_compressed(root / "predicted" / f"{name}.npz", probabilities=probs.T)
        (root / "predicted" / f"{name}.pkl").write_bytes(pickle.dumps({"spacing": [1, 1, 1]}))
    (root / "predicted" / "dataset.json").write_text("{}")
    data = {"probabilities": root / "predicted", "images": root / "scans"}
    assert su.evaluate(**data, masks=root / "truth", out=root / "scored").metrics["miou"] == 1
    results = su.predict(**data, out=root / "out")
    assert len(results.images) == len(cases) and not results.run["warnings"]
    for name, (_, labels) in cases.items():
        np.testing.assert_array_equal(results.labels(name if channels > 1 else f"{name}_0000"), labels)


@pytest.mark.parametrize(("channels", "shapes"), [(1, [(6, 6, 6)]), (2, [(6, 6, 6), (7, 5, 4)])])
def test_nnunets_files_line_up(tmp_path, channels, shapes):
    random = np.random.default_rng(0)
    volumes = [(random.random(shape, np.float32), random.integers(0, 3, shape, np.uint8)) for shape in shapes]
    check_nnunet(tmp_path, {f"case_{index}": case for index, case in enumerate(volumes)}, channels)


@pytest.mark.slow
@pytest.mark.realdata
def test_nnunets_files_line_up_with_real_scans(tmp_path, data):
    cases = {}
    for index, path in enumerate(sorted((data / "hippocampus" / "images").iterdir())[:4]):
        scan, labels = (
            nibabel.load(each).get_fdata() for each in (path, path.parents[1] / "labels" / path.name)
        )
        part = (slice(None if index else min(scan.shape)),) * 3
        cases[path.name.removesuffix(".nii.gz")] = (
            scan[part].astype(np.float32),
            labels[part].astype(np.uint8),
        )
    assert any(len(set(scan.shape)) == 1 for scan, _ in cases.values())
    check_nnunet(tmp_path, cases, 1)


@pytest.mark.parametrize("form", ["ids", "colours"])
def test_labels_are_decoded_as_masks_are_and_void_is_no_prediction(scene, form):
    (folder := scene.root / "vendor").mkdir()
    (scene.root / "classes.txt").write_text("200 0 0 a\n0 200 0 b\n0 0 200 c\n9 9 9 void\n")
    colours, given = np.zeros((256, 3), np.uint8), {}
    colours[:3], colours[255] = 200 * np.eye(3), 9
    for name in ("im0", "im1"):
        given[name] = ids = np.roll(scene.mask(name), 5, axis=0)
        Image.fromarray(ids if form == "ids" else colours[ids]).save(folder / f"{name}_pred.png")
    classes = None if form == "ids" else scene.root / "classes.txt"
    data = {"images": scene.root / "images", "masks": scene.root / "masks", "out": scene.root / "out"}
    fitted = replace(
        fit(*synthetic(classes=3)[:2]), binding=Binding("saved labels", "", 1, "independent", "none")
    )
    results = su.evaluate(labels=folder, classes=classes, calibration=fitted, **data)
    for name, ids in given.items():
        np.testing.assert_array_equal(results.labels(name), np.where(ids == 255, results.run["void"], ids))
    found, truth = (
        np.concatenate([x.ravel() for x in each]) for each in (given.values(), map(scene.mask, given))
    )
    known = truth != 255
    assert results.metrics["miou"] == pytest.approx(
        jaccard_score(truth[known], found[known], labels=range(3), average="macro")
    )


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("", "needs --checkpoint PATH or --probabilities PATH or --labels PATH"),
        ("--checkpoint a --probabilities b", "not --checkpoint and --probabilities"),
        ("--labels a --probabilities b", "not --probabilities and --labels"),
        ("--probabilities a ./a", "one folder twice"),
        ("--probabilities a --samples 5 --flips --resize 64", "leave out --resize, --flips, --samples"),
        ("--probabilities a --model unet", "leave out --model"),
        ("--labels a --output logits", "leave out --output"),
        ("--checkpoint a --axes kyx", "--axes describes"),
    ],
)
def test_wrong_usage(flags, cause, capsys):
    for command in ("predict", "evaluate --masks m", "calibrate --masks m"):
        assert main(f"{command} --images i --out o {flags}".split()) == 2
        assert cause in capsys.readouterr().err


def test_python_takes_one_source_too():
    with pytest.raises(su.SegUncertaintyError, match="one source"):
        su.predict(model=network(), probabilities="a", images="i", out="o")


def test_the_maps_are_made_on_the_device(scene, gpu):
    folds = [scene.fold(name, seed)["im0"] for seed, name in enumerate("ab")]
    shutil.copy(scene.root / "images" / "im0.png", scene.root / "images" / "im1.png")
    for folder in "ab":
        shutil.copy(scene.root / folder / "im0_probs.npy", scene.root / folder / "im1_probs.npy")
    assert scene.saved("predict", "out", "ab", "--device", "cuda", "--backend", "einsum") == 0
    assert_maps_close(scene.maps("im1"), reference(torch.stack(folds))[1])


@pytest.mark.slow
def test_two_processes_give_the_results_of_one(scene):
    scene.fold("a", 0), scene.fold("b", 1)
    command = ["seg_uncertainty", *scene.words("evaluate", "two", "ab", "--save-probabilities")]
    statuses, errors = launch(command, command)
    assert statuses == [0, 0], errors
    assert scene.saved("evaluate", "one", "ab", "--save-probabilities") == 0
    assert_same_metrics(scene.json("two/metrics.json"), scene.json("one/metrics.json"))
    assert sorted(os.listdir(scene.root / "two" / "probabilities")) == ["im0.npy", "im1.npy"]
