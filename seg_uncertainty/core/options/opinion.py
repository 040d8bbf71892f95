"""The settings of the second opinion."""

from dataclasses import dataclass
from pathlib import Path

from seg_uncertainty.core.errors import InputError
from seg_uncertainty.core.options.option import Checked, option


@dataclass(frozen=True, kw_only=True)
class OpinionOptions(Checked):
    opinion_model: str | None = option(
        "The second opinion's encoder: a DINOv2 model's hub name, or its folder. Default: "
        "facebook/dinov2-small, or the one that the calibration names.",
        None,
    )
    bands: tuple[int, ...] = option(
        "One band, or three as red, green and blue, counted from 1, for the overlays and the second opinion. "
        "The network still gets all. Default: the calibration's, or the first.",
        (),
    )

    def _check(self) -> None:
        if len(self.bands) not in (0, 1, 3) or min(self.bands, default=1) < 1:
            raise InputError(f"--bands takes one band or three, counted from 1; got {list(self.bands)}")


@dataclass(frozen=True, kw_only=True)
class ReferenceOptions(OpinionOptions):
    second_opinion: bool = option(
        "Also fit an independent judge of each label, on a pretrained encoder. It finds errors that the "
        "network is sure of, and adds the novelty map and suggested labels.",
        False,
    )
    reference_images: Path | None = option(
        "Varied labelled images for the second opinion to learn from, such as the training set. Default: "
        "those of --images.",
        None,
    )
    reference_masks: Path | None = option("Their masks, in the form of --masks.", None)

    def _check(self) -> None:
        if (self.reference_images is None) != (self.reference_masks is None):
            raise InputError("give --reference-images and --reference-masks together")
        if not self.second_opinion and (self.reference_images or self.opinion_model or self.bands):
            raise InputError("the references, --opinion-model and --bands are for --second-opinion; add that")
