"""Overlapping classes: each must get what the matching one-output network gets, from shared passes."""

import copy
import json
from dataclasses import replace

import nibabel
import numpy as np
import pytest
import rasterio
import tifffile
import torch
from PIL import Image
from scipy.special import expit
from torch import nn

import seg_uncertainty as su
from seg_uncertainty.calibration import fitting
from seg_uncertainty.cli import main
from seg_uncertainty.core.errors import FilesFailedError, RequirementError
from seg_uncertainty.pipeline import pipeline
from seg_uncertainty.report import page
from seg_uncertainty.second_opinion.encoder import Encoder
from tests.commands import graphs
from tests.commands.runs import network
from tests.second_opinion.encoders import tiny_encoder

NAMES = ["organ", "lesion", "vessel"]
COMMON = {"normalization": "unit", "images": "images", "device": "cpu"}


def output_of(model, index):
    """The one-output network that is one of `model`'s outputs. Its dropout has the same name and draws."""
    single = copy.deepcopy(model)
    head = single[3]
    head.weight, head.bias = (nn.Parameter(each[index, None]) for each in (head.weight, head.bias))
    head.out_channels = 1
    return single


def truth_of(pixels):
    return np.moveaxis(pixels > (100, 150, 200), -1, 0).astype(np.uint8)


@pytest.fixture(autouse=True)
def pictures(tmp_path, monkeypatch):
    """`masks/` has a channel for each class, and `masks0/` to `masks2/` one of them each."""
    monkeypatch.chdir(tmp_path)
    for plot in ("reliability_plot", "risk_coverage_plot"):  # most of a small run's time
        monkeypatch.setattr(page, plot, lambda metrics: b"")
    for folder in ("images", "masks", "masks0", "masks1", "masks2"):
        (tmp_path / folder).mkdir()
    made = np.random.default_rng(0).integers(0, 256, (2, 24, 40, 3), dtype=np.uint8)
    for name, pixels in zip("ab", made, strict=True):
        Image.fromarray(pixels).save(f"images/{name}.png")
        layers = truth_of(pixels)
        layers[:, :2] = 255
        tifffile.imwrite(f"masks/{name}.tif", layers, photometric="minisblack")
        for index, layer in enumerate(layers):
            Image.fromarray(layer).save(f"masks{index}/{name}.png")
    return made


def assert_same(found, expected):
    assert found.run["maps"] == expected.run["maps"] and found.images
    for name in (row["name"] for row in expected.images):
        np.testing.assert_array_equal(found.labels(name), expected.labels(name))
        for map in expected.run["maps"]:
            np.testing.assert_allclose(found.map(name, map), expected.map(name, map), atol=2e-5, err_msg=map)
    for key in ("miou", "foreground_dice", "nll", "pixels") if expected.metrics else ():
        assert found.metrics[key] == pytest.approx(expected.metrics[key], abs=1e-5)


def assert_as_single(model, index=1, command=su.predict, single=None, **options):
    options = COMMON | {"samples": 3} | options
    results = command(model=model, multilabel=True, classes=NAMES, out="all", **options)
    options |= {"masks": f"masks{index}"} if "masks" in options else {}
    expected = command(model=single or output_of(model, index), out="one", **options)
    assert_same(results.by_class[NAMES[index]], expected)
    return results


@pytest.mark.parametrize(
    "options", [{}, {"one_pass": True, "flips": True}, {"tile": 16, "overlap": 4}, {"resize": 32}], ids=str
)
def test_a_class_gets_the_maps_and_metrics_of_its_one_output_network(options):
    assert_as_single(network(), len(options), su.evaluate, masks="masks", **options)


def test_sigmoids_need_the_flag_and_are_not_applied_twice():
    model = nn.Sequential(*network(), nn.Sigmoid())
    with pytest.raises(su.SegUncertaintyError, match=r"do not sum to 1.*--multilabel"):
        su.predict(model=model, out="none", **COMMON)
    assert_as_single(model, single=output_of(network(), 1), one_pass=True)


def test_images_that_share_a_batch_keep_their_own_rows(monkeypatch):
    monkeypatch.setitem(pipeline._TOGETHER, "cpu", 2)
    assert_as_single(network(), 2, su.evaluate, masks="masks")


@pytest.mark.parametrize("dims", [2, 3])
def test_volumes_by_slices_or_whole(dims):
    voxels = np.random.default_rng(0).random((12, 10, 5), np.float32)
    voxels[:3, :2, 1] = np.nan
    nibabel.save(nibabel.Nifti1Image(voxels, np.eye(4)), "scan.nii")
    assert_as_single(network(channels=1, dims=dims), images="scan.nii", tile=8, size_multiple=1)


def test_a_raster_and_its_mask_go_window_by_window(pictures):
    place = {"width": 40, "height": 24, "transform": rasterio.Affine(1, 0, 5, 0, -1, 9), "crs": "EPSG:32616"}
    pixels, layers = np.moveaxis(pictures[0], -1, 0).clip(1), 255 * truth_of(pictures[0])
    pixels[:, :, :20] = 0
    for path, bands in {"images": pixels, "masks": layers, "masks1": layers[1:2]}.items():
        with rasterio.open(f"{path}/c.tif", "w", count=len(bands), dtype="uint8", nodata=0, **place) as file:
            file.write(bands)
    options = {"images": "images/c.tif", "masks": "masks", "mask_pattern": "c*", "tile": 16}
    assert_as_single(network(), 1, su.evaluate, **options)


def test_the_classes_share_each_pass():
    def passes(model, **options):
        rows = []
        model[2].register_forward_hook(lambda _, inputs, output: rows.append(len(output)))
        su.predict(model=model, samples=5, plan=False, **COMMON, **options)
        return sum(rows)

    assert (
        2 * 5 <= passes(network(), multilabel=True, out="all") == passes(output_of(network(), 0), out="one")
    )


@pytest.mark.slow
def test_one_calibration_file_holds_that_of_each_class(tmp_path):
    model, options = network(), COMMON | {"samples": 3}
    both = {"model": model, "multilabel": True, "classes": NAMES, **options}
    su.calibrate(**both, masks="masks", out="all.fit")
    su.calibrate(model=output_of(model, 2), **options, masks="masks2", out="one.fit")
    found = su.predict(**both, calibration="all.fit", tile=16, out="all").by_class["vessel"]
    expected = su.predict(model=output_of(model, 2), **options, calibration="one.fit", tile=16, out="one")
    assert "error_probability" in found.run["maps"]
    for name in "ab":
        np.testing.assert_allclose(
            *(each.map(name, "error_probability") for each in (found, expected)), atol=2e-3
        )
    assert found.estimate["miou"]["value"] == pytest.approx(expected.estimate["miou"]["value"], abs=2e-3)

    with pytest.raises(su.SegUncertaintyError, match="is for 3 overlapping classes"):
        su.predict(model=model, **options, calibration="all.fit", out="none")
    with pytest.raises(su.SegUncertaintyError, match="is for one class for each pixel"):
        su.predict(**both, calibration="one.fit", out="none")
    content = (tmp_path / "all.fit").read_bytes()
    (tmp_path / "all.fit").write_bytes(content[:-1] + bytes([content[-1] ^ 1]))
    with pytest.raises(su.SegUncertaintyError, match="damaged"):
        su.load_calibration("all.fit")


@pytest.mark.parametrize("then", [[], [graphs.step("Sigmoid")]])
def test_onnx(pictures, tmp_path, then):
    model = graphs.save(tmp_path / "net.onnx", then=then)
    results = su.predict(checkpoint=model, multilabel=True, classes=NAMES, out="all", **COMMON)
    expected = expit(pictures[1] / 255 @ graphs.weights().T)
    for own, probs in zip(results.by_class.values(), np.moveaxis(expected, -1, 0), strict=True):
        np.testing.assert_allclose(
            own.map("b", "confidence"), np.maximum(probs, 1 - probs), rtol=1e-3, atol=1e-5
        )
        np.testing.assert_array_equal(own.labels("b"), probs > 0.5)


@pytest.mark.parametrize("stored", [lambda logits: logits, expit], ids=["logits", "sigmoids"])
def test_saved_folds(tmp_path, stored):
    logits = np.random.default_rng(1).normal(0, 3, (2, 3, 24, 40)).astype(np.float32)
    for fold, values in enumerate(logits):
        np.save(f"fold{fold}.npy", stored(values))
    options = {"probabilities": ["fold0.npy", "fold1.npy"], "images": "images/a.png", "tile": 16}
    results = su.predict(**options, multilabel=True, out="all")
    for own, probs in zip(results.by_class.values(), expit(logits).swapaxes(0, 1), strict=True):
        np.testing.assert_allclose(own.map("a", "variance"), 2 * probs.var(axis=0), rtol=1e-3, atol=1e-5)
        np.testing.assert_array_equal(own.labels("a"), probs.mean(axis=0) > 0.5)


def test_regions_need_the_flag_where_no_checkpoint_speaks(tmp_path):
    np.save("a.npy", np.random.default_rng(1).normal(0, 3, (2, 24, 40)))
    (tmp_path / "regions.json").write_text('{"labels": {"background": 0, "whole": [1, 2], "core": 2}}')
    with pytest.raises(su.SegUncertaintyError, match=r"regions that overlap.*--multilabel"):
        su.predict(probabilities="a.npy", images="images/a.png", classes="regions.json", out="none")


def test_the_folder_above_the_classes(tmp_path, capsys):
    names = ["../<b>up", "a/b", "A b"]
    options = {"model": network(), "samples": 2, "multilabel": True, "classes": names, "out": "all", **COMMON}
    (tmp_path / "masks/b.tif").rename("kept.tif")
    tifffile.imwrite("masks/b.tif", np.zeros((24, 40), np.uint8))
    with pytest.raises(FilesFailedError, match="1 of 2"):
        su.evaluate(**options, masks="masks")
    (tmp_path / "kept.tif").rename("masks/b.tif")
    with pytest.raises(RequirementError, match=r"miou >= 0\.99 for a/b"):
        su.evaluate(**options, masks="masks", require="miou>=0.99")
    assert capsys.readouterr().err.count("resuming: 1 of 2") == 1

    folders = dict(zip(names, ["_b_up", "a_b.2", "A_b.3"], strict=True))
    assert {path.name for path in (tmp_path / "all").iterdir()} == {
        *folders.values(),
        "run.json",
        "report.html",
    }
    results = su.open_results("all")
    assert results.run["classes"] == folders and results.by_class["a/b"].run["classes"][1]["name"] == "a/b"
    index = (tmp_path / "all/report.html").read_text()
    assert "&lt;b&gt;up" in index and "<b>" not in index and 'href="a_b.2/report.html"' in index
    own = (tmp_path / "all/a_b.2/report.html").read_text()
    assert any(f"<title>{name} ·" in own for name in folders if folders[name] == "a_b.2")
    assert 'href="../report.html"' in own

    (tmp_path / "all/a_b.2/maps/a.npz").unlink()
    assert [len(own.images) for own in su.evaluate(**options, masks="masks").by_class.values()] == [2] * 3
    assert {own.run["style"]["map"] for own in su.heatmaps(results, map="entropy").by_class.values()} == {
        "entropy"
    }
    for call, message in [
        (lambda: results.images, r"by_class\['../<b>up'\]"),
        (lambda: results.labels("a"), "by_class"),
        (lambda: su.compare(results, results, out="compared"), "a result folder for each class"),
        (
            lambda: su.predict(**options | {"multilabel": False}, overwrite=True),
            "results of overlapping classes",
        ),
        (lambda: su.predict(**options | {"classes": NAMES}), "other classes"),
        (lambda: su.predict(**options | {"out": "all/_b_up"}, overwrite=True), "other classes"),
        (lambda: su.predict(**options, background=0), "--background cannot"),
        (lambda: su.predict(**options | {"classes": ["background", "a", "b"]}), "one output each"),
    ]:
        with pytest.raises(su.SegUncertaintyError, match=message):
            call()
    (tmp_path / "all/run.json").write_text(json.dumps(results.run | {"format_version": 99}))
    with pytest.raises(su.SegUncertaintyError, match="upgrade"):
        su.open_results("all")


def learner(num_classes):
    return nn.Sequential(nn.Conv2d(3, 16, 1), nn.ReLU(), nn.Dropout(0.02), nn.Conv2d(16, num_classes, 1))


@pytest.mark.slow
def test_training_learns_each_class_and_the_checkpoint_remembers(tmp_path, capsys):
    factory = {"model_factory": f"{__name__}:learner", "images": "images", "masks": "masks"}
    recipe = {
        "steps": 80,
        "crop": 16,
        "learning_rate": 0.1,
        "brightness": 0,
        "scale": (1, 1),
        "save_every": 80,
    }
    recipe |= {"val_images": "images/a.png", "val_masks": "masks/a.tif", "precision": "fp32"}
    recipe |= {"images": "images/b.png", "masks": "masks/b.tif"}
    trained = su.train(**factory | recipe, classes=["background", *NAMES], multilabel=True, out="run")
    assert "with their biases moved" in capsys.readouterr().err
    assert trained.classes.overlap and trained.classes.names == tuple(NAMES)

    scored = su.evaluate(
        checkpoint=trained, images="images/a.png", masks="masks/a.tif", one_pass=True, out="all"
    )
    mious = [own.metrics["miou"] for own in scored.by_class.values()]
    assert min(mious) > 0.85
    assert float((tmp_path / "run/history.csv").read_text().split(",")[-1]) == pytest.approx(
        np.mean(mious), abs=1e-4
    )

    tuned = su.train(**factory, init="run", steps=1, crop=16, rotate=30, noise_head=True, out="tuned")
    noisy = su.predict(checkpoint=tuned, images="images/a.png", samples=2, out="noisy")
    assert noisy.by_class["lesion"].map("a", "aleatoric").min() > 0

    flags = [f"--{name.replace('_', '-')}={value}" for name, value in factory.items()]
    for command, *more in (["place-dropout", *flags], ["export", flags[0]], ["distill", *flags[:2]]):
        assert main([command, "--checkpoint", "run", *more, "--out", "new.onnx"]) == 1
        assert "overlap (--multilabel)" in capsys.readouterr().err
    with pytest.raises(su.SegUncertaintyError, match="classes overlap"):
        su.EpistemicEvaluator(trained.model)
    su.save_checkpoint(trained.model, "again", classes=NAMES, normalization="unit")
    assert su.load_checkpoint("again", model=learner(3)).classes.overlap


def add_pictures(names):
    for seed, name in enumerate(names, 1):
        pixels = np.random.default_rng(seed).integers(0, 256, (24, 40, 3), dtype=np.uint8)
        Image.fromarray(pixels).save(f"images/{name}.png")
        tifffile.imwrite(f"masks/{name}.tif", truth_of(pixels), photometric="minisblack")
        Image.fromarray(truth_of(pixels)[1]).save(f"masks1/{name}.png")


@pytest.mark.slow
def test_each_class_gets_its_own_second_opinion_from_one_encoding(tmp_path, monkeypatch):
    add_pictures("cd")
    monkeypatch.setattr(fitting, "_LEAST_GAIN", -1)  # the tiny encoder knows nothing, so it is kept by force
    model, options = network(), COMMON | {"one_pass": True}
    fit = {"second_opinion": True, "opinion_model": tiny_encoder(tmp_path / "encoder")}
    both = options | {"model": model, "multilabel": True, "classes": NAMES}
    single = options | {"model": output_of(model, 1)}
    lesion = su.calibrate(**both, **fit, masks="masks", out="all.fit").by_class[1]
    alone = su.calibrate(**single, **fit, masks="masks1", out="one.fit")
    torch.testing.assert_close(vars(lesion.second_opinion.probe), vars(alone.second_opinion.probe))
    # Fitting the error model magnifies rounding, so both runs are given the same one.
    expected = su.predict(**single, calibration=replace(lesion, binding=alone.binding), tile=16, out="one")

    encoded, features = [], Encoder.features
    monkeypatch.setattr(Encoder, "features", lambda *arguments: encoded.append(1) or features(*arguments))
    found = su.predict(**both, calibration="all.fit", tile=16, out="all").by_class["lesion"]
    assert len(encoded) == 4
    for map in ("novelty", "error_probability"):
        np.testing.assert_allclose(found.map("c", map), expected.map("c", map), atol=1e-4)
    assert (found.path / "suggestions" / "c.png").is_file()


@pytest.mark.slow
def test_an_audit_judges_each_class_as_it_would_alone(tmp_path):
    add_pictures("cd")
    options = {"images": "images", "opinion_model": tiny_encoder(tmp_path / "encoder"), "device": "cpu"}
    results = su.audit(**options, masks="masks", multilabel=True, classes=NAMES, out="all")
    expected = su.audit(**options, masks="masks1", classes=2, out="one")
    assert list(results.by_class) == NAMES
    assert_same(results.by_class["lesion"], expected)


def test_saved_labels_with_a_channel_for_each_class(pictures, tmp_path):
    add_pictures("cd")
    (tmp_path / "saved").mkdir()
    for path in (tmp_path / "masks").iterdir():
        layers = tifffile.imread(path) % 255
        layers[1, 10:] = 0
        tifffile.imwrite(tmp_path / "saved" / path.name, layers, photometric="minisblack")
    options = {"images": "images", "masks": "masks", "labels": "saved", "multilabel": True, "classes": NAMES}
    su.calibrate(**options, second_opinion=True, opinion_model=tiny_encoder(tmp_path / "encoder"), out="fit")
    results = su.evaluate(**options, calibration="fit", out="all")
    assert results.by_class["organ"].metrics["miou"] == 1
    kept = truth_of(pictures[0])[1]
    kept[:2] = kept[10:] = 0
    np.testing.assert_array_equal(results.by_class["lesion"].labels("a"), kept)
