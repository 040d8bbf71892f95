"""--class-map, with every source of predictions."""

import re
import shlex
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

import seg_uncertainty as su
from seg_uncertainty.core.errors import InputError
from seg_uncertainty.core.options.data import ClassMapOptions
from seg_uncertainty.core.options.training import TrainOptions
from seg_uncertainty.data.class_map import chosen_class_map
from seg_uncertainty.training.network import read_init_and_classes

OUTPUTS = ["road", "car", "sky", "train", "big truck"]
CLASSES = "Sky,Vehicle,Road"
TABLE = "output,class\nroad,Road\ncar,vehicle\n2,0\ntrain,\nBig Truck,1\n"
PIXELS = np.random.default_rng(0).integers(0, 256, (32, 32, 3), np.uint8)
IMAGE = torch.from_numpy(PIXELS).permute(2, 0, 1)[None] / 255


def network():
    torch.manual_seed(0)
    layers = torch.nn.Conv2d(3, 16, 1), torch.nn.Dropout(0.3), torch.nn.Conv2d(16, 5, 1)
    layers[0].bias.data = -layers[0].weight.data.sum(dim=(1, 2, 3)) / 2  # so that every class occurs
    layers[2].weight.data *= 20
    return torch.nn.Sequential(*layers).eval()


def summed(probs):
    """In float64, for classes along the third axis from the end."""
    road, car, sky, _, truck = np.moveaxis(np.asarray(probs, float), -3, 0)
    sums = np.stack([sky, car + truck, road], axis=-3)
    return sums / sums.sum(axis=-3, keepdims=True)


ONE_PASS = summed(network()(IMAGE).detach().softmax(dim=1))[0]
MAPPED = {"class_map": "map.csv", "classes": CLASSES}
NETWORK = {"checkpoint": "net.safetensors", "model": network()}
DATA = {"images": "images", "masks": "masks"}
BY_INDEX = {"class_map": {0: 2, 1: 1, 2: 0, 3: None, 4: 1}}


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("map.csv").write_text(TABLE)
    su.save_checkpoint(network(), "net.safetensors", classes=OUTPUTS, normalization="unit")
    for folder, pixels in {"images": PIXELS, "masks": ONE_PASS.argmax(axis=0).astype(np.uint8)}.items():
        Path(folder).mkdir()
        Image.fromarray(pixels).save(f"{folder}/a.png")


def predict(out="out", **options):
    return su.predict(images="images", out=out, **options)


def assert_gives(results, probs):
    np.testing.assert_allclose(results.map("a", "confidence"), probs.max(axis=0), rtol=1e-3, atol=1e-5)
    np.testing.assert_array_equal(results.labels("a"), probs.argmax(axis=0))


@pytest.mark.filterwarnings("ignore:sampling costs")
def test_the_variance_is_that_of_the_summed_samples():
    results = su.evaluate(**NETWORK, **MAPPED, **DATA, samples=12, flips="horizontal", out="out")
    chunks = su.EpistemicEvaluator(network(), samples=12, flips="horizontal").sample(IMAGE)
    samples = summed(torch.cat(list(chunks)))[:, 0]
    assert samples.var(axis=0).max() > 0.01 and len(np.unique(ONE_PASS.argmax(axis=0))) == 3
    np.testing.assert_allclose(
        results.map("a", "variance"), samples.var(axis=0).sum(axis=0), rtol=1e-3, atol=1e-6
    )
    assert_gives(results, samples.mean(axis=0))
    assert results.metrics["single_pass"]["miou"] == 1
    assert [each["name"] for each in results.run["classes"]] == CLASSES.split(",")


def test_the_identity_is_the_content():
    assert_gives(predict(**NETWORK, **MAPPED, one_pass=True), ONE_PASS)
    predict(**NETWORK, **BY_INDEX, classes=CLASSES, one_pass=True)
    Path("map.csv").write_text(TABLE.replace("train,", "train,Vehicle"))
    with pytest.raises(InputError, match="class_map_checksum changed"):
        predict(**NETWORK, **MAPPED, one_pass=True)


def test_saved_probabilities():
    folds = np.random.default_rng(1).dirichlet(np.ones(5), (3, 32, 32)).transpose(0, 3, 1, 2)
    for name, probs in zip("abc", folds, strict=True):
        Path(name).mkdir()
        np.save(f"{name}/a.npy", probs.astype(np.float32))
    results = predict(probabilities=list("abc"), **BY_INDEX)
    np.testing.assert_allclose(
        results.map("a", "variance"), summed(folds).var(axis=0).sum(axis=0), rtol=1e-3, atol=1e-6
    )
    assert_gives(predict("one", probabilities="a", **BY_INDEX), summed(folds[0]))
    audited = su.audit(probabilities="a", **BY_INDEX, **DATA, out="audited")
    np.testing.assert_array_equal(audited.labels("a"), summed(folds[0]).argmax(axis=0))
    with pytest.raises(InputError, match=re.escape("--class-map '0=?,1=?,2=?,3=?,4=?'")):
        predict("refused", probabilities="a", classes=CLASSES)
    with pytest.raises(InputError, match="outputs have no names, so give an index from 0 to 4"):
        predict("refused", probabilities="a", **MAPPED)


def test_saved_labels():
    Path("vendor").mkdir()
    Image.fromarray(np.array([23, 26, 7], np.uint8)[ONE_PASS.argmax(axis=0)]).save("vendor/a.png")
    results = su.evaluate(
        labels="vendor", class_map="7=Road,23=Sky,*=Vehicle", classes=CLASSES, **DATA, out="out"
    )
    assert results.metrics["miou"] == 1
    with pytest.raises(InputError, match="vendor hold only ids"):
        predict("refused", labels="vendor", **MAPPED)


@pytest.mark.filterwarnings("ignore::seg_uncertainty.SegUncertaintyWarning")
def test_a_calibration_brings_its_class_map():
    su.calibrate(**NETWORK, **MAPPED, **DATA, samples=4, out="fit.safetensors")
    Path("map.csv").unlink()
    results = predict(**NETWORK, samples=4, calibration="fit.safetensors")
    assert results.classes == CLASSES.split(",")
    evaluator = su.EpistemicEvaluator(
        network(), samples=4, calibration=su.load_calibration("fit.safetensors")
    )
    expected = evaluator.predict(IMAGE).error_probability[0]
    np.testing.assert_allclose(results.map("a", "error_probability"), expected, rtol=1e-3, atol=1e-5)
    with pytest.raises(InputError, match="fitted with class_map"):
        predict("other", **NETWORK, samples=4, calibration="fit.safetensors", class_map="0=0,1=1,*=2")


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::seg_uncertainty.SegUncertaintyWarning")
def test_onnx_models_and_exports():
    pytest.importorskip("onnxruntime")
    su.export(**NETWORK, out="plain.onnx")
    assert_gives(predict("plain", checkpoint="plain.onnx", **MAPPED), ONE_PASS)
    assert_gives(predict("flipped", checkpoint="plain.onnx", flips="horizontal", **MAPPED), ONE_PASS)
    su.calibrate(**NETWORK, **MAPPED, **DATA, one_pass=True, out="fit.safetensors")
    su.export(**NETWORK, calibration="fit.safetensors", out="mapped.onnx")
    results = predict(checkpoint="mapped.onnx")
    assert_gives(results, ONE_PASS)
    assert results.classes == CLASSES.split(",") and "error_probability" in results.run["maps"]


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::seg_uncertainty.SegUncertaintyWarning")
def test_a_distilled_head_is_not_used(capsys):
    for index in range(5):
        Image.fromarray(np.roll(PIXELS, index + 1)).save(f"images/{index}.png")
    su.distill(**NETWORK, images="images", samples=4, steps=2, out="distilled.safetensors")
    results = predict(checkpoint="distilled.safetensors", model=network(), **MAPPED)
    assert_gives(results, ONE_PASS)
    assert "variance" not in results.run["maps"] and "it is not used" in capsys.readouterr().err


def test_fine_tuning_starts_from_the_outputs_weights():
    model = su.create_model("segnet-basic", num_classes=5).eval()
    su.save_checkpoint(model, "own.safetensors", classes=OUTPUTS, normalization="unit")
    init, classes, _ = read_init_and_classes(
        TrainOptions(init="own.safetensors", **MAPPED, **DATA, out="run")
    )
    road, car, sky, _, truck = model(IMAGE)[0]
    expected = torch.stack([sky, (car + truck) / 2 + np.log(2), road])
    torch.testing.assert_close(init.model(IMAGE)[0], expected)
    assert classes == CLASSES.split(",")


def test_the_error_offers_a_class_map_that_works_once_it_is_filled_in():
    with pytest.raises(su.SegUncertaintyError, match="predicts 5 classes") as error:
        predict(**NETWORK, classes=CLASSES, one_pass=True)
    [offer] = shlex.split(re.search("--class-map ('.*?')", str(error.value))[1])
    assert offer == "road=Road,sky=Sky,car=?,train=?,big truck=?"
    with pytest.raises(InputError, match=r"gives the class '\?'"):
        predict(**NETWORK, classes=CLASSES, class_map=offer, one_pass=True)
    filled = offer.replace("train=?", "train=").replace("?", "Vehicle")
    assert_gives(predict(**NETWORK, classes=CLASSES, class_map=filled, one_pass=True), ONE_PASS)


def test_a_class_with_no_output_is_never_predicted(capsys):
    results = predict(**NETWORK, class_map="map.csv", classes=f"{CLASSES},Tree", one_pass=True)
    assert_gives(results, ONE_PASS)
    assert "no output gives Tree" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("class_map", "cause"),
    [
        ("road=2,car=1,sky=0", r"lacks 2 of the 5 outputs \(3 train, 4 big truck\)"),
        ("road=2,bus=1,*=0", "output 'bus'"),
        ("road=2,5=1,*=0", "from 0 to 4"),
        ("road=2,0=1,*=0", "0 road to two classes"),
        ("road=2,road=1,*=0", "a second time"),
        ("road=3,*=0", "gives the class '3'"),
        ("road=2,*=", "two classes or more"),
        ("absent.csv", "cannot read it"),
    ],
)
def test_mistakes_are_named(class_map, cause):
    with pytest.raises(InputError, match=cause):
        predict(**NETWORK, classes=CLASSES, class_map=class_map, one_pass=True)


def test_a_spreadsheet_s_file_is_read_alike():
    Path("sheet.csv").write_bytes(
        b"\xef\xbb\xbfMy map;\r\nClass;Output\r\n2.0;0\r\n;\r\nSKY;1.0\r\nvoid;*\r\n"
    )
    class_map = chosen_class_map(ClassMapOptions(class_map="sheet.csv", classes=CLASSES))
    assert dict(class_map.rows) == {"0": 2, "1": 0, "*": None}


def test_classes_in_another_order_are_pointed_out(capsys):
    swapped = "road=Sky,sky=Vehicle,train=,*=Road"
    results = su.evaluate(**NETWORK, classes=CLASSES, class_map=swapped, one_pass=True, **DATA, out="out")
    said = capsys.readouterr().out
    assert "another order" in said and "100.0% would be" in said and "Road as Vehicle" in said
    assert "calibrate" not in said and "another order" in (results.path / "report.html").read_text()
    noisy = np.where(PIXELS[..., 1] % 5, ONE_PASS.argmax(axis=0), PIXELS[..., 0] % 3)
    Image.fromarray(noisy.astype(np.uint8)).save("masks/a.png")
    su.evaluate(**NETWORK, classes=CLASSES, class_map=swapped, one_pass=True, **DATA, out="noisy")
    assert "no better than chance" in capsys.readouterr().out
    Image.fromarray(PIXELS[..., 0] % 3).save("masks/a.png")
    su.evaluate(**NETWORK, **MAPPED, one_pass=True, **DATA, out="noise")
    assert "another order" not in capsys.readouterr().out


def test_a_network_that_is_given_in_python():
    assert_gives(
        predict(model=network(), normalization="unit", classes=CLASSES, one_pass=True, **BY_INDEX), ONE_PASS
    )
