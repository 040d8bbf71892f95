"""The networks that can be built from plain data, and reading that data back off a network.

An architecture is a name and JSON options. It may come from a file, so it only ever selects from the
tables here: it cannot name code to import, a path to read or weights to download.
"""

import inspect
import json
from dataclasses import dataclass, field
from numbers import Integral
from typing import Any

from torch import nn

from seg_uncertainty.core.errors import InputError, ModelError, SegUncertaintyError, warn
from seg_uncertainty.core.limits import MAX_CLASSES
from seg_uncertainty.models.dropout import add_dropout, check_rate
from seg_uncertainty.models.hugging_face import HUGGING_FACE, HuggingFaceNetwork
from seg_uncertainty.models.inspection import class_names, convolutions, input_channels
from seg_uncertainty.models.noise import WithNoise, has_noise_head
from seg_uncertainty.models.segnet import SegNet, SegNetBasic, load_vgg16

SEGNETS = {"segnet": SegNet, "segnet-basic": SegNetBasic}
SMP = {
    name.lower(): name
    for name in (
        *("Unet", "UnetPlusPlus", "MAnet", "Linknet", "FPN", "PSPNet"),
        *("DeepLabV3", "DeepLabV3Plus", "PAN", "UPerNet", "Segformer", "DPT"),
    )
}
TORCHVISION = (
    *("fcn_resnet50", "fcn_resnet101", "deeplabv3_resnet50", "deeplabv3_resnet101"),
    *("deeplabv3_mobilenet_v3_large", "lraspp_mobilenet_v3_large"),
)
# torchvision's, by the number of blocks in their `layer3`.
_BACKBONES = {0: "mobilenet_v3_large", 6: "resnet50", 23: "resnet101"}
NAMES = (*SEGNETS, *SMP, *TORCHVISION)

# smp hands unknown options on to timm, where some (checkpoint_path, pretrained_cfg) read or fetch files.
_PASSED_ON = {
    *("img_size", "dynamic_img_size", "dynamic_img_pad", "drop_rate", "drop_path_rate", "attn_drop_rate"),
    *("proj_drop_rate", "output_stride", "decoder_use_batchnorm", "psp_use_batchnorm", "upscale_mode"),
}
_MAX_OPTION = 2 * MAX_CLASSES
DEFAULT_ENCODER = "tu-resnet18"


@dataclass(frozen=True)
class Architecture:
    """One of `NAMES`, and its options: `in_channels`, `classes`, and for smp those of its constructor.

    For a network of Transformers the name is `HUGGING_FACE`, and the options are its config.
    """

    name: str
    options: dict[str, Any] = field(default_factory=dict)


def canonical_name(name: object) -> str:
    """Accept the usual spellings, such as `U-Net`, `Unet++`, `DeepLabV3+` and `segnet_basic`."""

    def letters(text: object) -> str:
        return "".join(filter(str.isalnum, str(text).lower().replace("+", "plus")))

    for known in NAMES:
        if letters(known) == letters(name):
            return known
    raise ModelError(f"there is no model named {name!r}; choose from {', '.join(NAMES)}")


def build(architecture: Architecture, *, pretrained: bool = False) -> nn.Module:
    """A new network. Only `pretrained`, which asks for an ImageNet encoder, can cause a download."""
    name, options = architecture.name, dict(architecture.options)
    if name != HUGGING_FACE:
        name = canonical_name(name)
        _check_sizes(options)
    try:
        if name == HUGGING_FACE:
            return HuggingFaceNetwork.build(options)
        if name in SEGNETS:
            return SEGNETS[name](**options)
        if name in SMP:
            return _build_smp(name, options, pretrained)
        return _build_torchvision(name, pretrained, **options)
    except SegUncertaintyError:
        raise
    except Exception as error:  # the libraries raise KeyError, RuntimeError, AssertionError and more
        encoder = f" on the encoder {options['encoder_name']!r}" if "encoder_name" in options else ""
        reason = str(error).strip("\"'").partition("\n")[0][:200]
        hint = "; if the pretrained weights cannot be fetched, turn pretrained off" if pretrained else ""
        raise ModelError(f"cannot build {name}{encoder}: {reason}{hint}") from error


def classifier_name(model: nn.Module) -> str | None:
    """The name of the convolution that gives the logits, where the network is of a kind built here."""
    kinds = class_names(model)
    if "segmentation_models_pytorch.SegmentationModel" in kinds:
        head = "segmentation_head"
    elif {"seg_uncertainty._EncoderDecoder", "torchvision._SimpleSegmentationModel"} & set(kinds):
        head = "classifier"
    elif "torchvision.LRASPP" in kinds:
        head = "classifier.high_classifier"
    else:
        return None
    inside = [name for name in convolutions(model) if f"{name}.".startswith(f"{head}.")]
    return inside[-1] if inside else None


def logit_channels(model: nn.Module) -> int | None:
    """The number of logits, where the network is of a kind built here."""
    if isinstance(model, HuggingFaceNetwork):
        return model.outputs
    head = classifier_name(model)
    if head is None:
        return None
    channels = convolutions(model)[head].out_channels
    return channels - 1 if has_noise_head(model) else channels


def describe(model: nn.Module) -> Architecture | None:
    """The architecture that a network seems to have. The caller must check that it was not altered since."""
    if isinstance(model, HuggingFaceNetwork):
        return Architecture(HUGGING_FACE, model.config)
    if classifier_name(model) is None:
        return None
    sizes = {"in_channels": input_channels(model), "classes": logit_channels(model)}
    own = next(base for base in type(model).__mro__ if not issubclass(base, WithNoise))
    library, kind = own.__module__.partition(".")[0], own.__name__
    if library == "seg_uncertainty":
        return Architecture(canonical_name(kind), sizes) if kind in ("SegNet", "SegNetBasic") else None
    if library == "torchvision":
        backbone = model.get_submodule("backbone")
        blocks = len(list(getattr(backbone, "layer3", nn.Identity()).children()))
        name = f"{kind.lower()}_{_BACKBONES.get(blocks)}"
        auxiliary = getattr(model, "aux_classifier", None) or nn.Identity()
        if layers := list(convolutions(auxiliary).values()):
            sizes["aux_classes"] = layers[-1].out_channels
        return Architecture(name, sizes) if name in TORCHVISION else None
    if library != "segmentation_models_pytorch" or kind not in SMP.values():
        return None
    try:
        options = json.loads(json.dumps(dict(getattr(model, "config", None) or {}), allow_nan=False))
    except (TypeError, ValueError):
        return None
    return Architecture(kind.lower(), {**options, **sizes, "encoder_weights": None})


def _check_sizes(options: dict[str, Any]) -> None:
    for key, value in options.items():
        for number in value if isinstance(value, list | tuple) else [value]:
            if isinstance(number, int | float) and number > _MAX_OPTION:
                raise ModelError(f"the network's {key} is {number}, above the limit of {_MAX_OPTION}")


def _build_smp(name: str, options: dict[str, Any], pretrained: bool) -> nn.Module:
    import segmentation_models_pytorch as smp

    kind = getattr(smp, SMP[name])
    encoder = str(options.get("encoder_name", "resnet34"))
    from_timm = name == "dpt" or encoder.startswith(("tu-", "timm-"))
    options = {key: value for key, value in options.items() if not key.startswith("_")}
    unknown = options.keys() - inspect.signature(kind.__init__).parameters.keys() - _PASSED_ON
    if unknown and from_timm:  # smp's own encoders ignore them, as in Unet(dropout=0.5)
        raise ModelError(
            f"the options {', '.join(sorted(unknown))} of {SMP[name]} are not accepted from a file; build "
            "the network yourself, and pass it with --model-factory (model= in Python)"
        )
    if ":" in encoder and not pretrained:
        raise ModelError(
            f"the encoder {encoder!r} is defined by files elsewhere, which loading never fetches; build "
            "the network yourself, and pass it with --model-factory (model= in Python)"
        )
    if not from_timm and encoder not in smp.encoders.get_encoder_names():
        raise ModelError(
            f"there is no encoder named {encoder!r}; use an smp name such as resnet34, "
            "or tu- and a timm name, such as tu-resnet18"
        )
    # Anything but None downloads, False included.
    options["encoder_weights"] = None
    if pretrained:
        options["encoder_weights"] = True if encoder.startswith("tu-") else "imagenet"
    return kind(**options)


def _build_torchvision(
    name: str, pretrained: bool, *, in_channels: int, classes: int, aux_classes: int | None = None
) -> nn.Module:
    from timm.models import adapt_input_conv
    from torchvision.models import segmentation

    model = getattr(segmentation, name)(
        weights=None,
        weights_backbone="DEFAULT" if pretrained else None,
        num_classes=classes,
        aux_loss=aux_classes is not None,
    )
    if aux_classes is not None:
        # Fine-tuning often replaces the main classifier and leaves this one with its 21 classes.
        model.aux_classifier[-1] = nn.Conv2d(model.aux_classifier[-1].in_channels, aux_classes, 1)
    if in_channels != 3:
        first = next(iter(convolutions(model).values()))
        first.weight = nn.Parameter(adapt_input_conv(in_channels, first.weight.detach()).contiguous())
        first.in_channels = in_channels
    return model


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
