"""`--second-opinion` with no masks: a network that slips now and then, judged by a tiny random encoder."""

import shutil
import subprocess
import sys
from functools import partial

import nibabel
import numpy as np
import pytest
import rasterio
import torch
from PIL import Image
from sklearn.metrics import average_precision_score, jaccard_score
from torch import nn

import seg_uncertainty as su
from seg_uncertainty.core.errors import InputError
from seg_uncertainty.second_opinion import features
from seg_uncertainty.second_opinion.encoder import Encoder
from tests.second_opinion.encoders import tiny_encoder

pytestmark = pytest.mark.slow
COLORS = np.array([[200, 30, 30], [30, 200, 30], [30, 30, 200]], np.uint8)
NAMES = [f"{seed:02}" for seed in range(8)]


def truth_and_labels(seed, shape=(4, 5)):
    """Squares of three classes. The labels are wrong in a blob inside a tenth of them."""
    generator = np.random.default_rng(seed)
    squares = generator.integers(0, 3, shape)
    truth = squares.repeat(14, 0).repeat(14, 1).astype(np.uint8)
    slips = np.kron(
        generator.permutation(squares.size).reshape(shape) < squares.size / 10, np.pad(np.ones((8, 8)), 3)
    )
    return truth, np.where(slips, (truth + 1) % 3, truth).astype(np.uint8)


def picture_of(truth):
    return COLORS[truth]


def sure_of(labels):
    return np.moveaxis(0.01 + 0.97 * np.eye(3, dtype=np.float32)[labels], -1, 0)


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("self-taught")
    tiny_encoder(root / "encoder")
    for folder in ("images", "masks", "labels", "probabilities"):
        (root / folder).mkdir()
    for name in NAMES:
        truth, labels = truth_and_labels(int(name))
        for folder, values in {"images": picture_of(truth), "masks": truth, "labels": labels}.items():
            Image.fromarray(values).save(root / folder / f"{name}.png")
        np.save(root / f"probabilities/{name}.npy", sure_of(labels))
    return root


@pytest.fixture(scope="module")
def opinion(root):
    return {"second_opinion": True, "opinion_model": root / "encoder"}


@pytest.fixture(scope="module")
def saved(root, opinion):
    return {"probabilities": root / "probabilities", "images": root / "images", **opinion}


@pytest.fixture(scope="module")
def results(root, saved):
    return su.evaluate(**saved, masks=root / "masks", out=root / "results")


@pytest.fixture
def encoded(monkeypatch):
    """Grows by one for each picture that the encoder sees."""
    calls, encode = [], Encoder.features
    monkeypatch.setattr(Encoder, "features", lambda *given: calls.append(1) or encode(*given))
    return calls


def maps_of(results):
    return np.stack([results.map(name, "disagreement") for name in NAMES])


def test_it_finds_and_mends_the_slips_that_the_network_is_sure_of(results):
    truth, labels = map(np.stack, zip(*(truth_and_labels(int(name)) for name in NAMES), strict=True))
    found, maps = results.metrics["error_detection"], maps_of(results)
    ap = average_precision_score((truth != labels).ravel(), maps.ravel())
    assert ap == pytest.approx(found["disagreement"]["ap"], abs=0.01)
    assert ap > 0.9 > 0.1 > found["confidence"]["ap"] and 0 <= maps.min() < maps.max() <= 1
    suggested = np.stack([Image.open(results.path / f"suggestions/{name}.png") for name in NAMES])
    miou = jaccard_score(truth.ravel(), suggested.ravel(), average="macro")
    assert results.metrics["suggestions"]["miou"] == pytest.approx(miou)
    assert miou > results.metrics["miou"] + 0.02
    np.testing.assert_array_equal(results.labels(NAMES[0]), labels[0])


def test_the_map_orders_the_run_and_the_page_says_what_it_cannot_find(results):
    assert results.run_record.ranked_by == results.run_record.style.map == "disagreement"
    means = [row["mean_disagreement"] for row in results.images]
    assert means == sorted(means, reverse=True) and "suggested" in results.regions[0]
    page = (results.path / "report.html").read_text()
    assert "an error that the network makes everywhere" in page and "Patches unlike" not in page


def test_masks_never_reach_the_fit_and_no_picture_is_encoded_twice(results, saved, tmp_path, encoded):
    np.testing.assert_array_equal(maps_of(su.predict(**saved, out=tmp_path)), maps_of(results))
    assert len(encoded) == len(NAMES)


def test_a_resumed_run_uses_the_kept_probe_and_features(results, saved, root, tmp_path, encoded):
    out = shutil.copytree(results.path, tmp_path / "out")
    (out / "suggestions/03.png").unlink()
    (out / "maps/03.npz").unlink()
    np.testing.assert_array_equal(
        maps_of(su.evaluate(**saved, masks=root / "masks", out=out)), maps_of(results)
    )
    assert not encoded

    (out / ".second-opinion/probe.safetensors").write_bytes(b"")
    with pytest.raises(InputError, match=r"missing or damaged.*--overwrite"):
        su.evaluate(**saved, masks=root / "masks", out=out)
    assert (out / "report.html").exists()
    su.predict(probabilities=saved["probabilities"], images=saved["images"], out=out, overwrite=True)
    assert not (out / ".second-opinion").exists() and not (out / "suggestions").exists()


def test_the_features_stay_within_their_room_and_the_maps_are_the_same(results, saved, tmp_path, monkeypatch):
    size = next(results.path.glob(".second-opinion/features/*")).stat().st_size
    monkeypatch.setattr(features, "MAX_KEPT_BYTES", int(2.5 * size))
    np.testing.assert_array_equal(maps_of(su.predict(**saved, out=tmp_path)), maps_of(results))
    assert len(list(tmp_path.glob(".second-opinion/features/*"))) == 2


def test_two_processes_give_the_same_maps(results, root, tmp_path):
    launch = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2"]
    flags = ["--probabilities", root / "probabilities", "--images", root / "images", "--out", tmp_path]
    opinion = ["--second-opinion", "--opinion-model", root / "encoder", "--device", "cpu"]
    subprocess.run([*launch, "-m", "seg_uncertainty", "predict", *flags, *opinion], check=True, timeout=300)
    np.testing.assert_allclose(maps_of(su.open_results(tmp_path)), maps_of(results), atol=0.01)


def test_labels_alone_need_no_calibration(root, opinion, tmp_path):
    data = {name: root / name for name in ("labels", "images", "masks")}
    results = su.evaluate(**data, **opinion, out=tmp_path)
    assert results.run_record.maps == ["disagreement"]
    assert results.metrics["error_detection"]["disagreement"]["ap"] > 0.9


def test_where_the_pictures_tell_nothing_it_yields_to_the_network(root, opinion, tmp_path):
    (tmp_path / "images").mkdir()
    for index, name in enumerate(NAMES):
        Image.new("L", (70, 56), 100 + index).save(tmp_path / f"images/{name}.png")
    results = su.predict(
        probabilities=root / "probabilities", images=tmp_path / "images", **opinion, out=tmp_path / "out"
    )
    np.testing.assert_allclose(maps_of(results), 0.02, rtol=1e-3)


def test_a_calibration_keeps_its_own_map_and_estimates(root, saved, results, tmp_path):
    data = {"probabilities": saved["probabilities"], "images": saved["images"]}
    su.calibrate(**data, masks=root / "masks", out=tmp_path / "fit")
    alone = su.predict(**data, calibration=tmp_path / "fit", out=tmp_path / "alone")
    both = su.predict(**saved, calibration=tmp_path / "fit", out=tmp_path / "both")
    np.testing.assert_allclose(maps_of(both), maps_of(results), atol=1e-6)
    assert both.estimate == alone.estimate and both.run_record.style.map == "error_probability"


def test_one_large_scene_with_gaps_teaches_itself_whatever_the_tiles(opinion, tmp_path):
    truth, labels = truth_and_labels(1, (60, 8))
    probs, pixels = sure_of(labels), np.moveaxis(picture_of(truth), -1, 0).copy()
    pixels[:, :100, :40] = 0
    place = {
        "crs": "EPSG:32633",
        "transform": rasterio.Affine(10, 0, 0, 0, -10, 0),
        "height": 840,
        "width": 112,
    }
    for folder, values, extra in (("images", pixels, {"nodata": 0}), ("probabilities", probs, {})):
        (tmp_path / folder).mkdir()
        with rasterio.open(
            tmp_path / folder / "a.tif", "w", count=3, dtype=values.dtype, **place, **extra
        ) as file:
            file.write(values)
    data = {"images": tmp_path / "images", "probabilities": tmp_path / "probabilities", **opinion}
    data["answers"] = answers_file(tmp_path / "answers.csv", {"a": truth}, 80)
    maps = ("disagreement", "error_probability")
    results = su.predict(**data, out=tmp_path / "whole")
    whole = np.stack([results.map("a", name) for name in maps])
    known = pixels.any(axis=0)
    for values in whole:
        assert np.array_equal(np.isnan(values), ~known)
        assert average_precision_score((truth != labels)[known], values[known]) > 0.8
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("seg_uncertainty.inference.tiled._BLOCK_VALUES", 1)
        tiled = su.predict(**data, tile=64, out=tmp_path / "tiled")
    np.testing.assert_allclose([tiled.map("a", name) for name in maps], whole, atol=5e-3)


@pytest.mark.parametrize("layer", [nn.Conv2d, nn.Conv3d])
def test_volumes_are_judged_slice_by_slice(opinion, tmp_path, layer):
    """The network takes a marked blob for the other class. The encoder sees only the first channel."""
    truth, labels = (np.stack(each, -1) for each in zip(*map(truth_and_labels, range(6)), strict=True))
    wrong = truth != labels
    channels = np.stack([truth == 1, (truth == 1) ^ wrong], -1).astype(np.float32)
    nibabel.save(nibabel.Nifti1Image(channels, np.eye(4)), tmp_path / "scan.nii.gz")
    network = layer(2, 2, 1)
    network.weight.data = torch.tensor([[0.0, 0], [0, 8]]).view_as(network.weight)
    network.bias.data = torch.tensor([4.0, 0])
    source = {"model": network, "normalization": "none", "one_pass": True, "classes": 2}
    source["answers"] = answers_file(tmp_path / "answers.csv", {"scan": (truth == 1).astype(int)})
    results = su.predict(**source, images=tmp_path / "scan.nii.gz", **opinion, out=tmp_path / "out")
    for name in ("disagreement", "error_probability"):
        assert average_precision_score(wrong.ravel(), results.map("scan", name).ravel()) > 0.7


def test_each_overlapping_class_gets_its_own(root, opinion, tmp_path):
    (tmp_path / "probabilities").mkdir()
    for name in NAMES:
        np.save(tmp_path / f"probabilities/{name}.npy", np.load(root / f"probabilities/{name}.npy")[:2])
    data = {"probabilities": tmp_path / "probabilities", "images": root / "images", "multilabel": True}
    results = su.predict(**data, classes=["red", "green"], **opinion, out=tmp_path / "out")
    truth, labels = map(np.stack, zip(*(truth_and_labels(int(name)) for name in NAMES), strict=True))
    for index, own in enumerate(results.by_class.values()):
        wrong = (truth == index) != (labels == index)
        assert average_precision_score(wrong.ravel(), maps_of(own).ravel()) > 0.8


def answers_file(path, truths, count=200):
    """Points of class 0 are drawn four times as often as the others."""
    truth = np.stack(list(truths.values()))
    chances = np.where(truth == 0, 4.0, 1.0)
    chances *= count / chances.sum()
    generator = np.random.default_rng(0)
    drawn = generator.permutation(np.argwhere(generator.random(truth.shape) < chances))
    axes = "y,x" if truth.ndim == 3 else "x,y,z"
    rows = [
        [f"c-{number}", list(truths)[at[0]], *at[1:], chances[*at], truth[*at]]
        for number, at in enumerate(drawn, 1)
    ]
    path.write_text("\n".join([f"id,name,{axes},chance,answer", *(",".join(map(str, row)) for row in rows)]))
    return path


def test_answers_find_an_error_that_the_network_makes_everywhere(results, saved, tmp_path, encoded):
    """All that is blue is really of class 0. The folder is mapped already, and holds the features."""
    truth, labels = map(np.stack, zip(*(truth_and_labels(int(name)) for name in NAMES), strict=True))
    truth[truth == 2] = 0
    wrong = truth != labels
    out = shutil.copytree(results.path, tmp_path / "out")
    answers = answers_file(tmp_path / "answers.csv", dict(zip(NAMES, truth, strict=True)))
    run = partial(su.evaluate, **saved, masks=saved["images"].with_name("masks"), out=out)
    taught = run(answers=answers)
    chances = np.stack([taught.map(name, "error_probability") for name in NAMES])
    assert average_precision_score(wrong.ravel(), chances.ravel()) > 0.95
    assert average_precision_score(wrong.ravel(), maps_of(results).ravel()) < 0.7
    assert chances.mean() == pytest.approx(wrong.mean(), rel=0.1)
    suggested = np.stack([Image.open(out / f"suggestions/{name}.png") for name in NAMES])
    assert (suggested == truth).mean() > 0.95 and taught.run_record.style.map == "error_probability"
    np.testing.assert_allclose(maps_of(taught), maps_of(results), atol=1e-5)

    (out / "maps/03.npz").unlink()
    np.testing.assert_array_equal(run(answers=answers).map("03", "error_probability"), chances[3])
    with pytest.raises(InputError, match="other settings"):
        run()
    stale = out / ".second-opinion/features/of-another-image.safetensors"
    stale.write_bytes(b"")
    run(overwrite=True)
    assert not encoded and len(list(stale.parent.rglob("*"))) == len(NAMES)


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ("c-1,other,1,1,0.5,0", "about other images"),
        ("c-1,00,1,1,0.5,unsure", "names no class"),
        ("c-1,00,1,99,0.5,0", "c-1 lies outside"),
        ("c-1,00,1,1,0.5,0", "has changed since it was written"),
    ],
)
def test_answers_that_do_not_fit_leave_the_results_alone(results, saved, root, tmp_path, row, message):
    out = shutil.copytree(results.path, tmp_path / "out")
    if "changed" in message:
        Image.new("L", (70, 56)).save(out / "labels/03.png")
    (tmp_path / "answers.csv").write_text(f"id,name,x,y,chance,answer\n{row}")
    with pytest.raises(InputError, match=message):
        su.evaluate(**saved, masks=root / "masks", answers=tmp_path / "answers.csv", out=out)
    np.testing.assert_array_equal(maps_of(su.open_results(out)), maps_of(results))


def test_it_runs_on_a_gpu(results, saved, tmp_path, gpu):
    answers = answers_file(
        tmp_path / "answers.csv", {name: truth_and_labels(int(name))[0] for name in NAMES}, 60
    )
    found = su.predict(**saved, answers=answers, device="cuda", out=tmp_path / "out")
    assert np.abs(maps_of(found) - maps_of(results)).mean() < 0.01
