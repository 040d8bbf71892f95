"""The default sites, on the networks of the libraries that users train with."""

import pytest
import segmentation_models_pytorch as smp
import torch
from torch import nn
from torchvision.models import segmentation

import seg_uncertainty as su
from seg_uncertainty.models.architectures import SMP, TORCHVISION

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:.*plain loop")]


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def settled(model, images):
    """Give batch norm real statistics. With its first ones, a MobileNet's features fade to nothing."""
    norms = [layer for layer in model.eval().modules() if isinstance(layer, nn.BatchNorm2d)]
    for norm in norms:
        norm.train().momentum = 1.0
    with torch.no_grad():
        model(images)
    return model.eval()


def check_added_dropout(model, size=(133, 171), channels=3, kind="element"):
    # Only the added dropout may account for the variance.
    for layer in model.modules():
        if isinstance(layer, nn.Dropout | nn.Dropout2d):
            layer.p = 0
    keys, sites = list(model.state_dict()), su.dropout_sites(model)
    su.add_dropout(model, 0.2, kind=kind)
    assert list(model.state_dict()) == keys
    assert su.dropout_sites(model) == sites

    images = torch.randn(1, channels, *size)
    planned = su.EpistemicEvaluator(model, samples=2).predict(images)
    assert planned.probs.shape == (1, 3, *size)
    assert planned.variance.max() > 1e-9
    plain = su.EpistemicEvaluator(model, samples=2, plan=False).predict(images)
    torch.testing.assert_close(planned.probs, plain.probs, atol=1e-3, rtol=0)


def check_round_trip(model, path, own=None):
    su.save_checkpoint(model, path, classes=3, normalization="imagenet")
    loaded = su.load_checkpoint(path, model=own).model
    images = torch.randn(1, 3, 64, 64)
    before, after = (
        su.EpistemicEvaluator(net, samples=2, plan=False).predict(images) for net in (model, loaded)
    )
    return torch.equal(before.variance, after.variance)


@pytest.mark.parametrize("name", SMP.values())
def test_smp(name, tmp_path):
    encoder = "tu-test_vit" if name == "DPT" else "resnet18"

    def make():
        return getattr(smp, name)(encoder, encoder_weights=None, classes=3)

    check_added_dropout(make())
    assert check_round_trip(su.add_dropout(make(), kind="channel"), tmp_path / "model.safetensors")


def test_a_dpt_of_fixed_size_names_that_size():
    narrow = {"decoder_intermediate_channels": (8,) * 4, "decoder_fusion_channels": 8}
    model = su.add_dropout(smp.DPT("tu-vit_tiny_patch16_224", encoder_weights=None, classes=3, **narrow))
    with pytest.raises(su.SegUncertaintyError, match="224"):
        su.EpistemicEvaluator(model, samples=2).predict(torch.randn(1, 3, 133, 171))
    evaluator = su.EpistemicEvaluator(model, samples=2, tile=224, size_multiple=224)
    for size in [(133, 171), (133, 300)]:
        assert evaluator.predict(torch.randn(1, 3, *size)).variance.max() > 0


@pytest.mark.parametrize("name", [name for name in TORCHVISION if "101" not in name])
def test_torchvision(name, tmp_path):
    auxiliary = {} if name.startswith("lraspp") else {"aux_loss": True}
    model = getattr(segmentation, name)(weights_backbone=None, num_classes=3, **auxiliary)
    settled(model, torch.randn(4, 3, 64, 64))
    assert check_round_trip(su.add_dropout(model), tmp_path / "model.safetensors")
    check_added_dropout(su.remove_dropout(model), size=(69, 75))


def test_hugging_face_segformer(tmp_path):
    import transformers

    config = transformers.SegformerConfig(
        num_labels=3, depths=[1] * 4, hidden_sizes=[8, 16, 20, 32], decoder_hidden_size=16
    )
    model, blank = (transformers.SegformerForSemanticSegmentation(config) for _ in range(2))
    assert check_round_trip(su.add_dropout(model), tmp_path / "model.safetensors", blank)
    assert su.dropout_sites(model) == ["decode_head.activation"]
    config.drop_path_rate = 0.0
    model = transformers.SegformerForSemanticSegmentation(config)
    check_added_dropout(settled(model, torch.randn(2, 3, 64, 64)))


@pytest.mark.parametrize("kind", ["element", "channel"])
@pytest.mark.parametrize("residual_units", [0, 2])
@pytest.mark.parametrize("size", [(133, 171), (19, 33, 21)])
def test_monai_unet(size, residual_units, kind):
    from monai.networks.nets import UNet

    model = UNet(len(size), 1, 3, (4, 8, 16, 32), (2, 2, 2), num_res_units=residual_units)
    assert len(su.dropout_sites(model)) == 3
    check_added_dropout(model, size, channels=1, kind=kind)
