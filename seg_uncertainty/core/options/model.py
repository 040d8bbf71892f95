"""Which network to run, and what a checkpoint from elsewhere does not say about it."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from seg_uncertainty.core.errors import InputError
from seg_uncertainty.core.limits import MAX_RESIZE
from seg_uncertainty.core.options.option import Checked, option
from seg_uncertainty.core.options.sampling import OutputChoice, whole_number


def checked_resize(resize: int | Sequence[int] | None) -> tuple[int, ...] | None:
    """As a tuple, which is empty for 0."""
    if resize is None:
        return None
    sides = tuple(resize) if isinstance(resize, Sequence) else (resize,)
    if len(sides) > 3:
        raise InputError(f"resize takes one side, or one for each axis; got {len(sides)}")
    return () if sides == (0,) else tuple(whole_number("resize", side, 1, MAX_RESIZE) for side in sides)


@dataclass(frozen=True, kw_only=True)
class MultilabelChoice(Checked):
    """For the commands that can take overlapping classes. The others refuse such a network."""

    multilabel: bool = option(
        "The classes may overlap: each has an output of its own, with a sigmoid, and results of its own. "
        "A checkpoint that was trained so needs no flag.",
        False,
    )


def asks_multilabel(settings: object) -> bool:
    return isinstance(settings, MultilabelChoice) and settings.multilabel


@dataclass(frozen=True, kw_only=True)
class NetworkOptions(OutputChoice):
    """Describes a network from elsewhere, or a new one. Our own checkpoints need none of it."""

    model: str | None = option(
        "The architecture: unet, segnet, segnet-basic, any other of segmentation-models-pytorch (fpn, "
        "deeplabv3plus, ...) or of torchvision (fcn_resnet50, ...).",
        None,
    )
    encoder: str | None = option(
        "The encoder of an smp architecture, such as resnet34. Default: tu-resnet18.", None
    )
    in_channels: int | None = option("The channels that the network takes, where they cannot be seen.", None)
    model_factory: str | None = option(
        "package.module:function or file.py:function, which returns your network. It is imported from "
        "the current folder or the Python path, and run.",
        None,
    )
    weights_key: str | None = option(
        "Where the weights are in a file that holds several sets, such as model_ema.", None
    )
    normalization: str | None = option(
        "How pixels are scaled for the network: imagenet, unit (0 to 1), none (raw values) or per-image.",
        None,
    )
    mean: tuple[float, ...] | float | None = option(
        "The mean to subtract after dividing by --max-value: one number, or one for each channel.", None
    )
    std: tuple[float, ...] | float | None = option("The standard deviation to divide by, like --mean.", None)
    max_value: float | None = option(
        "What pixels are first divided by. Default: 255 for 8-bit and 65535 for 16-bit images; 1 for others, "
        "and where --mean is above 1 or --std above 10.",
        None,
    )
    bgr: bool | None = option(
        "The network takes blue, green, red, as OpenCV reads them. --mean and --std are in that order too.",
        None,
    )
    resize: tuple[int, ...] | None = option(
        "Resize each image for the network, to this side or one for each axis, height first. Results have "
        "the image's own size. 0 turns a checkpoint's off.",
        None,
    )
    add_dropout: float | None = option(
        "Add dropout at this rate, such as 0.2, to a network that was trained without it.", None
    )
    dropout_at: tuple[str, ...] = option(
        "The dotted name of a layer that --add-dropout follows, in place of the default sites. Repeatable.",
        (),
    )
    dropout_kind: str = option("What --add-dropout drops: element (single values) or channel.", "element")

    def _check(self) -> None:
        object.__setattr__(self, "resize", checked_resize(self.resize))
        if not isinstance(self.bgr, bool | None):
            raise InputError(f"bgr must be True, False or None; got {self.bgr!r:.60}")
        if self.model_factory and (self.model or self.encoder):
            raise InputError("give either --model-factory or --model and --encoder, not both")
        if self.in_channels is not None and self.in_channels < 1:
            raise InputError(f"--in-channels must be at least 1; got {self.in_channels}")
        if self.add_dropout is not None and not 0 <= self.add_dropout < 1:
            raise InputError(f"--add-dropout must be at least 0 and below 1; got {self.add_dropout}")
        if self.dropout_kind not in ("element", "channel"):
            raise InputError(f"--dropout-kind must be element or channel, not {self.dropout_kind!r}")
        if self.add_dropout is None and (self.dropout_at or self.dropout_kind != "element"):
            raise InputError("--dropout-at and --dropout-kind need a rate: add --add-dropout 0.2")
        if self.normalization and (self.mean is not None or self.std is not None):
            raise InputError("give either --normalization or --mean and --std, not both")


@dataclass(frozen=True, kw_only=True)
class CheckpointOptions(NetworkOptions):
    checkpoint: tuple[Path, ...] = option(
        "The weights: our model.safetensors, a state dict, a Lightning .ckpt, a safetensors file, an "
        "smp save_pretrained folder or an ONNX model. Repeat it for an ensemble.",
        (),
    )
