"""From the flags to loaded networks."""

import sys
from pathlib import Path

import numpy as np
import pytest
import segmentation_models_pytorch as smp
import torch
from torch import nn
from torchvision.models.segmentation import fcn_resnet50

import seg_uncertainty as su
from seg_uncertainty.checkpoints.networks import load_network, load_networks
from seg_uncertainty.core.classes import ClassTable
from seg_uncertainty.core.options.sources import Network, NetworkOptions
from seg_uncertainty.models.dropout import added_dropout

TINY = "tu-test_resnet"
SOURCE = """
from torch import nn

def build(num_classes=3):
    return nn.Sequential(nn.Conv2d(3, 4, 1), nn.ReLU(), nn.Conv2d(4, num_classes, 1))

def counted(num_classes):
    return build(num_classes)

def wide(width):
    return build()

def broken():
    raise RuntimeError("two\\nlines")

def forgetful():
    build()

instance = build()
"""


def small():
    return nn.Sequential(nn.Conv2d(3, 4, 1), nn.ReLU(), nn.Conv2d(4, 3, 1))


def load(path="weights.pt", classes=None, **flags):
    return load_network(Path(path), NetworkOptions(**flags), classes and ClassTable.of(classes), None)


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    Path("users_nets").mkdir()
    Path("users_nets/__init__.py").touch()
    for file in ("users_nets/seg.py", "nets.py", "users_nets/json.py"):
        Path(file).write_text(SOURCE)
    torch.save(small().state_dict(), "weights.pt")
    yield
    for name in ("users_nets", "users_nets.seg"):
        sys.modules.pop(name, None)


@pytest.mark.parametrize(("channels", "logits"), [(3, 2), (1, 1), (6, 5)])
def test_channels_and_classes_are_read_from_the_weights(channels, logits):
    trained = smp.FPN(TINY, encoder_weights=None, in_channels=channels, classes=logits).eval()
    torch.save({"state_dict": trained.state_dict(prefix="module.")}, "weights.pt")
    checkpoint = load(model="FPN", encoder=TINY)
    assert (checkpoint.in_channels, len(checkpoint.classes)) == (channels, max(logits, 2))
    images = torch.randn(1, channels, 32, 32)
    assert torch.equal(checkpoint.model(images), trained(images))


@pytest.mark.slow
def test_a_torchvision_network_loads_without_its_auxiliary_head():
    trained = fcn_resnet50(weights_backbone=None, num_classes=4, aux_loss=True).eval()
    torch.save(trained.state_dict(), "weights.pt")
    images = torch.randn(1, 3, 16, 16)
    assert torch.equal(load(model="fcn_resnet50").model(images)["out"], trained(images)["out"])


@pytest.mark.slow
@pytest.mark.parametrize("encoder", ["resnet18", "resnet50", None])
def test_the_wrong_encoder_is_an_error_even_if_all_its_keys_are_there(encoder):
    torch.save(smp.Unet("resnet34", encoder_weights=None).state_dict(), "weights.pt")
    with pytest.raises(su.SegUncertaintyError, match=r"weights\.pt.*--encoder"):
        load(model="unet", encoder=encoder)


@pytest.mark.parametrize(
    "spec", ["users_nets.seg:build", "users_nets.seg:counted", "nets.py:build", "users_nets/json.py:build"]
)
def test_a_factory_is_a_module_or_a_file_of_any_name(spec):
    loaded = load(classes=3, model_factory=spec).model
    assert torch.equal(loaded[0].weight, torch.load("weights.pt")["0.weight"])


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        ("nets.py", "takes package.module:function"),
        ("users_nets.absent:build", "No module named.*current folder"),
        ("absent.py:build", "No such file"),
        ("nets.py:bild", "no attribute 'bild'"),
        ("nets.py:counted", "needs num_classes.*--classes"),
        ("nets.py:wide", "needs width"),
        ("nets.py:broken", "failed: RuntimeError: two lines"),
        ("nets.py:forgetful", "returned a NoneType"),
        ("nets.py:instance", "function or class"),
    ],
)
def test_a_faulty_factory_gets_one_line(spec, message):
    with pytest.raises(su.SegUncertaintyError, match=message):
        load(model_factory=spec)


def test_the_classes_must_be_as_many_as_the_network_predicts():
    with pytest.raises(su.SegUncertaintyError, match=r"weights\.pt predicts 3 classes, but 4"):
        load(classes=4, model_factory="nets.py:build")


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ({}, (0.4 - 0.485) / 0.229),
        ({"normalization": "Unit"}, 0.4),
        ({"normalization": "unit", "max_value": 204}, 0.5),
        ({"max_value": 204}, (0.5 - 0.485) / 0.229),
        ({"mean": 0.5, "std": [0.25, 1, 1]}, -0.4),
        ({"mean": [100, 0, 0], "std": 4}, 0.5),
        ({"std": 255}, 0.4),
    ],
)
def test_the_normalisation_follows_the_flags_and_is_printed(flags, expected, capsys):
    checkpoint = load(model_factory="nets.py:build", **flags)
    scaled = checkpoint.preprocess(np.full((1, 1, 3), 102, np.uint8))
    assert scaled[0, 0].item() == pytest.approx(expected, abs=1e-6)
    printed = capsys.readouterr().err
    assert str(checkpoint.normalization) in printed
    assert ("assumed" in printed) == (flags.keys() <= {"max_value"})


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ({}, [("0", 0.5, "element")]),
        ({"add_dropout": 0.1}, [("0", 0.1, "element")]),
        ({"add_dropout": 0.1, "dropout_at": ("1",), "dropout_kind": "channel"}, [("1", 0.1, "channel")]),
        ({"add_dropout": 0}, []),
    ],
)
def test_the_flags_replace_stored_dropout(flags, expected):
    su.save_checkpoint(su.add_dropout(small(), 0.5, where="0"), "ours", classes=3, normalization="unit")
    model = load("ours", model_factory="nets.py:counted", **flags).model
    assert [tuple(entry.values()) for entry in added_dropout(model)] == expected


def test_a_file_that_describes_its_network_wins_over_the_flags(capsys):
    su.save_checkpoint(
        su.create_model("segnet-basic", num_classes=2), "ours", classes=2, normalization="unit"
    )
    assert type(load("ours", model="unet").model).__name__ == "SegNetBasic"
    assert "--model and --encoder are not used" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("other", "what"),
    [
        ({"classes": "xyz"}, "classes"),
        ({"normalization": "none"}, "normalisation"),
        ({"ignore_index": 9}, "void"),
    ],
)
def test_the_members_of_an_ensemble_must_agree(other, what):
    for name, changed in (("first", {}), ("second", {}), ("third", other)):
        stored = {"classes": "abc", "normalization": "unit", **changed}
        su.save_checkpoint(small(), name, **{**stored, "classes": list(stored["classes"])})

    def members(*names):
        settings = Network(checkpoint=tuple(map(Path, names)), model_factory="nets.py:build")
        return load_networks(settings, None, None)

    first, second = members("first", "second")
    assert not torch.equal(first.model[0].weight, second.model[0].weight)
    with pytest.raises(su.SegUncertaintyError, match=f"first and third differ in their {what}"):
        members("first", "third")


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"model": "unet", "model_factory": "a:b"}, "not both"),
        ({"normalization": "unit", "mean": 0.5}, "not both"),
        ({"add_dropout": 20}, "below 1"),
        ({"dropout_at": ("0",)}, "need a rate"),
        ({"add_dropout": 0.1, "dropout_kind": "spatial"}, "one of element, channel"),
        ({"in_channels": 0}, "at least 1"),
    ],
)
def test_flags_that_cannot_be_followed(flags, message):
    with pytest.raises(su.SegUncertaintyError, match=message):
        NetworkOptions(**flags)
