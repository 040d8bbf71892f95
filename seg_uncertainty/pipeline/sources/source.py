"""What a command needs to know of the source of its predictions."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from seg_uncertainty.calibration.calibration import AnyCalibration
from seg_uncertainty.checkpoints.checkpoint import Checkpoint
from seg_uncertainty.core.classes import ClassTable
from seg_uncertainty.core.errors import InputError
from seg_uncertainty.core.input_spec import InputSpec
from seg_uncertainty.core.normalization import PRESETS
from seg_uncertainty.core.options.run import RunOptions
from seg_uncertainty.data.classes import read_classes
from seg_uncertainty.data.saved.inputs import SavedOutputs
from seg_uncertainty.inference.predictor import Predictor


@dataclass(frozen=True)
class Source:
    """A predictor, and how files are fed to it and its labels read.

    `identity` is all that decides its maps, apart from the images. Files count by SHA-256, not by path.
    `code` is a checksum of the user's code.
    With `saved`, the predictor is fed those in place of the images. With `labels_only` they are one-hot.
    `pixel_bytes` gives the memory for a pixel, after the first prediction. A source without it is never
    run in forked workers.
    """

    predictor: Predictor
    classes: ClassTable
    ignore: int | None
    spec: InputSpec
    identity: dict[str, Any]
    code: str | None = None
    tile: tuple[int, ...] = ()  # in place of --tile, for a network of fixed size
    device: torch.device | None = None  # where the network runs, if torch does not run it
    sampled: bool = True  # whether --samples and --one-pass apply
    saved: SavedOutputs | None = None
    labels_only: bool = False
    calibration: AnyCalibration | None = None  # one that its file holds; --calibration takes its place
    trained_on: frozenset[str] = frozenset()  # the `content_ids` of the images known to have trained it
    assumed_for: nn.Module | None = None  # the network, if its normalisation is only assumed
    members: Sequence[Checkpoint] = ()  # the PyTorch networks, before any class map
    pixel_bytes: Callable[[], float] | None = None


def given_source(predictor: Predictor, options: RunOptions, asked: InputSpec) -> Source:
    """For a predictor that is already made. The options say what a checkpoint would."""
    if options.classes is None:
        raise InputError(f"a {type(predictor).__name__} does not name its classes; give classes=")
    classes, void = read_classes(options.classes, ignore=options.ignore)
    classes = options.as_flagged(classes)
    spec = asked.over(InputSpec(normalization=PRESETS["unit"]))
    return Source(predictor, classes, void, spec, {"predictor": type(predictor).__qualname__})
