"""The settings of `predict`, `evaluate` and `calibrate`."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from seg_uncertainty.core.errors import InputError
from seg_uncertainty.core.limits import AUTO_TILE_PIXELS, MAX_SAMPLES
from seg_uncertainty.core.settings.data import ImageSettings, MaskSettings
from seg_uncertainty.core.settings.heatmaps import StyleSettings
from seg_uncertainty.core.settings.model import CheckpointSettings
from seg_uncertainty.core.settings.option import option


@dataclass(frozen=True, kw_only=True)
class SamplingSettings(CheckpointSettings):
    """The arguments of `EpistemicEvaluator`, under the same names."""

    samples: int = option("The passes for each image, counted for each ensemble member and flip.", 20)
    draws: Literal["independent", "stratified"] = option(
        "stratified drops each unit in a share p of the passes, which steadies the mean.", "independent"
    )
    flips: bool | Literal["none", "horizontal", "all"] = option(
        "Also sample the mirrored image; with all, every combination of flipped axes.", False
    )
    seed: int = option("Fixes the draws.", 0)
    tile: tuple[int, ...] = option(
        "Run in tiles of this side, or one side for each axis. Default: only inputs of more than "
        f"{AUTO_TILE_PIXELS:,} pixels are tiled.",
        (),
    )
    overlap: tuple[int, ...] = option("The pixels that neighbouring tiles share. Default: an eighth.", ())
    device: str = option("auto, cpu, cuda or cuda:N.", "auto")
    precision: Literal["fp32", "bf16", "fp16"] = option("The network's arithmetic.", "fp32")
    memory_budget: str | None = option(
        "The memory for activations and scratch, such as 512MiB. Default: a share of what is free.", None
    )
    output: Literal["auto", "logits", "probabilities"] = option("What the network returns.", "auto")
    size_multiple: int = option("Inputs are padded to a multiple of this, and results cropped back.", 32)
    backend: Literal["auto", "einsum", "numba", "triton"] = option("The kernel that reduces samples.", "auto")
    plan: bool = option("Repeat only the part of the network that differs between passes.", True)

    def __post_init__(self) -> None:
        super().__post_init__()
        if not 1 <= self.samples <= MAX_SAMPLES:
            raise InputError(f"--samples must be from 1 to {MAX_SAMPLES}; got {self.samples}")


@dataclass(frozen=True, kw_only=True)
class PredictSettings(StyleSettings, SamplingSettings, ImageSettings):
    classes: str | None = option(
        "A class table or a count of classes. Default: those that the checkpoint names.", None
    )
    ignore: int | None = option("The void label. Default: the checkpoint's.", None)
    out: Path = option("The result folder. Running the same command again resumes it.")
    overwrite: bool = option("Start again, replacing the results that --out holds.", False)
    calibration: Path | None = option(
        "A file from `calibrate`. It adds the error_probability map, label sets and the image score.", None
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.map in ("error_probability", "set_size") and self.calibration is None:
            raise InputError(f"--map {self.map} needs --calibration FILE, which `calibrate` writes")


@dataclass(frozen=True, kw_only=True)
class EvaluateSettings(PredictSettings, MaskSettings):
    """Without `masks` it only predicts."""


@dataclass(frozen=True, kw_only=True)
class CalibrateSettings(SamplingSettings, MaskSettings):
    out: Path = option("The calibration file to write, such as calibration.safetensors.")
    risk: float | None = option(
        "Also fit label sets that are expected to miss at most this share of an image's pixels, such as "
        "0.05. It needs at least 1 / risk images.",
        None,
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.masks is None:
            raise InputError("calibrating needs masks; add --masks DIR")
