"""The settings of `place-dropout`."""

from dataclasses import dataclass
from pathlib import Path

from seg_uncertainty.core.errors import InputError
from seg_uncertainty.core.limits import MAX_RESIZE
from seg_uncertainty.core.options.data import MaskOptions
from seg_uncertainty.core.options.model import NetworkOptions
from seg_uncertainty.core.options.option import option
from seg_uncertainty.core.options.sampling import SomeSampling, whole_number


@dataclass(frozen=True, kw_only=True)
class PlacementOptions(SomeSampling, NetworkOptions, MaskOptions):
    checkpoint: Path | None = option(
        "The weights: our model.safetensors, a state dict, a Lightning .ckpt, a safetensors file or an "
        "smp save_pretrained folder.",
        None,
    )
    out: Path = option("The checkpoint to write, such as placed.safetensors. It must not exist.")
    tile: tuple[int, ...] = option(
        "The side of the crops that are tried, or one for each axis. Default: 224, or 64 for a 3D network; "
        "with --resize, the whole image.",
        (),
    )

    def _check(self) -> None:
        if self.masks is None:
            raise InputError("placing dropout needs masks; add --masks DIR")
        for side in self.tile:
            whole_number("tile", side, 1, MAX_RESIZE)
