"""Each map's colour scale. Scales are fixed, so that a colour means one value in every picture."""

import functools
import math
from collections.abc import Iterable
from dataclasses import dataclass, replace

import numpy as np

from seg_uncertainty.core.maps import map_named
from seg_uncertainty.core.options.results import checked_limits, colormap_name

# Levels run from 0 (sure) to TOP (doubtful); one more marks no-data.
TOP = 254
NO_DATA = 255
NO_DATA_COLOR = (128, 128, 128)


@dataclass(frozen=True)
class Scale:
    """Turns values into colours. It is `reversed` where low means doubt, which always gets the far end."""

    title: str
    low: float
    high: float
    log: bool = False
    reversed: bool = False

    @classmethod
    def of(cls, map: str) -> "Scale":
        known = map_named(map)
        return cls(known.title, *known.limits, known.log, known.low_is_doubtful)

    def with_limits(self, limits: object) -> "Scale":
        low, high = checked_limits(limits)
        return replace(self, low=low, high=high, log=self.log and low > 0)

    def position(self, values: np.ndarray) -> np.ndarray:
        """Values to a new float32 array from 0 at `low` to 1 at `high`, clipped. NaN stays."""
        low, high = self.low, self.high
        place = np.clip(values, low, high, dtype=np.float32)
        if self.log:
            np.log(place, out=place)
            low, high = math.log(low), math.log(high)
        place -= low
        place *= 1 / (high - low)
        return place

    def levels(self, values: np.ndarray) -> np.ndarray:
        """Values to uint8 levels."""
        place = self.position(values)
        place *= -TOP if self.reversed else TOP
        place += TOP + 0.5 if self.reversed else 0.5
        missing = np.isnan(place)
        np.clip(place, 0, TOP, out=place)
        place[missing] = NO_DATA
        return place.astype(np.uint8)


def fitted_scale(map: str, blocks: Iterable[np.ndarray]) -> Scale:
    """One scale from the 0.5th to the 99.5th percentile of all the blocks' values, to within 1%."""
    scale, counts = Scale.of(map), np.zeros(2**15, np.int64)
    for values in blocks:
        # The upper half of a float that is not negative is a bin that rises with it.
        known = np.abs(values[np.isfinite(values)].astype(np.float32).clip(0))
        counts += np.bincount(known.view(np.uint32) >> 16, minlength=len(counts))
    total = counts.cumsum()
    bins = np.searchsorted(total, [0.005 * total[-1], 0.995 * total[-1]])
    low, high = (bins.astype(np.uint32) << 16).view(np.float32).tolist()
    if scale.log:
        # Sure pixels reach down to zero, and would take up most of the colours.
        low = max(low, high * 1e-4)
    low, high = float(f"{low:.3g}"), float(f"{high:.3g}")
    return scale.with_limits((low, high)) if low < high else scale


@functools.lru_cache(maxsize=8)
def color_table(colormap: str) -> np.ndarray:
    """`(256, 3)` uint8: the RGB colour of each level."""
    from matplotlib import colormaps

    colors = colormaps[colormap_name(colormap)](np.linspace(0, 1, TOP + 1), bytes=True)[:, :3]
    return np.vstack([colors, NO_DATA_COLOR]).astype(np.uint8)
