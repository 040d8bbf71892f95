import json

import numpy as np
import pytest
import tifffile
import torch
from PIL import Image

import seg_uncertainty as su
from seg_uncertainty.core.errors import FilesFailedError, InputError, SegUncertaintyWarning
from seg_uncertainty.core.prediction import Prediction
from seg_uncertainty.core.windows import whole
from seg_uncertainty.data.formats import open_image
from seg_uncertainty.inference.predictor import Predictor
from tests.commands.runs import pointwise
from tests.data.reading import mask_of
from tests.data.slides import SECRET, halved, section, write_pyramid, write_svs

PIXELS, MASK = section()
CLASSES = ["background", "red", "blue"]


class ByColour(Predictor):
    """Right everywhere, and doubtful in the blue cells. It keeps what it was shown."""

    def __init__(self):
        self.seen = []

    def predict(self, images):
        self.seen += images
        red, green, blue = images.unbind(1)
        logits = torch.stack([40 * (green - 0.6), 40 * (red - blue), blue - red], dim=1)
        return Prediction.from_probs(logits.clamp(min=-1).softmax(dim=1))


@pytest.fixture
def data(tmp_path):
    for folder in ("images", "masks"):
        (tmp_path / folder).mkdir()
    write_svs(tmp_path / "images/a.svs", PIXELS)
    write_pyramid(tmp_path / "masks/a.tif", [MASK, halved(MASK, 2)])
    return {"images": tmp_path / "images", "masks": tmp_path / "masks", "out": tmp_path / "out"}


def evaluate(data, model=None, **options):
    return su.evaluate(model=model or ByColour(), classes=CLASSES, normalization="unit", **data | options)


def test_glass_is_neither_run_nor_scored(data):
    results = evaluate(data, model := ByColour(), tile=64, overlap=0)
    with open_image(data["images"] / "a.svs") as slide:
        glass = slide.glass(whole(slide.shape))
    np.testing.assert_array_equal(results.labels("a"), np.where(glass, 255, MASK))
    np.testing.assert_array_equal(np.isnan(results.map("a", "entropy")), glass)
    assert results.images[0]["pixels"] == (~glass).sum() and results.metrics["miou"] == 1
    assert [row["true_pixels"] for row in results.areas] == np.bincount(MASK[~glass]).tolist()
    # The network saw those tiles of the slide that have tissue, glass and all, and no other.
    tiles = [np.s_[y : y + 64, x : x + 64] for y in range(0, 256, 64) for x in range(0, 384, 64)]
    seen = {(255 * tile).round().byte().permute(1, 2, 0).numpy().tobytes() for tile in model.seen}
    assert seen == {PIXELS[tile].tobytes() for tile in tiles if not glass[tile].all()} and len(seen) < 8


@pytest.mark.parametrize(("mpp", "factor"), [(4, 1), (4, 8), (None, 4)])
def test_areas_and_regions_are_the_slide_s_at_any_resolution(data, mpp, factor):
    (data["masks"] / "a.tif").unlink()
    Image.fromarray(MASK[::factor, ::factor]).save(data["masks"] / "a.png")
    results = evaluate(data, mpp=mpp)
    assert results.metrics["miou"] == 1
    assert [(row["area"], row["unit"]) for row in results.areas[1:]] == [(64 * 48 * 4e-6, "mm²")] * 2
    first = json.loads((data["out"] / "overlays/a.geojson").read_text())["features"][0]
    (ring,) = first["geometry"]["coordinates"]
    np.testing.assert_allclose([ring[0], ring[2]], [[64, 16], [112, 80]], atol=4)
    assert ring[0] == ring[-1] and first["properties"]["name"] == "1: blue"


def test_annotations_come_back_from_qupath_with_our_boxes_among_them(data):
    pytest.importorskip("shapely")
    evaluate(data, mpp=4)
    features = json.loads((data["out"] / "overlays/a.geojson").read_text())["features"]
    features[0]["geometry"]["coordinates"] = [[[0, 0], [300, 0], [300, 200], [0, 0]]]
    for name, left in (("red", 16), ("blue", 64)):
        ring = [[left, 16], [left + 48, 16], [left + 48, 80], [left, 80], [left, 16]]
        shape = {"geometry": {"type": "Polygon", "coordinates": [ring]}}
        features.append({"type": "Feature", **shape, "properties": {"classification": {"name": name}}})
    (path := data["masks"] / "a.geojson").write_text(json.dumps(features))
    scored = evaluate(data, masks=path, class_property="classification", mpp=4, overwrite=True)
    assert scored.metrics["miou"] == 1
    with pytest.raises(InputError, match="has shapes of 'blue', 'red'"):
        mask_of(data["images"], path)


@pytest.mark.filterwarnings("error::seg_uncertainty.SegUncertaintyWarning")
def test_saved_probabilities_are_read_back(data, tmp_path):
    first = evaluate(data, mpp=4, save_probabilities=True, compact=True)
    saved = {"probabilities": data["out"] / "probabilities", "out": tmp_path / "again"}
    again = su.evaluate(classes=CLASSES, mpp=4, **data | saved)
    np.testing.assert_array_equal(again.labels("a"), first.labels("a"))


def test_glass_is_void_in_each_overlapping_class(data):
    network = {"model": pointwise(), "normalization": "unit", "one_pass": True, "multilabel": True}
    su.predict(**network, classes=["a", "b", "c"], images=data["images"], out=data["out"], mpp=4)
    voids = [tifffile.imread(path) == 255 for path in data["out"].glob("*/labels/a.tif")]
    assert len(voids) == 3 and all(void[64:].all() and not void[8:40, 8:56].any() for void in voids)


def test_a_mask_of_another_size_is_refused(data):
    tifffile.imwrite(data["masks"] / "a.tif", MASK[:200, :300])
    with pytest.raises(FilesFailedError):
        evaluate(data)
    assert "300×200 and its slide 384×256" in su.open_results(data["out"]).run["failed"][0]["error"]


def test_resuming_redrawing_and_privacy(data):
    out, first = data["out"], evaluate(data, mpp=4)
    for path in filter(lambda path: path.is_file(), out.rglob("*")):
        assert SECRET.encode() not in path.read_bytes(), path
    overlay, written = (out / "overlays/a.png").read_bytes(), (out / "labels/a.tif").stat().st_mtime_ns
    su.heatmaps(out, map="confidence")
    assert (out / "overlays/a.png").read_bytes() != overlay
    su.heatmaps(out, map=first.run["style"]["map"])
    assert (out / "overlays/a.png").read_bytes() == overlay
    assert evaluate(data, mpp=4, rank_by="confidence").metrics == first.metrics
    assert (out / "labels/a.tif").stat().st_mtime_ns == written
    with pytest.raises(InputError, match=r"mpp was 4\.0, now 8\.0"):
        evaluate(data, mpp=8)
    for folder, name in (("images", "a.svs"), ("masks", "a.tif")):
        (data[folder] / name).rename(data[folder] / f"b{name[1:]}")
    evaluate(data, mpp=8, overwrite=True)
    assert not list(out.rglob("a.*"))


@pytest.mark.slow
def test_a_network_and_its_calibration_keep_their_resolution(data, tmp_path):
    recipe = {"model": pointwise(), "classes": CLASSES, "steps": 2, "batch_size": 2, "crop": 32}
    trained = su.train(**recipe, **data, mpp=4)
    assert trained.mpp == 4
    run = data | {"checkpoint": trained, "samples": 2}
    with pytest.raises(InputError, match="was trained on every image"):
        su.calibrate(**run | {"out": tmp_path / "fit.safetensors"})
    with (data["images"] / "a.svs").open("ab") as slide:
        slide.write(b"another slide")
    fit = su.calibrate(**run | {"out": tmp_path / "fit.safetensors"})
    run["out"] = tmp_path / "results"
    results = su.evaluate(**run, calibration=fit)
    assert results.labels("a").shape == (128, 192) and results.areas[0]["area"] < 0.1
    with (
        pytest.warns(SegUncertaintyWarning, match="trained at 4 µm per pixel, and runs at 8"),
        pytest.raises(InputError, match=r"fitted with mpp=4 \(this run has 8\)"),
    ):
        su.evaluate(**run, calibration=fit, mpp=8)

    assert su.train(**recipe, **data, overwrite=True).mpp == 2
    write_svs(data["images"] / "b.svs", PIXELS, mpp=1)
    tifffile.imwrite(data["masks"] / "b.tif", MASK)
    with pytest.raises(InputError, match="choose one for all, such as --mpp 2"):
        su.train(**recipe, **data, overwrite=True)


def test_training_crops_lie_on_the_tissue(data, monkeypatch):
    from seg_uncertainty.training.crops import RandomCrops

    batch, labels = RandomCrops.batch, []
    monkeypatch.setattr(
        RandomCrops, "batch", lambda *given: (made := batch(*given), labels.extend(made[1]))[0]
    )
    su.train(model=pointwise(), classes=CLASSES, steps=3, batch_size=8, crop=32, balanced_crops=0, **data)
    assert len(labels) >= 24 and all((crop >= 0).any() for crop in labels)
    assert any((crop < 0).any() for crop in labels)
