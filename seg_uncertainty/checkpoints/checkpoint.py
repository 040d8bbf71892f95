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
from seg_uncertainty.checkpoints.keys import refuse_outer_scaling
from seg_uncertainty.checkpoints.metadata import Metadata, optional_integer
from seg_uncertainty.checkpoints.tensors import write_tensors
from seg_uncertainty.core.classes import ClassTable
from seg_uncertainty.core.errors import InputError, ModelError, warn
from seg_uncertainty.core.input_spec import InputSpec, OutputKey, checked_orientation
from seg_uncertainty.core.normalization import Normalization, match_channels, usual_normalization
from seg_uncertainty.core.options.sources import checked_resize
from seg_uncertainty.core.pixel_scale import check_pixels
from seg_uncertainty.core.resize_rule import Resize, ResizeRule
from seg_uncertainty.core.resizing import resize_images
from seg_uncertainty.models import methods
from seg_uncertainty.models.blueprint import Blueprint
from seg_uncertainty.models.distilled import head_of
from seg_uncertainty.models.inspection import has_sigmoids, mark_sigmoids, spatial_dims, uncompiled, unwrap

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
        bgr: Whether `preprocess` puts blue first.
        in_channels: The channels that the network takes; None where that is not known.
        resize: The side of each axis that images are resized to, a rule that gives them, or None.
        output_key: Which of the network's outputs is the segmentation, for `EpistemicEvaluator`; or None.
        orientation: The axis codes of its training scans, such as `("RAS",)`, where they are known.
            The commands turn other scans to the first.
        mpp: The µm per pixel that it was trained at, and that the commands read slides at; or None.

    >>> su.load_checkpoint("run").preprocess(torch.zeros(16, 24, 3).byte().numpy()).shape
    torch.Size([1, 3, 16, 24])
    """

    model: nn.Module = field(repr=False)
    classes: ClassTable
    ignore_index: int | None
    spec: InputSpec
    sha256: str | None = field(default=None, repr=False)
    trained_on: frozenset[str] = field(default=frozenset(), repr=False)  # see `Metadata`
    is_assumed: bool = field(default=False, repr=False)  # whether nothing stated the normalisation

    @property
    def normalization(self) -> Normalization:
        return self.spec.scaling

    @property
    def bgr(self) -> bool:
        return self.spec.scaling.bgr

    @property
    def in_channels(self) -> int | None:
        return self.spec.in_channels

    @property
    def resize(self) -> Resize | None:
        resize = self.spec.resize
        return resize.simplified() if isinstance(resize, ResizeRule) else resize or None

    @property
    def output_key(self) -> OutputKey:
        return self.spec.output_key

    @property
    def orientation(self) -> tuple[str, ...]:
        return self.spec.orientation or ()

    @property
    def mpp(self) -> float | None:
        return self.spec.mpp or None

    def preprocess(self, array: ArrayLike, *, resize: bool = True) -> Tensor:
        """One image `(*spatial, C)` or `(*spatial)`, in its file's dtype, to float32 `(1, C, *spatial)`.

        Colour is RGB. Pixels that are not finite become 0, the normalised mean. For maps at the image's
        own size, give `resize=False` here, and this checkpoint's `resize` to `EpistemicEvaluator`.
        """
        pixels = np.asarray(array)
        dims = spatial_dims(self.model)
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
        check_pixels(pixels, valid, self.spec, "the array")
        scaled = self.normalization.apply(pixels, valid)
        image = torch.from_numpy(np.ascontiguousarray(np.moveaxis(scaled, -1, 0)))[None]
        return resize_images(image, self.spec.resize) if resize and self.spec.resize else image


def save_checkpoint(
    model: nn.Module,
    path: str | os.PathLike[str],
    *,
    classes: Classes,
    normalization: Scaling,
    ignore_index: int | None = None,
    bgr: bool | None = None,
    resize: int | Sequence[int] | ResizeRule | None = None,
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
        orientation: The axis codes of the training scans, such as `"RAS"`. The commands turn others to it.
        mpp: The µm per pixel of the training images. The commands then read slides at it.

    >>> su.save_checkpoint(network, "mine.safetensors", classes=["sky", "road"], normalization="unit")
    >>> su.load_checkpoint("mine.safetensors", model=network).classes.names
    ('sky', 'road')
    """
    if not isinstance(model, nn.Module):
        raise ModelError(f"save_checkpoint takes one torch.nn.Module, not a {type(model).__name__}")
    model = unwrap(model)
    table = ClassTable.of(classes)
    table = table.overlapping(has_sigmoids(model))
    spec = InputSpec(
        normalization=read_scaling(normalization),
        bgr=bgr,
        resize=checked_resize(resize),
        output_key=output_key,
        orientation=checked_orientation(orientation),
        mpp=mpp,
    )
    channels, count = channels_and_classes(model, spec)
    if count not in (None, len(table)):
        raise InputError(f"the network predicts {count} classes, but {len(table)} were given")
    spec = _fitted(spec, spatial_dims(model), channels, sure=count is not None)
    ignore_index = optional_integer(ignore_index, "ignore_index")
    checkpoint = Checkpoint(model=model, classes=table, ignore_index=ignore_index, spec=spec)
    write_checkpoint(checkpoint, Path(os.path.expanduser(path)))


def metadata_of(checkpoint: Checkpoint) -> Metadata:
    head = head_of(checkpoint.model)
    return Metadata(
        blueprint=Blueprint.of(checkpoint.model),
        classes=checkpoint.classes,
        ignore_index=checkpoint.ignore_index,
        spec=checkpoint.spec,
        distilled=head.record if head else None,
        trained_on=checkpoint.trained_on,
    )


def write_checkpoint(checkpoint: Checkpoint, path: Path) -> None:
    state = {uncompiled(key): value for key, value in methods.call(checkpoint.model, "state_dict").items()}
    if head := head_of(checkpoint.model):
        state |= head.state_dict(prefix=HEAD_PREFIX)
    write_tensors(path, state, metadata_of(checkpoint).to_entries())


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
            training run or of `save_pretrained` in smp or Transformers.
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
    given = InputSpec(normalization=scaling, bgr=bgr, resize=checked_resize(resize), output_key=output_key)
    checkpoint = assemble(file, model, table, optional_integer(ignore_index, "ignore_index"), given)
    if checkpoint.is_assumed:
        message = f"{file.path} stores no normalisation, so preprocess assumes {checkpoint.normalization}"
        warn(f"{message}; give normalization= to set it")
    return checkpoint


def assemble(
    file: CheckpointFile,
    model: nn.Module | None,
    classes: ClassTable | None,
    ignore_index: int | None,
    asked: InputSpec,
    overlap: bool = False,
) -> Checkpoint:
    """What the caller asks for wins over what the file stores, and that over what is assumed."""
    network = file.network(model)
    if model is None:
        file = file.self_describing()
    stored = file.stored_spec(asked)
    spec = asked.over(stored)
    dims = spatial_dims(network)
    if spec.normalization is None:
        refuse_outer_scaling(file.tensors, unwrap(network), file.path)
    channels, count = channels_and_classes(unwrap(network), replace(spec, in_channels=asked.in_channels))
    if count is None:  # no pass succeeded, so the layers' channels are only a guess
        channels = spec.in_channels or channels
    spec = spec.over(InputSpec(normalization=usual_normalization(channels, dims)))
    spec = _fitted(spec, dims, channels, sure=count is not None or file.metadata is None)
    overlap = overlap or (file.metadata is None and has_sigmoids(network))
    classes, ignore_index = file.classes_and_void(count, classes, ignore_index, overlap)
    mark_sigmoids(network, classes.overlap)
    return Checkpoint(
        model=network,
        classes=classes,
        ignore_index=ignore_index,
        spec=spec,
        sha256=file.sha256,
        trained_on=file.metadata.trained_on if file.metadata else frozenset(),
        is_assumed=is_assumed(file, asked),
    )


def _fitted(spec: InputSpec, dims: int, channels: int | None, *, sure: bool) -> InputSpec:
    """With the network's channels, which the normalisation is held to if they are `sure`."""
    checked = replace(spec, in_channels=channels if sure else None).fitted_to(dims)
    return replace(checked, in_channels=channels)


def is_assumed(file: CheckpointFile, asked: InputSpec) -> bool:
    """Whether neither the caller nor the file states a normalisation."""
    return asked.over(file.stored_spec(asked)).normalization is None


def read_scaling(value: Scaling) -> Normalization:
    """A mean such as 123.675 cannot be that of values between 0 and 1, so it is in pixel units."""
    scaling = Normalization.of(value)
    stated = isinstance(value, Normalization | str) or (isinstance(value, Mapping) and "max_value" in value)
    if not stated and (max(map(abs, scaling.mean)) > 1 or max(scaling.std) > 10):
        return replace(scaling, max_value=1.0)
    return scaling
