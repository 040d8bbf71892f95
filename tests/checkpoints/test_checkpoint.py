"""Our own checkpoints."""

import errno
import json
from pathlib import Path

import numpy as np
import pytest
import safetensors
import safetensors.torch
import segmentation_models_pytorch as smp
import torch
from torch import nn

import seg_uncertainty as su
from seg_uncertainty.models.dropout import added_dropout
from seg_uncertainty.models.noise import add_noise_head

IMAGES = torch.randn(1, 3, 32, 32, generator=torch.Generator().manual_seed(0))


@pytest.fixture
def path(tmp_path):
    return tmp_path / "my runs" / "é.safetensors"


def unet(**options):
    sizes = {"classes": 3, "decoder_channels": (16,) * 5, **options}
    return smp.Unet("tu-test_resnet", encoder_weights=None, **sizes)


def small(channels=3):
    return nn.Sequential(nn.Conv2d(channels, 4, 1), nn.ReLU(), nn.Conv2d(4, 3, 1))


def save(model, path, **options):
    su.save_checkpoint(model, path, **{"classes": 3, "normalization": "unit", **options})


def variance(model):
    return su.EpistemicEvaluator(model, samples=2, plan=False).predict(IMAGES).variance


def stored_record(path):
    with safetensors.safe_open(path, "pt") as file:
        return json.loads(file.metadata()["seg_uncertainty"])


def write_record(path, text):
    safetensors.torch.save_file(safetensors.torch.load(path.read_bytes()), path, {"seg_uncertainty": text})


@pytest.mark.parametrize(
    "make",
    [
        lambda: su.create_model("segnet-basic", num_classes=3, dropout=0.3),
        lambda: su.add_dropout(
            unet(decoder_attention_type="scse"), 0.1, where="decoder.blocks.4", kind="channel"
        ),
        lambda: su.make_bayesian(unet(), where="decoder"),
        lambda: add_noise_head(su.add_dropout(unet())),
        lambda: su.add_dropout(unet(activation="softmax2d", aux_params={"classes": 5})),
    ],
    ids=["segnet", "smp options", "bayesian", "noise head", "smp heads"],
)
def test_the_file_alone_gives_the_same_maps(make, path):
    model = make()
    save(model, path, classes={1: "road", 4: "car", 9: "sky"}, ignore_index=0)
    checkpoint = su.load_checkpoint(path)
    assert torch.equal(variance(checkpoint.model), variance(model))
    assert not any(module.training for module in checkpoint.model.modules())
    assert (list(checkpoint.classes), checkpoint.classes.ids) == (["road", "car", "sky"], (1, 4, 9))
    assert checkpoint.ignore_index == 0


def test_saving_and_loading_leave_the_model_and_the_generator_alone(path):
    model = unet().to(memory_format=torch.channels_last)
    state = torch.get_rng_state()
    save(model, path)
    su.load_checkpoint(path)
    assert torch.equal(torch.get_rng_state(), state)
    assert model.training
    assert model.decoder.blocks[0].conv1[0].weight.is_contiguous(memory_format=torch.channels_last)


@pytest.mark.parametrize(
    "alter",
    [
        lambda model: model.decoder.blocks[0].conv2.append(nn.Dropout(0.5)),
        lambda model: model.decoder.blocks[0].conv2.__setitem__(2, nn.GELU()),
        lambda model: setattr(model.decoder.blocks[0].conv2[1], "eps", 0.1),
        lambda model: model.encoder.register_forward_pre_hook(lambda _, inputs: inputs[0] * 2),
    ],
    ids=["layer added", "layer replaced", "setting", "hook"],
)
def test_an_altered_network_is_never_rebuilt_as_the_stock_one(alter, path):
    model, blank = unet(), unet()
    alter(model)
    alter(blank)
    save(su.add_dropout(model), path)
    with pytest.raises(su.SegUncertaintyError, match=r"only your code can build.*model="):
        su.load_checkpoint(path)
    assert su.load_checkpoint(path, model=blank).model is blank
    assert torch.equal(variance(blank), variance(model))


def test_dropout_is_not_doubled_on_a_model_that_has_it(path):
    model = su.add_dropout(small(), 0.3)
    save(model, path)
    loaded = su.load_checkpoint(path, model=su.add_dropout(small(), 0.1, where="0")).model
    assert added_dropout(loaded) == added_dropout(model)


@pytest.mark.slow
def test_wrapped_and_compiled_networks_are_saved_bare(path):
    model = unet()
    keys = set(model.state_dict())
    model.decoder = torch.compile(model.decoder)
    save(nn.DataParallel(su.add_dropout(model)), path)
    assert set(safetensors.torch.load_file(path)) == keys
    assert added_dropout(su.load_checkpoint(path).model)[0]["site"] == "decoder.blocks.0"


@pytest.mark.cuda
def test_a_network_on_a_gpu_is_saved_for_the_cpu(path):
    model = unet().cuda()
    save(model, path)
    for key, value in su.load_checkpoint(path).model.state_dict().items():
        assert torch.equal(value, model.state_dict()[key].cpu())


@pytest.mark.parametrize("fault", [OSError(errno.ENOSPC, "No space left on device"), KeyboardInterrupt()])
def test_a_save_that_is_cut_off_keeps_the_earlier_file(fault, path, monkeypatch):
    save(small(), path)
    earlier, write = path.read_bytes(), Path.write_bytes

    def cut_off(self, content):
        write(self, content[:100])
        raise fault

    monkeypatch.setattr(Path, "write_bytes", cut_off)
    with pytest.raises(type(fault)):
        save(small(), path)
    assert path.read_bytes() == earlier
    assert list(path.parent.iterdir()) == [path]


def test_the_record_has_the_documented_fields(path):
    save(su.add_dropout(small()), path, classes=["a", "b", "c"], ignore_index=np.uint8(255))
    assert stored_record(path) == {
        "format_version": 3,
        "architecture": None,
        "dropout": [{"site": "1", "p": 0.2, "kind": "element"}],
        "bayesian": None,
        "noise_head": False,
        "in_channels": 3,
        "normalization": {"mean": [0], "std": [1], "max_value": None, "per_image": False},
        **dict.fromkeys(
            ("peak", "resize", "mpp", "orientation", "spacing", "output", "output_key", "distilled")
        ),
        "classes": {"names": ["a", "b", "c"], "ids": [0, 1, 2], "colors": None, "void_colors": []},
        "ignore_index": 255,
        "stored_values": None,
        "trained_on": [],
    }


def test_a_newer_format_is_refused(path):
    save(small(), path)
    write_record(path, json.dumps({"format_version": 4}))
    with pytest.raises(su.SegUncertaintyError, match=r"format version 4.*upgrade"):
        su.load_checkpoint(path, model=small())


def test_a_damaged_record_names_the_file(path):
    save(su.add_dropout(small()), path)
    record = stored_record(path)
    texts = ["", "[1]", *(json.dumps({k: v for k, v in record.items() if k != lost}) for lost in record)]
    texts += [json.dumps({**record, key: "text"}) for key in record if key != "output_key"]
    for text in texts:
        write_record(path, text)
        with pytest.raises(su.SegUncertaintyError, match=path.name):
            su.load_checkpoint(path, model=small())


@pytest.mark.parametrize(
    ("normalization", "dtype", "formula"),
    [
        ("imagenet", np.uint8, lambda x: (x / 255 - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225]),
        ("unit", np.uint16, lambda x: x / 65535),
        ("none", np.uint8, lambda x: x),
        ("per-image", np.int16, lambda x: (x - x.mean((0, 1))) / x.std((0, 1))),
        ((0.5, 2), np.uint8, lambda x: (x / 255 - 0.5) / 2),
        (([120, 110, 100], 58), np.uint8, lambda x: (x - [120, 110, 100]) / 58),
        ({"mean": 2, "std": 3, "max_value": 4095}, np.uint16, lambda x: (x / 4095 - 2) / 3),
    ],
)
def test_preprocess_scales_as_training_did(normalization, dtype, formula, path):
    save(small(), path, normalization=normalization)
    pixels = np.random.default_rng(0).integers(0, np.iinfo(dtype).max, (5, 7, 3), dtype)
    found = su.load_checkpoint(path, model=small()).preprocess(pixels)
    assert found.dtype == torch.float32
    np.testing.assert_allclose(found[0].permute(1, 2, 0), formula(pixels.astype(float)), atol=1e-5, rtol=1e-5)


def test_preprocess_takes_grey_and_refuses_channels_first(path):
    save(small(), path)
    checkpoint = su.load_checkpoint(path, model=small())
    assert torch.equal(checkpoint.preprocess(np.full((5, 7), 255, np.uint8)), torch.ones(1, 3, 5, 7))
    for shape in [(3, 9, 7), (1, 5, 7, 3)]:
        with pytest.raises(su.SegUncertaintyError, match="shape"):
            checkpoint.preprocess(np.zeros(shape, np.uint8))


def test_given_classes_are_matched_to_the_stored_ones_by_name(path):
    save(small(), path, classes=["road", "car", "sky"])
    assert list(su.load_checkpoint(path, model=small(), classes=3).classes) == ["road", "car", "sky"]
    classes = su.load_checkpoint(path, model=small(), classes={5: "Sky", 6: "Road", 7: "Car"}).classes
    assert (list(classes), classes.ids) == (["Road", "Car", "Sky"], (6, 7, 5))


@pytest.mark.parametrize("make", [unet, small])
@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"classes": 4}, "predicts 3 classes, but 4"),
        ({"normalization": ([0, 0], [1, 1])}, "for 2 channels, and the network takes 3"),
        ({"normalization": "imagnet"}, "not one of imagenet"),
        ({"ignore_index": "void"}, "whole number"),
    ],
)
def test_what_does_not_suit_the_network_is_not_saved(make, options, message, path):
    with pytest.raises(su.SegUncertaintyError, match=message):
        save(make(), path, **options)
    assert not path.exists()
