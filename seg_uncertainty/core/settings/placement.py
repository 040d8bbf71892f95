"""The settings of `place-dropout`."""

from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any, Literal

from seg_uncertainty.core.errors import InputError
from seg_uncertainty.core.limits import MAX_RESIZE
from seg_uncertainty.core.settings.data import MaskSettings
from seg_uncertainty.core.settings.model import NetworkSettings
from seg_uncertainty.core.settings.option import option
from seg_uncertainty.core.settings.sampling import SamplingOptions, whole_number

_SAMPLING = {field.name: field for field in fields(SamplingOptions)}


def _as_in_sampling(name: str) -> Any:
    return option(_SAMPLING[name].metadata["help"], _SAMPLING[name].default)


@dataclass(frozen=True, kw_only=True)
class PlacementSettings(NetworkSettings, MaskSettings):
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
    seed: int = option("Fixes the crops and the draws.", 0)
    device: str = _as_in_sampling("device")
    output: Literal["auto", "logits", "probabilities"] = _as_in_sampling("output")
    size_multiple: int = _as_in_sampling("size_multiple")
    plan: bool = _as_in_sampling("plan")

    def _check(self) -> None:
        if self.masks is None:
            raise InputError("placing dropout needs masks; add --masks DIR")
        for side in self.tile:
            whole_number("tile", side, 1, MAX_RESIZE)
        self.sampling()

    def sampling(self) -> SamplingOptions:
        return SamplingOptions(**{name: value for name, value in vars(self).items() if name in _SAMPLING})
