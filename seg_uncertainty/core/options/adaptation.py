"""The options of adapting a network to images that have no masks."""

from typing import Annotated, Self

from pydantic import model_validator

from seg_uncertainty.core.errors import InputError
from seg_uncertainty.core.options.base import flag_of, option, same_as
from seg_uncertainty.core.options.data import (
    ClassMapOptions,
    ImageOptions,
    MaskFormatOptions,
    OpinionOptions,
)
from seg_uncertainty.core.options.results import FolderOptions
from seg_uncertainty.core.options.run import GivenCalibration
from seg_uncertainty.core.options.sampling import DeviceOptions, OutputOptions
from seg_uncertainty.core.options.sources import ONE_CHECKPOINT_HELP, Checkpoints, NetworkOptions, TileOptions
from seg_uncertainty.core.options.training import MAX_SEED, MAX_STEPS, AugmentOptions, TrainOptions
from seg_uncertainty.core.options.values import OptionalFile


class AdaptOptions(
    MaskFormatOptions,
    AugmentOptions,
    OpinionOptions,
    TileOptions,
    DeviceOptions,
    OutputOptions,
    NetworkOptions,
    ClassMapOptions,
    FolderOptions,
    ImageOptions,
):
    checkpoint: Checkpoints = option(ONE_CHECKPOINT_HELP, default=(), identity=False)
    answers: OptionalFile = option(
        "Answers to the questions of `ask` about these images. They teach the second opinion. Without "
        "--val-images or --val-answers, a third of them is kept back to score both networks.",
        default=None,
        identity=False,
    )
    calibration: GivenCalibration = option(
        "A file from `calibrate --second-opinion`, whose second opinion then makes the suggestions.",
        default=None,
        identity=False,
    )
    reference_images: OptionalFile = option(
        "The old training images. Up to half of the crops then come from them, so that the network forgets "
        "less.",
        default=None,
        identity=False,
    )
    reference_masks: OptionalFile = option("Their masks.", default=None, identity=False)
    val_images: OptionalFile = option(
        "Images with masks, to score both networks on. They are kept out of training.",
        default=None,
        identity=False,
    )
    val_masks: OptionalFile = option("Their masks.", default=None, identity=False)
    val_answers: OptionalFile = option(
        "Answers about --images to score both networks on. They teach nothing, so they can be added to a "
        "finished run.",
        default=None,
        identity=False,
    )
    steps: int = option("The number of optimiser steps.", default=250, ge=1, le=MAX_STEPS)
    batch_size: int = option("The crops in one step.", default=4, ge=1, le=2**16)
    learning_rate: float = option("The peak rate.", default=5e-4, gt=0, le=10**12)
    # Milder than in `train`, because the images are already those that the network will meet.
    scale: Annotated[tuple[float, float], same_as(AugmentOptions, "scale")] = (0.85, 1.2)
    brightness: Annotated[float, same_as(AugmentOptions, "brightness")] = 0.1
    freeze_batch_norm: bool | None = same_as(TrainOptions, "freeze_batch_norm")
    workers: int | None = same_as(TrainOptions, "workers")
    seed: int = option("Fixes the crops and every other draw.", default=0, ge=0, le=MAX_SEED)

    @model_validator(mode="after")
    def _fit_together(self) -> Self:
        if len(self.checkpoint) > 1:
            raise InputError("adapt takes one --checkpoint; adapt each member of an ensemble by itself")
        if self.answers and self.calibration:
            raise InputError(
                "--answers and --calibration are two teachers; leave out one, or give the answers as "
                "--val-answers to score on them"
            )
        if self.val_answers and self.val_images:
            raise InputError("give either --val-images or --val-answers to score on, not both")
        for pair in (("reference_images", "reference_masks"), ("val_images", "val_masks")):
            if self.changed(pair[0]) != self.changed(pair[1]):
                raise InputError(f"give {' and '.join(map(flag_of, pair))} together")
        return self
