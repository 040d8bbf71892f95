"""Saving a network with all that is needed to use it, and loading ours and other people's."""

import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor, nn

from seg_uncertainty.checkpoints.file import HEAD_PREFIX, CheckpointFile
from seg_uncertainty.checkpoints.foreign import channels_and_classes
from seg_uncertainty.checkpoints.record import Record, checked_orientation, optional_integer
from seg_uncertainty.checkpoints.tensors import write_tensors
from seg_uncertainty.core.classes import ClassTable
from seg_uncertainty.core.console import note
from seg_uncertainty.core.errors import InputError, ModelError, warn
from seg_uncertainty.core.normalization import Normalization, match_channels
from seg_uncertainty.core.options.sources import NetworkOptions, asks_multilabel
from seg_uncertainty.core.resizing import resize_images, sides_for
from seg_uncertainty.core.resolution import checked_mpp
from seg_uncertainty.models import methods
from seg_uncertainty.models.blueprint import Blueprint
from seg_uncertainty.models.distilled import head_of
from seg_uncertainty.models.inspection import spatial_dims, uncompiled, unwrap
from seg_uncertainty.models.multilabel import is_multilabel, mark_multilabel

Classes = int | Iterable[str] | Mapping[int, str]
Scaling = Normalization | str | Mapping[str, Any] | Sequence[Any]


@dataclass(frozen=True, kw_only=True, eq=False)
class Checkpoint:
    """A trained network, and how to feed it and read it.

    Attributes:
        model: The network, in eval mode.
        classes: The class names in the order of the network's channels; `classes.ids` has their mask values.
        ignore_index: The mask value of void pixels, or None.
        normalization: How `preprocess` scales pixels. It can be handed to `save_checkpoint`.
        in_channels: The channels that the network takes; None where that is not known.
        resize: The side of each axis that images are resized to, or None.
        output_key: Which of the network's outputs is the segmentation, for `EpistemicEvaluator`; or None.
        orientation: The axis codes of its training scans, such as `("RAS",)`, where they are known.
        mpp: The µm per pixel that it was trained at, and that the commands read slides at; or None.

    >>> su.load_checkpoint("run").preprocess(torch.zeros(16, 24, 3).byte().numpy()).shape
    torch.Size([1, 3, 16, 24])
    """

    model: nn.Module = field(repr=False)
    classes: ClassTable
    ignore_index: int | None
    normalization: Normalization
    in_channels: int | None
    resize: tuple[int, ...] | None = None
    output_key: int | str | None = None
    orientation: tuple[str, ...] = ()
    mpp: float | None = None
    _sha256: str | None = field(default=None, repr=False)

    @property
    def bgr(self) -> bool:
        """Whether `preprocess` puts blue first."""
        return self.normalization.bgr

    def preprocess(self, array: ArrayLike, *, resize: bool = True) -> Tensor:
        """One image `(*spatial, C)` or `(*spatial)`, in its file's dtype, to float32 `(1, C, *spatial)`.

        Colour is RGB. Pixels that are not finite become 0, the normalised mean. For maps at the image's
        own size, give `resize=False` here, and this checkpoint's `resize` to `EpistemicEvaluator`.
        """
        pixels, dims = np.asarray(array), spatial_dims(self.model)
        if pixels.ndim not in (dims, dims + 1) or not pixels.size or pixels.dtype.kind not in "biuf":
            raise InputError(
                f"preprocess takes one {dims}D image of numbers, with any channels last; "
                f"got shape {pixels.shape} and dtype {pixels.dtype}"
            )
        if pixels.ndim == dims:
            pixels = pixels[..., None]
        if self.in_channels is not None:
            pixels = match_channels(pixels, self.in_channels, f"the array of shape {np.shape(array)}")
        valid = np.isfinite(pixels).all(axis=-1) if pixels.dtype.kind == "f" else None
        scaled = self.normalization.apply(pixels, valid)
        image = torch.from_numpy(np.ascontiguousarray(np.moveaxis(scaled, -1, 0)))[None]
        return resize_images(image, self.resize) if resize and self.resize else image


def save_checkpoint(
    model: nn.Module,
    path: str | os.PathLike[str],
    *,
    classes: Classes,
    normalization: Scaling,
    ignore_index: int | None = None,
    bgr: bool | None = None,
    resize: int | Sequence[int] | None = None,
    output_key: int | str | None = None,
    orientation: str | Sequence[str] | None = None,
    mpp: float | None = None,
) -> None:
    """Write one safetensors file, atomically, with the weights and all that is needed to use them.

    Our networks, and unaltered smp and torchvision ones, load again from the file alone. Any other loads
    with `load_checkpoint(path, model=...)`. Added dropout, Bayesian layers and a distilled head are
    recorded either way.

    Args:
        model: The network. It is not changed.
        path: The file to write.
        classes: The names in channel order, a mapping from mask values to names, or a count.
        normalization: How training scaled pixels: `"imagenet"`, `"unit"`, `"none"`, `"per-image"`, a
            `(mean, std)` pair, or a mapping of `mean`, `std` and `max_value`. Without `max_value` they apply
            to pixels scaled to 0..1, unless a mean is above 1 or a std above 10: then to the raw values.
        ignore_index: The mask value of void pixels.
        bgr: Whether the network takes blue, green, red. The mean and std are then in that order.
        resize: The side that training resized images to, or one for each axis.
        output_key: The index or name of the segmentation, where the network returns several outputs.
        orientation: The axis codes of the training scans, such as `"RAS"`. Others then get a warning.
        mpp: The µm per pixel of the training images. The commands then read slides at it.

    >>> su.save_checkpoint(network, "mine.safetensors", classes=["sky", "road"], normalization="unit")
    >>> su.load_checkpoint("mine.safetensors", model=network).classes.names
    ('sky', 'road')
    """
    if not isinstance(model, nn.Module):
        raise ModelError(f"save_checkpoint takes one torch.nn.Module, not a {type(model).__name__}")
    model = unwrap(model)
    table, scaling = ClassTable.of(classes), read_scaling(normalization)
    table = table.overlapping() if is_multilabel(model) else table
    given = _feeding(bgr, resize, output_key)
    scaling = scaling if bgr is None else replace(scaling, bgr=bgr)
    channels, count = channels_and_classes(model, None, given.output_key)
    if count is not None:  # only then are the channels more than a guess
        if count != len(table):
            raise InputError(f"the network predicts {count} classes, but {len(table)} were given")
        check_channels(scaling, channels)
    record = Record(
        blueprint=Blueprint.of(model),
        classes=table,
        normalization=scaling,
        ignore_index=optional_integer(ignore_index, "ignore_index"),
        in_channels=channels,
        resize=sides_for(given.resize, spatial_dims(model)) if given.resize else None,
        output_key=given.output_key,
        orientation=checked_orientation(orientation),
        mpp=checked_mpp(mpp) or None,
    )
    write_network(model, record, Path(os.path.expanduser(path)))


def write_network(model: nn.Module, record: Record, path: Path) -> None:
    state = {uncompiled(key): value for key, value in methods.call(model, "state_dict").items()}
    if head := head_of(model):
        state |= head.state_dict(prefix=HEAD_PREFIX)
        record = replace(record, distilled=head.record)
    write_tensors(path, state, record.to_metadata())


def load_checkpoint(
    path: str | os.PathLike[str],
    model: nn.Module | None = None,
    *,
    classes: Classes | None = None,
    normalization: Scaling | None = None,
    ignore_index: int | None = None,
    bgr: bool | None = None,
    resize: int | Sequence[int] | None = None,
    output_key: int | str | None = None,
    weights_key: str | None = None,
) -> Checkpoint:
    """Load a checkpoint. This never runs code from the file, and never downloads.

    Args:
        path: A file of ours, a state dict, a Lightning `.ckpt`, a safetensors file, or the folder of a
            training run or of smp's `save_pretrained`.
        model: A network to fill in place, where the file cannot build its own. One that we build is on
            the CPU; this one stays on its device.
        classes, normalization, ignore_index: As for `save_checkpoint`. They replace what the file stores.
            Other programs' files store none: their classes are numbered, and a warning says which
            normalisation is assumed.
        bgr, resize, output_key: Likewise. A `resize` of 0 turns the file's off.
        weights_key: Where the weights are in a file that holds several sets, such as `"model_ema"`.

    >>> su.load_checkpoint("run").classes.names
    ('sky', 'road')
    """
    file = CheckpointFile.read(path, weights_key)
    table = None if classes is None else ClassTable.of(classes)
    scaling = None if normalization is None else read_scaling(normalization)
    ignore_index, given = optional_integer(ignore_index, "ignore_index"), _feeding(bgr, resize, output_key)
    checkpoint = assemble(file, model, table, scaling, ignore_index, given)
    if scaling is None and file.preprocessing[0] is None:
        message = f"{file.path} stores no normalisation, so preprocess assumes {checkpoint.normalization}"
        warn(f"{message}; give normalization= to set it")
    return checkpoint


def assemble(
    file: CheckpointFile,
    model: nn.Module | None,
    classes: ClassTable | None,
    normalization: Normalization | None,
    ignore_index: int | None,
    given: NetworkOptions,
) -> Checkpoint:
    """What the caller gives wins over what the file stores, and that over what is assumed."""
    network, record = file.network(model), file.record
    key = record.output_key if record and given.output_key is None else given.output_key
    resize = record.resize if record and given.resize is None else given.resize
    ignore_index = record.ignore_index if record and ignore_index is None else ignore_index
    channels, count = channels_and_classes(unwrap(network), given.in_channels, key)
    scaling = normalization or file.preprocessing[0] or file.assumed_normalization(network, channels)
    stored_bgr = scaling.bgr or bool(record and record.normalization.bgr)
    scaling = replace(scaling, bgr=stored_bgr if given.bgr is None else given.bgr)
    if normalization or given.bgr or not record:
        check_channels(scaling, channels)
    if normalization is None and resize is None and (size := file.preprocessing[1]):
        note(
            f"{file.path}: its preprocessor resizes images; to do the same, add --resize {size[0]} {size[1]}"
        )
    classes = file.classes(
        count, classes, ignore_index, asks_multilabel(given) or (not record and is_multilabel(network))
    )
    mark_multilabel(network, classes.multilabel)
    return Checkpoint(
        model=network,
        classes=classes,
        ignore_index=ignore_index,
        normalization=scaling,
        in_channels=channels,
        resize=sides_for(resize, spatial_dims(network)) if resize else None,
        output_key=key,
        orientation=record.orientation if record else (),
        mpp=record.mpp if record else None,
        _sha256=file.sha256,
    )


def _feeding(bgr: bool | None, resize: Any, output_key: int | str | None) -> NetworkOptions:
    """The keywords, checked as their flags are."""
    return NetworkOptions(bgr=bgr, resize=resize, output_key=output_key)


def read_scaling(value: Scaling) -> Normalization:
    """A mean such as 123.675 cannot be that of values between 0 and 1, so it is in pixel units."""
    scaling = Normalization.of(value)
    stated = isinstance(value, Normalization | str) or (isinstance(value, Mapping) and "max_value" in value)
    if not stated and (max(map(abs, scaling.mean)) > 1 or max(scaling.std) > 10):
        return replace(scaling, max_value=1.0)
    return scaling


def check_channels(normalization: Normalization, channels: int | None) -> None:
    count = max(len(normalization.mean), len(normalization.std))
    if channels is not None and count not in (1, channels):
        raise InputError(
            f"the normalisation is for {count} channels, and the network takes {channels}; "
            "give one mean and std, or one for each channel"
        )
    if normalization.bgr and channels in (1, 2):
        raise InputError(f"--bgr is for a network of three channels or more, and this one takes {channels}")
