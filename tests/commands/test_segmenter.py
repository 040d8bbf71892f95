"""`su.Segmenter` gives an array the maps that `predict` gives its file."""

from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from torch import nn

import seg_uncertainty as su

PIXELS = np.random.default_rng(0).integers(0, 256, (37, 50, 3), np.uint8)


@pytest.fixture
def network(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    torch.manual_seed(0)
    return nn.Sequential(nn.Conv2d(3, 8, 3, padding=1), nn.ReLU(), nn.Dropout(0.3), nn.Conv2d(8, 3, 1))


def assert_same(prediction, results):
    np.testing.assert_array_equal(prediction.labels[0].numpy().astype(np.uint8), results.labels("a"))
    with np.load(results.path / "maps" / "a.npz") as stored:
        assert set(stored) == set(prediction.maps)
    for name, values in prediction.maps.items():
        np.testing.assert_allclose(values[0], results.map("a", name), rtol=1e-3, atol=1e-6)


@pytest.mark.parametrize(
    "options",
    [
        {"one_pass": True, "normalization": "imagenet", "bgr": True},
        {"samples": 3, "seed": 5, "normalization": "per-image", "resize": (24, 32), "plan": False},
        {"one_pass": True, "flips": "horizontal", "normalization": "unit", "tile": 32, "no_data": 0},
    ],
)
def test_an_array_gets_the_maps_of_its_file(network, options):
    pixels = PIXELS.copy()
    pixels[:4] = 0
    Image.fromarray(pixels).save("a.png")
    results = su.predict(model=network, images="a.png", out="out", **options)
    segmenter = su.Segmenter(network, **options)
    segmenter(PIXELS[:20])
    assert_same(segmenter(pixels), results)
    assert (pixels[4:] == PIXELS[4:]).all()


def turned():
    exif = Image.Exif()
    exif[0x0112] = 6
    return {"exif": exif}


@pytest.mark.parametrize(
    ("picture", "saving", "as_array"),
    [
        (Image.fromarray(PIXELS[..., 0]), {}, True),
        (Image.fromarray(PIXELS[..., 0] * np.uint16(257)), {}, True),
        (Image.fromarray(PIXELS[..., 0] > 99), {}, True),
        (Image.fromarray(np.dstack([PIXELS, np.uint8(255) * (PIXELS[..., 0] > 30)])), {}, True),
        (Image.fromarray(PIXELS).quantize(16), {"transparency": 3}, False),
        (Image.fromarray(PIXELS), turned(), False),
    ],
)
def test_pictures_are_read_as_their_files_are(network, picture, saving, as_array):
    picture.save("a.png", **saving)
    su.save_checkpoint(network, "net.safetensors", classes=["a", "b", "c"], normalization="imagenet")
    results = su.predict(
        checkpoint="net.safetensors", model=network, one_pass=True, images="a.png", out="out"
    )
    segmenter = su.Segmenter("net.safetensors", model=network, one_pass=True)
    assert list(segmenter.classes) == ["a", "b", "c"]
    with Image.open("a.png") as opened:
        assert_same(segmenter(opened), results)
        if as_array:
            assert_same(segmenter(np.asarray(opened)), results)


@pytest.mark.parametrize("second_opinion", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_a_calibration_gives_the_maps_of_predict(network, second_opinion):
    for folder in ("images", "masks"):
        Path(folder).mkdir()
    for shift, name in enumerate("abc"):
        pixels = np.roll(PIXELS, 7 * shift, axis=1)
        Image.fromarray(pixels).save(f"images/{name}.png")
        Image.fromarray(pixels.argmax(axis=-1).astype(np.uint8)).save(f"masks/{name}.png")
    opinion = {}
    if second_opinion:
        from transformers import Dinov2Config, Dinov2Model

        sizes = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
        Dinov2Model(Dinov2Config(**sizes, patch_size=14, image_size=56)).save_pretrained("encoder")
        opinion = {"second_opinion": True, "opinion_model": "encoder"}
    given = {"model": network, "one_pass": True, "images": "images"}
    su.calibrate(**given, **opinion, normalization="unit", masks="masks", out="fit.safetensors")
    results = su.predict(**given, calibration="fit.safetensors", out="out")
    prediction = su.Segmenter(network, one_pass=True, calibration="fit.safetensors")(PIXELS)
    assert_same(prediction, results)
    assert "error_probability" in prediction.maps
    assert ("novelty" in prediction.maps) == second_opinion
    with pytest.raises(su.SegUncertaintyError, match="normalization"):
        su.Segmenter(network, one_pass=True, normalization="imagenet", calibration="fit.safetensors")(PIXELS)


def test_a_3d_network_takes_a_volume():
    layer = nn.Conv3d(1, 2, 1)
    volume = np.random.default_rng(0).random((8, 9, 10), np.float32)
    prediction = su.Segmenter(layer, normalization="unit", one_pass=True)(volume)
    torch.testing.assert_close(prediction.probs, layer(torch.from_numpy(volume)[None, None]).softmax(dim=1))


@pytest.mark.parametrize(
    ("image", "message"),
    [
        ("a.png", "not a str.*su.predict"),
        (torch.zeros(3, 8, 8), "not a Tensor.*EpistemicEvaluator"),
        (PIXELS[None], "one 2D image"),
        (np.moveaxis(PIXELS, -1, 0), "channels last"),
        (PIXELS[:0], "no pixels"),
        (np.dstack([PIXELS, PIXELS[..., 0]]), "has 4 channels"),
        (PIXELS.astype(np.float32), "--max-value 255"),
        (PIXELS.astype(np.uint16), "16 bits, but no value above 255"),
    ],
)
def test_what_is_no_image_as_read_is_refused(network, image, message):
    segmenter = su.Segmenter(network, normalization="unit", one_pass=True)
    segmenter(PIXELS)
    with pytest.raises(su.SegUncertaintyError, match=message):
        segmenter(image)


def test_a_keyword_for_folders_is_refused(network):
    with pytest.raises(TypeError, match="unexpected keyword 'out'"):
        su.Segmenter(network, out="results")
