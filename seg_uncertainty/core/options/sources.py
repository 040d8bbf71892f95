"""Where predictions come from: a PyTorch network, an ONNX model, or another program's saved outputs."""

import os
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, ClassVar, Literal, Self, TypeVar

from pydantic import field_validator, model_validator

from seg_uncertainty.core.classes import ClassTable
from seg_uncertainty.core.errors import InputError
from seg_uncertainty.core.limits import AUTO_TILE_PIXELS, MAX_RESIZE
from seg_uncertainty.core.options.base import Options, flag_of, option, same_as
from seg_uncertainty.core.options.data import ClassMapOptions
from seg_uncertainty.core.options.sampling import (
    Backend,
    DeviceOptions,
    FlipOptions,
    OutputKeyOptions,
    OutputKind,
    OutputOptions,
    SamplingOptions,
    whole_number,
)
from seg_uncertainty.core.options.values import (
    Converted,
    Files,
    Integers,
    Names,
    OptionalFile,
    OptionalIntegers,
    OptionalNumbers,
    PathLike,
)
from seg_uncertainty.core.resize_rule import Resize, ResizeRule

if TYPE_CHECKING:
    from pathlib import Path

    from torch import nn

    from seg_uncertainty.checkpoints.checkpoint import Checkpoint

    Model = Converted[str | nn.Module | None, Any]
    Factory = Converted[str | None, Any]
    Checkpoints = Converted[PathLike | Sequence[PathLike] | Checkpoint, tuple[Path, ...]]
    NetworkOrFiles = Converted[PathLike | Sequence[PathLike] | Checkpoint | nn.Module, tuple[Path, ...]]
else:
    Model = str | Any
    Factory = str | Callable[[], Any] | None
    Checkpoints = NetworkOrFiles = Files

Axes = Literal["auto", "kyx", "yxk", "kxy", "xyk", "kzyx", "zyxk", "kxyz", "xyzk"]
ONE_CHECKPOINT_HELP = (
    "The weights: our model.safetensors, a state dict, a Lightning .ckpt, a safetensors file, or a "
    "model of smp or Transformers, as a save_pretrained folder or a Hugging Face hub name."
)


def checked_resize(resize: int | Sequence[int] | ResizeRule | None) -> Resize | None:
    """Sides as a tuple, which is empty for 0."""
    if resize is None or isinstance(resize, ResizeRule):
        return resize
    sides = tuple(resize) if isinstance(resize, Sequence) else (resize,)
    if len(sides) > 3:
        raise InputError(f"resize takes one side, or one for each axis; got {len(sides)}")
    return () if sides == (0,) else tuple(whole_number("resize", side, 1, MAX_RESIZE) for side in sides)


class OverlapOptions(Options):
    """For the commands that can take overlapping classes. The others refuse such a network."""

    multilabel: bool = option(
        "The classes may overlap: each has an output of its own, with a sigmoid, and results of its own. "
        "A checkpoint that was trained with this flag remembers it.",
        default=False,
        identity=False,
    )

    def as_flagged(self, classes: ClassTable) -> ClassTable:
        """The classes of a source that cannot say whether they overlap."""
        if classes.overlap and not self.multilabel:
            raise InputError(
                "--classes lists regions that overlap; add --multilabel, or give a table with one class for "
                "each value in the masks"
            )
        return classes.overlapping(self.multilabel)


def asks_overlap(options: Options) -> bool:
    return options.group(OverlapOptions).multilabel


class InputOptions(OutputKeyOptions):
    """How a network is fed. A run's identity holds what these come to, together with the checkpoint's own."""

    in_channels: int | None = option(
        "The number of channels that the network takes, if that cannot be read from the network.",
        default=None,
        ge=1,
        identity=False,
    )
    normalization: str | None = option(
        "How pixels are scaled for the network: imagenet, unit (0 to 1), none (raw values) or per-image.",
        default=None,
        identity=False,
    )
    mean: OptionalNumbers = option(
        "The mean to subtract after dividing by --max-value: one number, or one for each channel.",
        default=None,
        identity=False,
    )
    std: OptionalNumbers = option(
        "The standard deviation to divide by, like --mean.", default=None, identity=False
    )
    max_value: float | None = option(
        "What pixels are first divided by. Default: 255 for 8-bit and 65535 for 16-bit images; 1 for others, "
        "and where --mean is above 1 or --std above 10.",
        default=None,
        identity=False,
    )
    bgr: bool | None = option(
        "The network takes blue, green, red, as OpenCV reads them. --mean and --std are in that order too.",
        default=None,
        identity=False,
    )
    resize: OptionalIntegers = option(
        "Resize each image for the network, to this side or one for each axis, height first. Results have "
        "the image's own size. 0 turns off the resizing that a checkpoint asks for.",
        default=None,
        identity=False,
    )

    _check_resize = field_validator("resize")(checked_resize)

    @model_validator(mode="after")
    def _one_normalization(self) -> Self:
        if self.normalization and (self.mean is not None or self.std is not None):
            raise InputError("give either --normalization or --mean and --std, not both")
        return self


class ArchitectureOptions(Options):
    """Describes a network from elsewhere, or a new one. Our own checkpoints need none of it."""

    model: Model = option(
        "The architecture: unet, segnet, segnet-basic, any other of segmentation-models-pytorch (fpn, "
        "deeplabv3plus, ...) or of torchvision (fcn_resnet50, ...).",
        default=None,
    )
    encoder: str | None = option(
        "The encoder of an smp architecture, such as resnet34. Default: tu-resnet18.", default=None
    )
    model_factory: Factory = option(
        "package.module:function or file.py:function, which returns your network. It is imported from "
        "the current folder or the Python path, and run.",
        default=None,
    )
    weights_key: str | None = option(
        "Where the weights are in a file that holds several sets, such as model_ema.", default=None
    )

    @model_validator(mode="after")
    def _one_architecture(self) -> Self:
        if self.model_factory and (self.model or self.encoder):
            raise InputError("give either --model-factory or --model and --encoder, not both")
        return self


class DropoutOptions(Options):
    add_dropout: float | None = option(
        "Add dropout at this rate, such as 0.2, to a network that was trained without it.",
        default=None,
        ge=0,
        lt=1,
    )
    dropout_at: Names = option(
        "The dotted name of a layer that --add-dropout follows, in place of the default sites. Repeatable.",
        default=(),
    )
    dropout_kind: Literal["element", "channel"] = option(
        "Whether --add-dropout drops single values or whole channels.", default="element"
    )

    @model_validator(mode="after")
    def _sites_need_a_rate(self) -> Self:
        if self.add_dropout is None and (self.dropout_at or self.dropout_kind != "element"):
            raise InputError("--dropout-at and --dropout-kind need a rate: add --add-dropout 0.2")
        return self


class NetworkOptions(DropoutOptions, InputOptions, ArchitectureOptions):
    """All that it takes to build a PyTorch network and feed it."""


class CheckpointOptions(Options):
    checkpoint: Checkpoints = option(
        "The weights: our model.safetensors, a state dict, a Lightning .ckpt, a safetensors file, an "
        "ONNX, torch.export or TorchScript file, or a model of smp or Transformers, as a save_pretrained "
        "folder or a Hugging Face hub name. Repeat it for an ensemble.",
        default=(),
        identity=False,
    )


class TrustOptions(Options):
    trust_code: bool = option(
        "Load a torch.export (.pt2) or TorchScript file as --checkpoint. Such a file can run any code, so "
        "give this only if you trust where it came from.",
        default=False,
        identity=False,
    )


class TileOptions(Options):
    tile: Integers = option(
        "Run in tiles of this side, or one side for each axis. Default: only images of more than "
        f"{AUTO_TILE_PIXELS:,} pixels are tiled, and smaller ones if there are very many classes.",
        default=(),
    )
    overlap: Integers = option(
        "The pixels that neighbouring tiles share. Default: an eighth of the tile.", default=()
    )


class AnySource(OverlapOptions, ClassMapOptions, TileOptions, DeviceOptions):
    """What every kind of source takes. `lacks` says why the options of other kinds do not apply."""

    backend: Backend = same_as(SamplingOptions, "backend")

    lacks: ClassVar[str] = "a network is no saved output"


class Network(AnySource, SamplingOptions, NetworkOptions, CheckpointOptions):
    """A PyTorch network, or an ensemble."""


class Onnx(AnySource, FlipOptions, OutputOptions, InputOptions, TrustOptions, CheckpointOptions):
    """An ONNX model or a program, or an ensemble."""

    lacks = (
        "a program or an ONNX model holds its own network and runs once, with a variance only from --flips "
        "or more files"
    )


class Probabilities(AnySource):
    """Another program's saved probabilities or logits."""

    probabilities: Files = option(
        "In place of a network, a folder of its saved probabilities or logits, named as the images: .npy, "
        ".npz, TIFF, NIfTI, or grey pictures. Repeat it for folds or samples.",
        default=(),
        identity=False,
    )
    axes: Axes = option(
        "The order of the axes in --probabilities, where their sizes do not show it. k is the classes, y and "
        "x are a picture's rows and columns, and x, y, z are a NIfTI's axes. nnU-Net writes kzyx.",
        default="auto",
    )
    output: OutputKind = same_as(OutputOptions, "output")
    probability_max: float | None = option(
        "The value that means certainty in --probabilities of one channel, such as 100 for per cent. "
        "Default: what the files declare or show.",
        default=None,
        gt=0,
    )

    lacks = "--probabilities runs no network"

    @model_validator(mode="after")
    def _describes_folders(self) -> Self:
        if self.axes != "auto" and not self.probabilities:
            raise InputError("--axes describes the files of --probabilities; leave it out")
        if self.probability_max and self.output == "logits":
            raise InputError("--probability-max is for probabilities; leave it out, or --output logits")
        if len({os.path.realpath(root) for root in self.probabilities}) < len(self.probabilities):
            raise InputError("--probabilities names one folder twice; each must be another fold or sample")
        return self


class Labels(AnySource):
    """Another program's saved labels."""

    labels: OptionalFile = option(
        "In place of a network, a folder of its labels, in any form that masks may have.",
        default=None,
        identity=False,
    )

    lacks = "--labels runs no network"


Kind = TypeVar("Kind", bound=AnySource)


class SourceOptions(Labels, Probabilities, TrustOptions, Network):
    """The options of all kinds of source, of which a command is given one."""

    def source(self, kind: type[Kind]) -> Kind:
        """The options of one kind. Those that only other kinds take are refused."""
        others = [name for name in SourceOptions.model_fields if name not in kind.model_fields]
        if flags := [flag_of(name) for name in others if self.changed(name)]:
            raise InputError(f"{kind.lacks}, so leave out {', '.join(flags)}")
        return self.group(kind)

    @model_validator(mode="after")
    def _one_source(self) -> Self:
        given = [flag_of(name) for name in ("checkpoint", "probabilities", "labels") if getattr(self, name)]
        is_saved = self.probabilities or self.labels
        if is_saved and not all(isinstance(each, str | None) for each in (self.model, self.model_factory)):
            given.insert(0, "model=")
        if len(given) > 1:
            raise InputError(f"give one source of predictions, not {' and '.join(given)}")
        if is_saved:
            self.source(Probabilities if self.probabilities else Labels)
        return self
