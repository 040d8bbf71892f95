"""SegNet and SegNet-Basic (Kendall, Badrinarayanan and Cipolla, arXiv 1511.02680).

The decoder has no skip connections: it puts each value back where the encoder's pooling found it.
"""

from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.nn import functional as F

_VGG16 = ((64, 2), (128, 2), (256, 3), (512, 3), (512, 3))  # width and convolutions of each stage


class EncoderStage(nn.Module):
    """Convolutions, then 2×2 pooling that rounds sizes up. Returns the pooled maps and their indices."""

    def __init__(self, layers: nn.Sequential) -> None:
        super().__init__()
        self.layers = layers

    def forward(self, features: Tensor) -> tuple[Tensor, Tensor]:
        pooled, indices = F.max_pool2d(self.layers(features), 2, ceil_mode=True, return_indices=True)
        return pooled, indices


class DecoderStage(nn.Module):
    """Unpooling, then convolutions."""

    def __init__(self, layers: nn.Sequential) -> None:
        super().__init__()
        self.layers = layers

    def forward(self, features: Tensor, indices: Tensor, size: list[int]) -> Tensor:
        # The indices are flat, so at an odd width they mean the right pixels only in a map of this size.
        return self.layers(F.max_unpool2d(features, indices, [2, 2], output_size=size))


class _EncoderDecoder(nn.Module):
    """`(B, C, H, W)` to logits `(B, K, H, W)`, at any size. `decoder[0]` is the deepest stage."""

    def __init__(self, down: list[nn.Sequential], up: list[nn.Sequential], classifier: nn.Conv2d) -> None:
        super().__init__()
        self.encoder = nn.ModuleList(map(EncoderStage, down))
        self.decoder = nn.ModuleList(map(DecoderStage, up))
        for layer in self.modules():
            if isinstance(layer, nn.Conv2d):
                nn.init.kaiming_normal_(layer.weight, nonlinearity="relu")
        self.classifier = classifier

    def forward(self, images: Tensor) -> Tensor:
        features, pools = images, []
        for stage in self.encoder:
            size = features.shape[2:]
            features, indices = stage(features)
            pools.append((indices, size))
        for stage in self.decoder:
            features = stage(features, *pools.pop())
        return self.classifier(features)


class SegNet(_EncoderDecoder):
    """VGG-16's 13 convolutions with batch norm, mirrored. The last of the mirror is the classifier."""

    def __init__(self, in_channels: int, classes: int) -> None:
        down, up, previous = [], [], in_channels
        for index, (width, count) in enumerate(_VGG16):
            down.append(_convolutions([previous] + [width] * count, kernel=3))
            up.append(_convolutions([width] * count + ([previous] if index else []), kernel=3))
            previous = width
        super().__init__(down, up[::-1], nn.Conv2d(64, classes, 3, padding=1))


class SegNetBasic(_EncoderDecoder):
    """Four stages each way of one 7×7, 64-channel convolution with batch norm; no ReLU in the decoder."""

    def __init__(self, in_channels: int, classes: int) -> None:
        down = [_convolutions([channels, 64], kernel=7) for channels in (in_channels, 64, 64, 64)]
        up = [_convolutions([64, 64], kernel=7, relu=False) for _ in range(4)]
        super().__init__(down, up, nn.Conv2d(64, classes, 1))
        # Unpooled maps are mostly holes, which random kernels turn into noise that takes long to unlearn.
        # So the decoder starts as a blur of each channel, and the encoder with its weight near the centre.
        for layers in down:
            _taper(layers[0], sigma=1.0)
        for layers in up:
            _taper(layers[0], sigma=1.5, mixing=torch.eye(64)[:, :, None, None])


def load_vgg16(model: SegNet) -> None:
    """Start the encoder from torchvision's ImageNet VGG-16 with batch norm. Downloads on first use."""
    from timm.models import adapt_input_conv
    from torchvision.models import VGG16_BN_Weights, vgg16_bn

    source = vgg16_bn(weights=VGG16_BN_Weights.IMAGENET1K_V1).features
    ours, theirs = (
        [layer for layer in network.modules() if isinstance(layer, nn.Conv2d | nn.BatchNorm2d)]
        for network in (model.encoder, source)
    )
    states = [layer.state_dict() for layer in theirs]
    states[0]["weight"] = adapt_input_conv(ours[0].weight.shape[1], states[0]["weight"])
    for convolution, norm in zip(states[::2], states[1::2], strict=True):
        # Our convolutions have no bias; the batch norm that follows takes it over exactly.
        norm["running_mean"] = norm["running_mean"] - convolution.pop("bias")
    for layer, state in zip(ours, states, strict=True):
        layer.load_state_dict(state)


def _convolutions(widths: list[int], *, kernel: int, relu: bool = True) -> nn.Sequential:
    layers = nn.Sequential()
    for before, after in pairwise(widths):
        layers.append(nn.Conv2d(before, after, kernel, padding=kernel // 2, bias=False))
        layers.append(nn.BatchNorm2d(after))
        if relu:
            layers.append(nn.ReLU(inplace=True))
    return layers


@torch.no_grad()
def _taper(layer: nn.Module, *, sigma: float, mixing: Tensor | None = None) -> None:
    """Multiply the kernels, or `mixing` in their place, by a Gaussian. The weights keep their norm."""
    weight = layer.get_parameter("weight")
    bell = torch.signal.windows.gaussian(weight.shape[-1], std=sigma)
    tapered = (weight if mixing is None else mixing) * bell.outer(bell)
    weight.copy_(tapered * (weight.norm() / tapered.norm()))
