"""The settings of `audit`."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from seg_uncertainty.core.errors import InputError
from seg_uncertainty.core.maps import LABEL_DOUBT
from seg_uncertainty.core.options.data import MaskOptions
from seg_uncertainty.core.options.opinion import OpinionOptions
from seg_uncertainty.core.options.option import option, option_of
from seg_uncertainty.core.options.run import EvaluateOptions
from seg_uncertainty.core.options.saved import Axes
from seg_uncertainty.core.options.values import MapName


@dataclass(frozen=True, kw_only=True)
class AuditOptions(OpinionOptions, MaskOptions):
    out: Path = option_of(EvaluateOptions, "out")
    overwrite: bool = option_of(EvaluateOptions, "overwrite")
    probabilities: tuple[Path, ...] = option(
        "In place of the second opinion, a folder of saved probabilities or logits, named as the images. "
        "Each must come from a model that was not trained on that image's mask. Repeat it for more models.",
        (),
    )
    axes: Axes = option_of(EvaluateOptions, "axes")
    output: Literal["auto", "logits", "probabilities"] = option("What --probabilities holds.", "auto")
    compact: bool = option_of(EvaluateOptions, "compact")
    save_probabilities: bool = option_of(EvaluateOptions, "save_probabilities")
    seed: int = option("Fixes the second opinion's fit.", 0)
    device: str = option_of(EvaluateOptions, "device")

    def _check(self) -> None:
        if self.probabilities and self.opinion_model:
            raise InputError("--probabilities takes the second opinion's place, so leave out --opinion-model")
        if not self.probabilities and self.output != "auto":
            raise InputError("--output describes the files of --probabilities; leave it out")
        self.as_evaluation()  # for its checks

    def as_evaluation(self) -> EvaluateOptions:
        """An audit is an evaluation that doubts the masks, and not the model."""
        shown = MapName(LABEL_DOUBT)
        return EvaluateOptions(**vars(self), map=shown, rank_by=shown, keep_maps=(shown,))
