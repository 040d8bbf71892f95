"""The settings of `predict`, `evaluate` and `calibrate`."""

from dataclasses import dataclass
from pathlib import Path

from seg_uncertainty.core.errors import InputError
from seg_uncertainty.core.limits import AUTO_TILE_PIXELS, MAX_SAMPLES
from seg_uncertainty.core.maps import BY_DICE
from seg_uncertainty.core.options.data import ImageOptions, MaskOptions
from seg_uncertainty.core.options.heatmaps import DefaultMap, StorageOptions, StyleOptions
from seg_uncertainty.core.options.model import CheckpointOptions, MultilabelChoice
from seg_uncertainty.core.options.opinion import OpinionOptions, ReferenceOptions
from seg_uncertainty.core.options.option import option
from seg_uncertainty.core.options.sampling import SamplingOptions
from seg_uncertainty.core.options.saved import SavedOptions
from seg_uncertainty.core.requirements import ESTIMATED, Requirement


@dataclass(frozen=True, kw_only=True)
class NetworkSource(SamplingOptions, CheckpointOptions):
    tile: tuple[int, ...] = option(
        "Run in tiles of this side, or one side for each axis. Default: only inputs of more than "
        f"{AUTO_TILE_PIXELS:,} pixels are tiled, and smaller ones of very many classes.",
        (),
    )
    overlap: tuple[int, ...] = option("The pixels that neighbouring tiles share. Default: an eighth.", ())

    def __post_init__(self) -> None:  # ahead of the base's check, whose message does not name the flag
        if not 1 <= self.samples <= MAX_SAMPLES:
            raise InputError(f"--samples must be from 1 to {MAX_SAMPLES}; got {self.samples}")
        super().__post_init__()


@dataclass(frozen=True, kw_only=True)
class PredictOptions(
    StorageOptions,
    StyleOptions,
    OpinionOptions,
    MultilabelChoice,
    NetworkSource,
    SavedOptions,
    ImageOptions,
):
    classes: str | None = option(
        "A class table or a count of classes. Default: the checkpoint's, or those of saved outputs.", None
    )
    ignore: int | None = option("The void label. Default: the checkpoint's.", None)
    out: Path = option("The result folder. Running the same command again resumes it.")
    overwrite: bool = option("Start again, replacing the results that --out holds.", False)
    calibration: Path | None = option(
        "A file from `calibrate`. It adds error_probability, estimates of quality and any second opinion.",
        None,
    )

    background: str | None = option(
        "The class, by name or id, that an image's Dice leaves out. Default: the one named background, or "
        "the first of two.",
        None,
    )
    require: tuple[str, ...] = option(
        "Exit with status 4 unless this holds, such as 'miou>=0.5'; repeat it for more. Without masks it "
        "must hold at the cautious end of a trusted estimate's interval.",
        (),
    )

    @property
    def requirements(self) -> list[Requirement]:
        return list(map(Requirement.parse, self.require))

    @property
    def has_masks(self) -> bool:
        return getattr(self, "masks", None) is not None

    def _check(self) -> None:
        for figure in (requirement.figure for requirement in self.requirements):
            if not self.has_masks and figure not in ESTIMATED:
                raise InputError(
                    f"--require {figure} needs masks; use evaluate, or require one of {', '.join(ESTIMATED)}"
                )
        # An exported file may hold a calibration, which shows only once it is read.
        if self.calibration is None and not any(path.suffix.lower() == ".onnx" for path in self.checkpoint):
            self.check_uncalibrated()
        if self.labels and self.calibration is None:
            raise InputError(
                "labels alone show no doubt, so --labels needs --calibration FILE, from "
                "`calibrate --labels DIR --second-opinion`"
            )
        if self.keep_maps and self.map not in self.keep_maps and not isinstance(self.map, DefaultMap):
            raise InputError(f"the overlays show {self.map}, so --keep-maps must include it")

    def check_uncalibrated(self) -> None:
        """Refuse what needs a calibration."""
        if self.require and not self.has_masks:
            figure = self.requirements[0].figure
            raise InputError(f"--require {figure} needs --calibration FILE, or evaluate with masks")
        for name in ("error_probability", "set_size", "novelty", BY_DICE):
            if name in (self.map, self.rank_by, *self.keep_maps):
                raise InputError(f"{name} needs --calibration FILE, which `calibrate` writes")


@dataclass(frozen=True, kw_only=True)
class EvaluateOptions(PredictOptions, MaskOptions):
    """The settings of `evaluate`. Without `masks` it only predicts."""


@dataclass(frozen=True, kw_only=True)
class CalibrateOptions(ReferenceOptions, MultilabelChoice, NetworkSource, SavedOptions, MaskOptions):
    out: Path = option("The calibration file to write, such as calibration.safetensors.")
    risk: float | None = option(
        "Also fit label sets that are expected to miss at most this share of an image's pixels, such as "
        "0.05. It needs at least 1 / risk images.",
        None,
    )

    def _check(self) -> None:
        if self.masks is None:
            raise InputError("calibrating needs masks; add --masks DIR")
        if self.labels and not self.second_opinion:
            raise InputError("labels alone show no doubt, so --labels needs --second-opinion; add it")
        if self.labels and self.risk is not None:
            raise InputError("label sets need probabilities, and --labels has none; leave out --risk")
