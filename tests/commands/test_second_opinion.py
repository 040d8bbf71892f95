"""A network that is sure and wrong wherever the picture is blue, judged by a tiny random encoder."""

import shutil

import nibabel
import numpy as np
import pytest
import rasterio
import tifffile
import torch
from PIL import Image
from sklearn.metrics import average_precision_score, jaccard_score
from torch import nn

import seg_uncertainty as su
from seg_uncertainty.calibration import error_model
from seg_uncertainty.cli import main
from seg_uncertainty.inference import tiled
from seg_uncertainty.second_opinion import probe
from seg_uncertainty.second_opinion.opinion import OpinionModel
from tests.data.slides import GLASS, write_svs
from tests.second_opinion.encoders import tiny_encoder

pytestmark = pytest.mark.slow
COLORS = np.array([[200, 30, 30], [30, 200, 30], [30, 30, 200], [250, 250, 0]], np.uint8)
CLASSES = ["red", "green", "blue"]


def blind_to_blue():
    """It takes blue for red, as surely as red itself."""
    layer = nn.Conv2d(3, 3, 1, bias=False)
    layer.weight.data = 8 * torch.tensor([[1.0, 0, 1], [0, 1, 0], [0, 0, 0]])[..., None, None]
    return layer


def squares(seed, shape=(3, 4), side=14):
    return np.random.default_rng(seed).integers(0, 3, shape).repeat(side, 0).repeat(side, 1).astype(np.uint8)


def write_set(root, seeds):
    for folder in ("images", "masks", "labels"):
        (root / folder).mkdir(parents=True)
    for seed in seeds:
        mask = squares(seed)
        for folder, values in {"images": COLORS[mask], "masks": mask, "labels": mask % 2}.items():
            Image.fromarray(values).save(root / folder / f"{seed:02}.png")
    return {"images": root / "images", "masks": root / "masks"}


@pytest.fixture(scope="module", autouse=True)
def short_fits():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(probe, "_STEPS", (120, 120))
        yield


@pytest.fixture(scope="module")
def root(tmp_path_factory, short_fits):
    root = tmp_path_factory.mktemp("opinion")
    references = write_set(root / "train", range(4))
    write_set(root / "test", range(30, 33))
    su.calibrate(
        **network(),
        **write_set(root / "val", range(10, 20)),
        **{f"reference_{name}": path for name, path in references.items()},
        second_opinion=True,
        opinion_model=tiny_encoder(root / "encoder"),
        out=root / "fit",
    )
    return root


def network():
    return {"model": blind_to_blue(), "normalization": "unit", "one_pass": True, "classes": CLASSES}


@pytest.fixture(scope="module")
def results(root):
    data = {"images": root / "test/images", "masks": root / "test/masks"}
    return su.evaluate(**network(), **data, calibration=root / "fit", out=root / "results")


def test_it_finds_the_errors_that_the_network_is_sure_of(results):
    truth = np.stack([squares(seed) for seed in range(30, 33)])
    errors = np.stack([results.map(str(seed), "error_probability") for seed in range(30, 33)])
    found = results.metrics["error_detection"]
    assert (
        average_precision_score(truth.ravel() == 2, errors.ravel()) > 0.95 > 0.7 > found["confidence"]["ap"]
    )
    assert errors.mean() == pytest.approx((truth == 2).mean(), abs=0.03)


def test_the_suggestions_mend_the_labels_which_stay_the_networks(results):
    truth = np.stack([squares(seed) for seed in range(30, 33)])
    suggested = np.stack([Image.open(results.path / f"suggestions/{seed}.png") for seed in range(30, 33)])
    np.testing.assert_array_equal(results.labels("30"), truth[0] % 2)
    miou = jaccard_score(truth.ravel(), suggested.ravel(), average="macro")
    assert results.metrics["suggestions"]["miou"] == pytest.approx(miou) and miou > 0.9
    first = results.regions[0]
    assert (first["class"], first["suggested"], first["kind"]) == ("red", "blue", "doubtful")
    assert results.estimate["miou"]["value"] == pytest.approx(results.metrics["miou"], abs=0.04)


def test_an_unknown_object_is_a_region_of_its_own_kind_in_any_ranking(root, results, tmp_path):
    assert not any(row["kind"] == "unknown" for row in results.regions)
    mask = squares(40)
    mask[14:28, 28:42] = 3
    Image.fromarray(COLORS[mask]).save(tmp_path / "odd.png")
    options = {
        **network(),
        "images": tmp_path / "odd.png",
        "calibration": root / "fit",
        "out": tmp_path / "out",
    }
    for ranking in (None, "entropy"):
        found = su.predict(**options, rank_by=ranking)
        [region] = [row for row in found.regions if row["kind"] == "unknown"]
        assert 21 < region["x"] <= 28 and 7 < region["y"] <= 14 <= region["width"] == region["height"] < 28
        assert all(row["suggested"] in CLASSES for row in found.regions)
    assert "Unknown objects" in (tmp_path / "out/report.html").read_text("utf-8")


def test_an_evaluator_gives_the_same_from_tensors_in_any_tiles(root, results):
    images = torch.from_numpy(COLORS[np.stack([squares(30), squares(31)])]).permute(0, 3, 1, 2) / 255
    calibration = su.load_calibration(root / "fit")
    for tile in (None, 20):
        evaluator = su.EpistemicEvaluator(blind_to_blue(), one_pass=True, calibration=calibration, tile=tile)
        for name, values in evaluator.predict(images).maps.items():
            np.testing.assert_allclose(values[1], results.map("31", name), atol=2e-3, err_msg=name)


def test_a_gpu_gives_the_same_for_files_that_share_a_batch(root, results, gpu, tmp_path, monkeypatch):
    data = {"images": root / "test/images", "masks": root / "test/masks", "device": "cuda"}
    found = su.evaluate(**network(), **data, calibration=root / "fit", out=tmp_path / "out")
    for name in ("novelty", "error_probability"):
        np.testing.assert_allclose(found.map("32", name), results.map("32", name), atol=2e-3)
    assert found.estimate["miou"] == pytest.approx(results.estimate["miou"], abs=1e-3)
    for module in (probe, error_model):  # they are fitted on the CPU, which the stand-in slows down
        monkeypatch.setattr(module, "_STEPS", (1, 1))
    opinion = {"second_opinion": True, "opinion_model": root / "encoder"}
    assert len(su.calibrate(**network(), **data, **opinion, out=tmp_path / "fit").held_out.true) == 3


def test_pixels_without_data_are_void_in_all_that_it_adds(root, tmp_path):
    pixels = np.dstack([COLORS[squares(30)], np.full((42, 56), 255, np.uint8)])
    pixels[:10, :, 3] = 0
    for name, picture in {"part": pixels, "none": 0 * pixels, "thin": pixels[-1:, :, :3]}.items():
        Image.fromarray(picture).save(tmp_path / f"{name}.png")
    found = su.predict(**network(), images=tmp_path, calibration=root / "fit", out=tmp_path / "out")
    suggested = np.asarray(Image.open(found.path / "suggestions/part.png"))
    np.testing.assert_array_equal(suggested == found.run["void"], pixels[..., 3] == 0)
    np.testing.assert_array_equal(np.isnan(found.map("part", "novelty")), pixels[..., 3] == 0)
    assert (found.images[-1]["name"], found.images[-1]["predicted_error_rate"]) == ("none", None)
    [part] = [record for record in found.records() if record.name == "part"]
    assert sum(part.sums.expected_area) == pytest.approx(32 * 56)


def test_a_resumed_run_restores_a_lost_suggestion_and_overwriting_removes_them(root, tmp_path):
    options = {**network(), "images": root / "test/images", "out": tmp_path}
    su.predict(**options, calibration=root / "fit")
    (tmp_path / "suggestions/31.png").unlink()
    su.predict(**options, calibration=root / "fit")
    assert len(list(tmp_path.glob("suggestions/*"))) == 3
    assert su.predict(**options, overwrite=True).estimate is None and not (tmp_path / "suggestions").exists()


def test_another_encoder_is_refused_and_a_moved_one_is_found(root, tmp_path):
    options = {**network(), "images": root / "test/images/30.png", "calibration": root / "fit"}
    with pytest.raises(su.SegUncertaintyError, match="has other weights"):
        su.predict(**options, opinion_model=tiny_encoder(tmp_path / "other", seed=1), out=tmp_path / "out")
    with pytest.raises(su.SegUncertaintyError, match="hf download facebook/dinov2-small"):
        su.predict(**options, opinion_model=tmp_path / "absent", out=tmp_path / "out")
    assert not (tmp_path / "out").exists()
    moved = shutil.copytree(root / "encoder", tmp_path / "moved")
    assert "novelty" in su.predict(**options, opinion_model=moved, out=tmp_path / "out").run["maps"]


def test_labels_alone_are_judged_by_cross_fitting(root, tmp_path, capsys):
    def run(command, part, *more):
        data = [word for name in ("images", "masks", "labels") for word in (f"--{name}", root / part / name)]
        return main([command, *data, "--classes", 3, *more])

    assert run("calibrate", "train", "--out", tmp_path / "fit") == 2
    assert "--second-opinion" in capsys.readouterr().err
    opinion = ("--second-opinion", "--opinion-model", root / "encoder")
    assert run("calibrate", "train", *opinion, "--out", tmp_path / "fit") == 0
    assert "helps, and is kept" in capsys.readouterr().out
    assert run("evaluate", "test", "--calibration", tmp_path / "fit", "--out", tmp_path / "out") == 0
    found = su.open_results(tmp_path / "out")
    assert sorted(found.run["maps"]) == ["error_probability", "novelty"]
    assert found.metrics["error_detection"]["error_probability"]["ap"] > 0.95


def test_it_is_left_out_where_it_could_only_remember_the_masks(root, tmp_path, capsys):
    """The masks have nothing to do with the pictures, which the references repeat."""
    data = write_set(tmp_path / "val", range(4))
    for seed in range(4):
        noise = np.random.default_rng(seed).integers(0, 256, (42, 56, 3), np.uint8)
        Image.fromarray(noise).save(data["images"] / f"{seed:02}.png")
        wrong = (squares(seed) == 0) & (squares(seed + 50) > 0)
        Image.fromarray(wrong.astype(np.uint8)).save(data["masks"] / f"{seed:02}.png")
        doubt = np.where(wrong, 0.4, 0.01)
        np.save(tmp_path / f"val/labels/{seed:02}.npy", np.stack([1 - doubt, doubt]))
        (tmp_path / f"val/labels/{seed:02}.png").unlink()
    copies = {f"reference_{key}": shutil.copytree(path, tmp_path / key) for key, path in data.items()}
    options = {"probabilities": tmp_path / "val/labels", "opinion_model": root / "encoder"}
    calibration = su.calibrate(**data, **copies, **options, second_opinion=True, out=tmp_path / "fit")
    assert "does not help, and is left out" in capsys.readouterr().out and calibration.second_opinion is None


def test_a_large_raster_is_judged_in_tiles_on_the_chosen_bands(root, tmp_path):
    place = {"crs": "EPSG:32633", "transform": rasterio.Affine(10, 0, 5e5, 0, -10, 4e6)}
    for folder, seeds in {"train": [0], "val": [1, 2]}.items():
        for seed in seeds:
            mask = squares(seed, (3, 20))
            colors = COLORS[mask].transpose(2, 0, 1) * np.uint16(50)
            files = {"images": np.stack([0 * colors[0], *colors, 0 * colors[0]]), "masks": mask[None]}
            for kind, bands in (files | {"labels": mask[None] % 2}).items():
                (path := tmp_path / folder / kind / f"{seed}.tif").parent.mkdir(parents=True, exist_ok=True)
                with rasterio.open(
                    path, "w", "GTiff", 280, 42, len(bands), dtype=bands.dtype, **place
                ) as file:
                    file.write(bands)
    data = {kind: tmp_path / "val" / kind for kind in ("images", "masks", "labels")} | {"classes": 3}
    references = {f"reference_{kind}": tmp_path / "train" / kind for kind in ("images", "masks")}
    opinion = {"second_opinion": True, "opinion_model": root / "encoder", "bands": (2, 3, 4)}
    fitted = su.calibrate(**data, **references, **opinion, out=tmp_path / "fit")
    whole, tiled = (su.evaluate(**data, calibration=fitted, tile=t, out=tmp_path / str(t)) for t in (512, 32))
    np.testing.assert_allclose(tiled.map("1", "novelty"), whole.map("1", "novelty"), atol=1e-6)
    assert tiled.metrics["suggestions"]["miou"] > 0.85
    with rasterio.open(tiled.path / "suggestions/1.tif") as file:
        assert file.transform == place["transform"] and (file.read(1) == squares(1, (3, 20))).mean() > 0.9
    shown = np.asarray(Image.open(tiled.path / "previews/image/1.jpg").resize((280, 42)))
    assert (shown.argmax(axis=-1) == squares(1, (3, 20))).mean() > 0.9
    for bands, cause in (((1,), "other bands"), ((2, 3), "one band or three")):
        with pytest.raises(su.SegUncertaintyError, match=cause):
            su.evaluate(**data, calibration=fitted, bands=bands, out=tmp_path / "no")


@pytest.mark.parametrize("layer", [nn.Conv2d, nn.Conv3d])
def test_a_volume_is_judged_slice_by_slice(root, tmp_path, layer):
    model = layer(1, 2, 1)
    model.weight.data[:], model.bias.data = 0, torch.tensor([4.0, 0])
    for seed in range(3):
        mask = np.stack([squares(3 * seed + depth, (2, 2)) % 2 for depth in range(3)], axis=-1)
        for kind, values in {"images": 900.0 * mask + 100, "masks": mask}.items():
            (path := tmp_path / kind / f"{seed}.nii").parent.mkdir(exist_ok=True)
            nibabel.Nifti1Image(values, np.diag([2, 2, 3, 1])).to_filename(path)
    data = {"images": tmp_path / "images", "masks": tmp_path / "masks", "classes": 2}
    data |= {"model": model, "one_pass": True, "normalization": "per-image"}
    fitted = su.calibrate(**data, second_opinion=True, opinion_model=root / "encoder", out=tmp_path / "fit")
    su.evaluate(**data, calibration=fitted, out=tmp_path / "out")
    assert (nibabel.load(tmp_path / "out/suggestions/2.nii.gz").get_fdata() == mask).mean() > 0.9
    with pytest.raises(su.SegUncertaintyError, match="give the files"):
        su.EpistemicEvaluator(model, one_pass=True, calibration=fitted).predict(
            torch.ones([1, 1] + [4] * (model.weight.ndim - 2))
        )


@pytest.mark.realdata
def test_the_real_encoder_finds_a_wrongly_labelled_road(data, tmp_path):
    for folder, frames in {"fit": slice(0, 360, 120), "new": slice(60, 61)}.items():
        for path in sorted((data / "camvid/train").iterdir())[frames]:
            mask = np.array(Image.open(data / "camvid/trainannot" / f"{path.stem}.png"))
            labels = np.where((mask == 3) & (np.arange(480) < 240), 4, mask % 11).astype(np.uint8)
            files = {
                "images": Image.open(path),
                "masks": Image.fromarray(mask),
                "labels": Image.fromarray(labels),
            }
            for kind, picture in files.items():
                (tmp_path / folder / kind).mkdir(parents=True, exist_ok=True)
                picture.save(tmp_path / folder / kind / f"{path.stem}.png")
    fit, new = ({kind: tmp_path / part / kind for kind in files} for part in ("fit", "new"))
    fitted = su.calibrate(**fit, classes=11, ignore=11, second_opinion=True, out=tmp_path / "file")
    found = su.evaluate(**new, classes=11, ignore=11, calibration=fitted, out=tmp_path / "out")
    assert found.metrics["suggestions"]["pixel_accuracy"] > found.metrics["pixel_accuracy"]
    assert (found.regions[0]["class_id"], found.regions[0]["suggested_id"]) == (4, 3)


def test_a_slide_gets_suggestions_and_its_glass_is_not_encoded(root, tmp_path, monkeypatch):
    pixels = np.full((64, 4096, 3), GLASS, np.uint8)
    pixels[:42, :56] = COLORS[squares(30)]
    slide, fields, pieces = write_svs(tmp_path / "a.svs", pixels), OpinionModel._fields, []
    monkeypatch.setattr(OpinionModel, "_fields", lambda *given: (pieces.append(given[1]), fields(*given))[1])
    monkeypatch.setattr(tiled, "_BLOCK_VALUES", 0)
    results = su.predict(**network(), images=slide, calibration=root / "fit", tile=256, out=tmp_path / "out")
    void = results.labels("a") == 255
    assert void[:, 100:].all() and not void[:42, :56].any()
    np.testing.assert_array_equal(np.isnan(results.map("a", "novelty")), void)
    np.testing.assert_array_equal(tifffile.imread(tmp_path / "out/suggestions/a.tif") == 255, void)
    assert 0 < sum(piece.shape[-1] for piece in pieces) < 0.6 * 4096
