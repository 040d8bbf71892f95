"""A network with dropout, in one line."""

from numbers import Integral

from torch import nn

from seg_uncertainty.core.errors import InputError, ModelError, warn
from seg_uncertainty.core.limits import MAX_CLASSES
from seg_uncertainty.models.architectures import SMP, Architecture, build, canonical_name
from seg_uncertainty.models.dropout import add_dropout, check_rate
from seg_uncertainty.models.segnet import SegNet, load_vgg16

DEFAULT_ENCODER = "tu-resnet18"


def create_model(
    name: str = "unet",
    *,
    num_classes: int,
    in_channels: int = 3,
    encoder: str = DEFAULT_ENCODER,
    pretrained: bool = False,
    dropout: float = 0.5,
) -> nn.Module:
    """Build a network from `(B, in_channels, H, W)` to logits `(B, num_classes, H, W)`.

    Args:
        name: `"unet"`, `"segnet"` or `"segnet-basic"`, which take any image size; or another architecture
            of segmentation-models-pytorch, or a torchvision one such as `"fcn_resnet50"`.
        num_classes: Output channels, background included. 1 gives a one-logit, two-class network.
        in_channels: Channels of the images.
        encoder: For the smp architectures: an smp encoder, or `tu-` and a timm name.
        pretrained: Start the encoder from ImageNet weights, which are downloaded on first use.
        dropout: The rate at `dropout_sites(model)`. 0 adds none.

    >>> su.create_model("segnet-basic", num_classes=5)(torch.randn(1, 3, 32, 32)).shape
    torch.Size([1, 5, 32, 32])
    """
    check_rate(dropout)
    for what, value in (("num_classes", num_classes), ("in_channels", in_channels)):
        if not isinstance(value, Integral) or not 1 <= value <= MAX_CLASSES:
            raise InputError(f"{what} must be a whole number from 1 to {MAX_CLASSES}; got {value!r}")
    architecture = named_architecture(name, encoder, int(in_channels), int(num_classes))
    if pretrained and architecture.name == "segnet-basic":
        warn("segnet-basic has no pretrained weights; it starts from random ones")
    model = build(architecture, pretrained=bool(pretrained))
    if pretrained and isinstance(model, SegNet):
        try:
            load_vgg16(model)
        except (OSError, RuntimeError) as error:
            raise ModelError(f"cannot fetch VGG-16's weights ({error}); turn pretrained off") from error
    return add_dropout(model, dropout) if dropout else model


def named_architecture(name: str, encoder: str | None, in_channels: int, classes: int) -> Architecture:
    """The architecture that a model's name and an encoder stand for, with all else at its default."""
    name = canonical_name(name)
    sizes = {"in_channels": in_channels, "classes": classes}
    if name in SMP:
        return Architecture(name, {"encoder_name": encoder or DEFAULT_ENCODER, **sizes})
    if encoder not in (None, DEFAULT_ENCODER):
        warn(f"{name} has an encoder of its own, so {encoder!r} is not used")
    return Architecture(name, sizes)
