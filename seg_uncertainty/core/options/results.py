"""How maps are drawn, ranked and stored."""

import difflib
import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Literal, Self

from pydantic import field_validator, model_validator

from seg_uncertainty.core.errors import InputError
from seg_uncertainty.core.maps import DEFAULT_OPACITY, DICE_ORDERS, MapPrecision, map_named
from seg_uncertainty.core.options.base import Options, option
from seg_uncertainty.core.options.values import Converted, File, MapName, Names

if TYPE_CHECKING:
    MapNames = Names
    ClassName = Converted[str | int | None, str | None]
else:
    MapNames = tuple[MapName, ...]
    ClassName = str | None

_SHOWN = ("error_probability", "disagreement", "variance", "entropy")


class StyleOptions(Options):
    """No part of a run's identity, because pictures in another style are drawn again."""

    map: MapName | None = option(
        "The map that the overlays show. Default: error_probability if the run has it, or else "
        "disagreement, variance or entropy, in that order.",
        default=None,
        identity=False,
    )
    colormap: str = option(
        "Any Matplotlib colormap, such as viridis or turbo.", default="inferno", identity=False
    )
    limits: tuple[float, float] | Literal["auto"] | None = option(
        "The ends of that map's colour scale: LOW HIGH, or auto to fit one scale to all the images. "
        "Default: the map's fixed scale, which compares across runs.",
        default=None,
        identity=False,
    )
    opacity: float = option(
        "How much the map covers the image in an overlay, from 0 to 1, where the doubt is greatest.",
        default=DEFAULT_OPACITY,
        ge=0,
        le=1,
        identity=False,
    )

    @field_validator("colormap")
    @classmethod
    def _known_colormap(cls, name: str) -> str:
        return colormap_name(name)

    @field_validator("limits")
    @classmethod
    def _rising_limits(cls, limits: Any) -> Any:
        return checked_limits(limits) if isinstance(limits, tuple) else limits

    def shown_map(self, present: Sequence[str]) -> str:
        """The map that the overlays show. One that was asked for must be present."""
        if self.map:
            if self.map not in present:
                map_named(self.map, present)
            return self.map
        usual = (name for name in _SHOWN if name in present)
        return next(usual, present[0])


class StorageOptions(Options):
    rank_by: MapName | Literal["predicted_dice", "soft_dice"] | None = option(
        "The map that orders images and regions, or a kind of Dice for the images. Default: "
        "error_probability if the run has it, or else disagreement, or else confidence. Images are ordered "
        "by predicted_dice instead if the calibration found that order better, and by soft_dice if there is "
        "a background and no calibration.",
        default=None,
        identity=False,
    )
    keep_maps: MapNames = option(
        "Store and show only these maps; the tables and metrics still cover all. Default: all.", default=()
    )
    full_precision: bool = option(
        "Store the maps exactly. By default they are rounded to 1 part in 1,000, and take far less room.",
        default=False,
    )
    compact: bool = option("Store the maps and any probabilities as 16-bit floats.", default=False)
    save_probabilities: bool = option(
        "Also store the mean probability of each class, before any temperature, in probabilities/.",
        default=False,
    )
    objects: bool = option(
        "Also list each connected piece of a class in objects.csv, with its doubt, and count them in "
        "counts.csv. Objects that touch are one piece.",
        default=False,
    )
    dicom_seg: bool | None = option(
        "Also write the labels of each DICOM series as a SEG. It holds the patient's name and other tags.",
        default=None,
    )

    @model_validator(mode="after")
    def _one_precision(self) -> Self:
        if self.compact and self.full_precision:
            raise InputError("--compact rounds the maps and --full-precision does not; give one of them")
        return self

    @property
    def map_precision(self) -> MapPrecision:
        if self.compact:
            return "half"
        return "full" if self.full_precision else "rounded"

    @property
    def rank_map(self) -> str | None:
        return None if self.rank_by in DICE_ORDERS else self.rank_by


class FolderOptions(Options):
    out: File = option("The folder to write. Running the same command again resumes it.", identity=False)
    overwrite: bool = option("Start again, replacing what --out holds.", default=False, identity=False)


class ResultOptions(StorageOptions, StyleOptions, FolderOptions):
    """All that concerns a result folder, whatever fills it."""

    background: ClassName = option(
        "The class, by name or id, that an image's Dice leaves out. Default: the one named background, or "
        "the first of two.",
        default=None,
        identity=False,
    )


def checked_limits(limits: object) -> tuple[float, float]:
    try:
        low, high = () if isinstance(limits, str) else map(float, limits)  # type: ignore[call-overload,misc]
    except (TypeError, ValueError, OverflowError):
        low = high = math.nan
    if not -math.inf < low < high < math.inf:
        raise InputError(f"limits must be auto, or two numbers with the lower first; got {limits!r}")
    # The maps are float32, and so is the arithmetic that colours them.
    if any(limit and not 1e-30 <= abs(limit) <= 1e30 for limit in (low, high)) or math.isclose(
        low, high, rel_tol=1e-6
    ):
        raise InputError(f"limits must differ, and be 0 or from 1e-30 to 1e30 in size; got {limits!r}")
    return low, high


def colormap_name(name: str) -> str:
    """Matplotlib's spelling of a colormap's name."""
    from matplotlib import colormaps

    known = {known.lower(): known for known in colormaps}
    if name.lower() in known:
        return known[name.lower()]
    close = difflib.get_close_matches(name.lower(), known) or ["inferno", "viridis", "turbo"]
    raise InputError(f"Matplotlib has no colormap {name!r}; try {' or '.join(known[key] for key in close)}")
