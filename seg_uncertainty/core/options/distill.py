"""The settings of `distill`."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from seg_uncertainty.core.limits import MAX_RESIZE
from seg_uncertainty.core.options.data import ImageOptions
from seg_uncertainty.core.options.model import CheckpointOptions
from seg_uncertainty.core.options.option import option
from seg_uncertainty.core.options.sampling import SomeSampling, as_in_sampling, whole_number

MAX_CROPS = 10_000
MAX_STEPS = 10_000_000


@dataclass(frozen=True, kw_only=True)
class DistillOptions(SomeSampling, CheckpointOptions, ImageOptions):
    out: Path = option("The checkpoint to write, such as distilled.safetensors. It must not exist.")
    classes: str | None = option("The classes, as for predict. Needed unless a checkpoint names them.", None)
    ignore: int | None = option("The void label, as for predict.", None)
    tile: tuple[int, ...] = option(
        "The side of the crops that are sampled, or one for each axis. Default: 512, or 64 for a 3D "
        "network; with --resize, the whole image.",
        (),
    )
    crops: int | None = option(
        "How many crops the head learns from. Default: 32 million pixels, or fewer if the images are few.",
        None,
    )
    samples: int = option("The passes for each crop, counted for each ensemble member and flip.", 10)
    steps: int | None = option("The steps of the fit. Default: 300 to 4,000, by the pixels.", None)
    one_pass: bool = option(
        "Learn only how an ensemble's members or the flips disagree, with no dropout.", False
    )
    flips: bool | Literal["none", "horizontal", "all"] = as_in_sampling("flips")
    precision: Literal["fp32", "bf16", "fp16"] = as_in_sampling("precision")
    memory_budget: str | None = as_in_sampling("memory_budget")

    def _check(self) -> None:
        for side in self.tile:
            whole_number("tile", side, 1, MAX_RESIZE)
        for name, most in (("crops", MAX_CROPS), ("steps", MAX_STEPS)):
            if getattr(self, name) is not None:
                whole_number(name, getattr(self, name), 1, most)
