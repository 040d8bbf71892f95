"""How maps are drawn, ranked and stored."""

import difflib
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal, Self

from seg_uncertainty.core.errors import InputError
from seg_uncertainty.core.maps import BY_DICE, map_named
from seg_uncertainty.core.options.option import Checked, option
from seg_uncertainty.core.options.values import MapName


class DefaultMap(str):
    """A map that nobody asked for, so another may take its place."""


@dataclass(frozen=True, kw_only=True)
class StyleOptions(Checked):
    map: MapName = option(
        "The map that the overlays show. With no variance, it defaults to error_probability or entropy.",
        DefaultMap("variance"),
    )
    colormap: str = option("Any Matplotlib colormap, such as viridis or turbo.", "inferno")
    limits: Literal["auto"] | tuple[float, float] | None = option(
        "The ends of that map's colour scale: LOW HIGH, or auto to fit one scale to all the images. "
        "Default: the map's fixed scale, which compares across runs.",
        None,
    )

    def _check(self) -> None:
        if self.limits is not None and self.limits != "auto":
            checked_limits(self.limits)
        if self.colormap != StyleOptions.colormap:
            object.__setattr__(self, "colormap", colormap_name(self.colormap))

    def among(self, present: Sequence[str]) -> Self:
        """These settings with a map that is present. One that was asked for must be."""
        if isinstance(self.map, DefaultMap) and self.map not in present:
            usual = (name for name in ("error_probability", "entropy") if name in present)
            return replace(self, map=MapName(DefaultMap(next(usual, present[0]))))
        map_named(self.map, present)
        return self


@dataclass(frozen=True, kw_only=True)
class StorageOptions:
    rank_by: MapName | Literal["predicted_dice"] | None = option(
        "The map that orders images and regions, or predicted_dice for the images. Default: "
        "error_probability with a calibration, otherwise variance, or entropy with no samples.",
        None,
    )
    keep_maps: tuple[MapName, ...] = option(
        "Store and show only these maps; the tables and metrics still cover all. Default: all.", ()
    )
    compact: bool = option("Store the maps in half precision, compressed where the format allows.", False)
    save_probabilities: bool = option(
        "Also store the mean probability of each class, before any temperature, in probabilities/.", False
    )

    @property
    def rank_map(self) -> str | None:
        return None if self.rank_by == BY_DICE else self.rank_by


@dataclass(frozen=True, kw_only=True)
class HeatmapOptions(StyleOptions):
    folder: Path = option("A result folder of predict, evaluate or audit.")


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
