import pytest
import torch
import torchvision
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional as F

import seg_uncertainty as su
from seg_uncertainty.models.segnet import DecoderStage, EncoderStage


def layers(module, kind):
    return [layer for layer in module.modules() if isinstance(layer, kind)]


@given(height=st.integers(1, 9), width=st.integers(1, 9))
def test_unpooling_puts_each_maximum_back_where_it_was(height, width):
    values = 1 + torch.randperm(height * width, generator=torch.manual_seed(0)).float().view(height, width)
    pooled, indices = EncoderStage(nn.Sequential())(values[None, None])
    restored = DecoderStage(nn.Sequential())(pooled, indices, [height, width])[0, 0]

    expected = torch.zeros_like(values)
    for row in range(0, height, 2):
        for column in range(0, width, 2):
            expected += values * (values == values[row : row + 2, column : column + 2].max())
    assert torch.equal(restored, expected)


@pytest.mark.parametrize(("name", "channels"), [("segnet", 1), ("segnet-basic", 5), ("unet", 13)])
def test_any_channels_and_size(name, channels):
    model = su.create_model(name, num_classes=4, in_channels=channels).eval()
    for size in [(1, 1), (3, 34), (21, 13)]:
        with torch.no_grad():
            assert model(torch.randn(1, channels, *size)).shape == (1, 4, *size)


def test_segnet_is_vgg16_mirrored_with_dropout_at_its_centre():
    with torch.device("meta"):
        model, vgg = su.create_model("segnet", num_classes=11), torchvision.models.vgg16_bn()
    widths = [(layer.in_channels, layer.out_channels) for layer in layers(vgg, nn.Conv2d)]
    mirror = [(after, before) for before, after in reversed(widths[1:])]
    ours = [(layer.in_channels, layer.out_channels) for layer in layers(model, nn.Conv2d)]
    assert ours == [*widths, *mirror, (64, 11)]
    sites = ["encoder.2", "encoder.3", "encoder.4", "decoder.0", "decoder.1", "decoder.2"]
    assert su.dropout_sites(model) == sites
    assert [layer.p for layer in layers(model, nn.Dropout)] == [0.5] * 6


def test_segnet_basic_is_as_published():
    model = su.create_model("segnet-basic", num_classes=11)
    shapes = [(layer.out_channels, layer.kernel_size) for layer in layers(model, nn.Conv2d)]
    assert shapes == [(64, (7, 7))] * 8 + [(11, (1, 1))]
    assert (len(layers(model.encoder, nn.ReLU)), len(layers(model.decoder, nn.ReLU))) == (4, 0)
    assert su.dropout_sites(model) == ["encoder.2", "encoder.3", "decoder.0", "decoder.1"]


def test_a_pretrained_segnet_encoder_computes_what_vgg16_does(monkeypatch):
    torch.manual_seed(0)
    vgg = nn.Module()
    vgg.features = torchvision.models.vgg.make_layers(torchvision.models.vgg.cfgs["D"], batch_norm=True)
    for norm in layers(vgg, nn.BatchNorm2d):
        norm.running_mean.normal_(std=0.1)
        norm.running_var.uniform_(0.1, 0.3)
    monkeypatch.setattr(torchvision.models, "vgg16_bn", lambda weights: vgg.eval())
    model = su.create_model("segnet", num_classes=2, pretrained=True).eval()

    features = images = torch.randn(1, 3, 32, 32)
    with torch.no_grad():
        for stage in model.encoder:
            features = stage(features)[0]
        torch.testing.assert_close(features, vgg.features(images), atol=1e-4, rtol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["segnet", "segnet-basic"])
def test_a_short_run_fits_a_few_images(name):
    torch.manual_seed(0)
    masks = F.interpolate(torch.randn(4, 3, 3, 3), (29, 31), mode="bilinear").argmax(dim=1)
    images = F.one_hot(masks).movedim(-1, 1) + 0.3 * torch.randn(4, 3, 29, 31)
    model = su.create_model(name, num_classes=3)
    optimizer = torch.optim.Adam(model.parameters(), 1e-3, fused=True)
    for _ in range(50):
        optimizer.zero_grad()
        F.cross_entropy(model(images), masks).backward()
        optimizer.step()

    prediction = su.EpistemicEvaluator(model, samples=4, size_multiple=1).predict(images)
    right = prediction.labels == masks
    assert masks.flatten().bincount().max() / masks.numel() < 0.5
    assert right.float().mean() > 0.85
    assert prediction.variance[~right].mean() > prediction.variance[right].mean()


def test_a_new_segnet_basic_fills_the_holes_of_unpooling():
    """Random kernels would give noise whose spread is above its mean."""
    stage = su.create_model("segnet-basic", num_classes=2).decoder[-1].eval()
    indices = F.max_pool2d(torch.rand(1, 64, 32, 32, generator=torch.manual_seed(0)), 2, return_indices=True)[
        1
    ]
    with torch.no_grad():
        filled = stage(torch.ones(1, 64, 16, 16), indices, [32, 32])[..., 4:-4, 4:-4]
    assert filled.std() < filled.mean() / 4
