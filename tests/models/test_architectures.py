import pytest
import segmentation_models_pytorch as smp
import timm
import torch

import seg_uncertainty as su
from seg_uncertainty.models.architectures import NAMES, canonical_name
from seg_uncertainty.models.dropout import added_dropout

TINY = "tu-test_resnet"


def test_unet_is_smps_with_dropout_after_its_three_deepest_decoder_blocks():
    with torch.device("meta"):
        model = su.create_model("unet", num_classes=11)
        stock = smp.Unet("tu-resnet18", encoder_weights=None, classes=11)
    assert type(model) is smp.Unet
    assert {key: value.shape for key, value in model.state_dict().items()} == {
        key: value.shape for key, value in stock.state_dict().items()
    }
    assert added_dropout(model) == [
        {"site": f"decoder.blocks.{index}", "p": 0.5, "kind": "element"} for index in range(3)
    ]


def test_a_rate_of_zero_adds_no_dropout():
    assert added_dropout(su.create_model("unet", num_classes=2, encoder=TINY, dropout=0)) == []


@pytest.mark.parametrize("pretrained", [False, True])
def test_weights_are_asked_for_only_when_pretrained(monkeypatch, pretrained):
    asked, create = [], timm.create_model

    def record(*args, pretrained=False, **options):
        asked.append(pretrained)
        return create(*args, pretrained=False, **options)

    monkeypatch.setattr(timm, "create_model", record)
    su.create_model("unet", num_classes=2, encoder=TINY, pretrained=pretrained)
    assert any(asked) == pretrained


def test_a_failed_download_says_how_to_go_on(monkeypatch):
    def offline(*args, **options):
        raise OSError("no route\nto the hub")

    monkeypatch.setattr(timm, "create_model", offline)
    with pytest.raises(su.SegUncertaintyError, match=r"no route; .*turn pretrained off"):
        su.create_model("unet", num_classes=2, pretrained=True)


@pytest.mark.parametrize(
    ("typed", "name"),
    [
        ("U-Net", "unet"),
        ("Unet++", "unetplusplus"),
        ("DeepLabV3+", "deeplabv3plus"),
        ("SegNet_Basic", "segnet-basic"),
    ],
)
def test_the_usual_spellings(typed, name):
    assert canonical_name(typed) == name


def test_every_smp_architecture_has_a_name():
    assert set(smp.MODEL_ARCHITECTURES_MAPPING) <= set(NAMES)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"name": "vnet"}, "no model named 'vnet'.*segnet-basic"),
        ({"encoder": "resnet19"}, "no encoder named 'resnet19'"),
        ({"encoder": "tu-resnet19"}, "cannot build unet on the encoder 'tu-resnet19'"),
        ({"num_classes": 0}, "num_classes must be"),
        ({"num_classes": 10**9}, "num_classes must be"),
        ({"in_channels": 2.5}, "in_channels must be"),
        ({"dropout": 1}, "below 1"),
    ],
)
def test_bad_options_get_one_line(options, message):
    with pytest.raises(su.SegUncertaintyError, match=message) as caught:
        su.create_model(**{"num_classes": 2, **options})
    assert "\n" not in str(caught.value)


@pytest.mark.parametrize(
    ("options", "message"),
    [({"encoder": "resnet34"}, "encoder of its own"), ({"pretrained": True}, "no pretrained weights")],
)
def test_an_option_without_effect_is_pointed_out(options, message):
    with pytest.warns(su.SegUncertaintyWarning, match=message):
        su.create_model("segnet-basic", num_classes=2, **options)
