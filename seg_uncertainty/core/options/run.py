"""The options of running a source over a folder of images: to map them, to score them or to calibrate."""

from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, Self

from pydantic import model_validator

from seg_uncertainty.core.errors import InputError
from seg_uncertainty.core.maps import BY_DICE
from seg_uncertainty.core.options.base import option, same_as
from seg_uncertainty.core.options.data import ImageOptions, MaskOptions, OpinionOptions
from seg_uncertainty.core.options.results import ResultOptions
from seg_uncertainty.core.options.sources import SourceOptions
from seg_uncertainty.core.options.values import Converted, File, Names, OptionalFile, PathLike
from seg_uncertainty.core.requirements import ESTIMATED, Requirement

if TYPE_CHECKING:
    from seg_uncertainty.calibration.calibration import AnyCalibration

    GivenCalibration = Converted[PathLike | AnyCalibration | None, Path | AnyCalibration | None]
else:
    GivenCalibration = Path | Any


class RunOptions(OpinionOptions, SourceOptions, ImageOptions):
    """A source and the images that it is run on."""


class PredictOptions(ResultOptions, RunOptions):
    calibration: GivenCalibration = option(
        "A file from `calibrate`. It adds error_probability, estimates of quality and any second opinion.",
        default=None,
        identity=False,
    )
    second_opinion: bool = option(
        "Add the disagreement map and the suggestions, from a small classifier that learns from the "
        "network's labels for these images. It needs no masks, and finds many errors that the network is "
        "sure of.",
        default=False,
    )
    answers: OptionalFile = option(
        "Answers to the questions of `ask`. They teach the second opinion, which then gives "
        "error_probability and better suggestions.",
        default=None,
        identity=False,
    )
    require: Names = option(
        "Exit with status 4 unless this holds, such as 'miou>=0.5'; repeat it for more. Without masks, the "
        "estimate must be trusted, and its whole interval must meet the requirement.",
        default=(),
        identity=False,
    )
    mask_position: Literal["auto", "header", "ignore"] = same_as(MaskOptions, "mask_position")

    @property
    def requirements(self) -> list[Requirement]:
        return list(map(Requirement.parse, self.require))

    @property
    def has_masks(self) -> bool:
        return isinstance(self, MaskOptions)

    @model_validator(mode="after")
    def _asks_what_it_can_give(self) -> Self:
        for requirement in self.requirements:
            if not self.has_masks and requirement.figure not in ESTIMATED:
                raise InputError(
                    f"--require {requirement.figure} needs masks; use evaluate, or require one of "
                    f"{', '.join(ESTIMATED)}"
                )
        if self.answers and not self.second_opinion:
            raise InputError("--answers teach the second opinion; add --second-opinion")
        # An exported file may hold a calibration, which shows only once it is read.
        if self.calibration is None and not any(path.suffix.lower() == ".onnx" for path in self.checkpoint):
            self.check_uncalibrated()
        if self.changed("mask_position") and not (self.labels or self.has_masks):
            raise InputError("--mask-position says where --labels or --masks lie; leave it out")
        if self.keep_maps and self.map and self.map not in self.keep_maps:
            raise InputError(f"the overlays show {self.map}, so --keep-maps must include it")
        return self

    def check_uncalibrated(self) -> None:
        """Refuse what needs a calibration."""
        if self.require and not self.has_masks:
            figure = self.requirements[0].figure
            raise InputError(f"--require {figure} needs --calibration FILE, or evaluate with masks")
        for name in (*(() if self.answers else ("error_probability",)), "set_size", "novelty", BY_DICE):
            if name in (self.map, self.rank_by, *self.keep_maps):
                raise InputError(f"{name} needs --calibration FILE, which `calibrate` writes")


class EvaluateOptions(PredictOptions, MaskOptions):
    """As `PredictOptions`, with masks to score against."""


class CalibrateOptions(RunOptions, MaskOptions):
    out: File = option("The calibration file to write, such as calibration.safetensors.", identity=False)
    risk: float | None = option(
        "Also fit label sets that are expected to miss at most this share of an image's pixels, such as "
        "0.05. It needs at least 1 / risk images.",
        default=None,
    )
    second_opinion: bool = option(
        "Also fit a second opinion: a small classifier on the features of a pretrained encoder. It finds "
        "errors that the network is sure of, and adds the novelty map and the suggestions.",
        default=False,
    )
    reference_images: OptionalFile = option(
        "Varied images with masks, for the second opinion to learn from, such as the training set. Default: "
        "those of --images.",
        default=None,
        identity=False,
    )
    reference_masks: OptionalFile = option(
        "Their masks, in the form of --masks.", default=None, identity=False
    )

    @model_validator(mode="after")
    def _asks_what_it_can_fit(self) -> Self:
        if (self.reference_images is None) != (self.reference_masks is None):
            raise InputError("give --reference-images and --reference-masks together")
        if not self.second_opinion and (self.reference_images or self.opinion_model or self.bands):
            raise InputError("the references, --opinion-model and --bands are for --second-opinion; add that")
        if self.labels and not self.second_opinion:
            raise InputError("labels alone show no doubt, so --labels needs --second-opinion; add it")
        if self.labels and self.risk is not None:
            raise InputError("label sets need probabilities, and --labels has none; leave out --risk")
        return self
