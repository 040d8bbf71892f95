"""Each map's colour scale, and the labelled bar that shows it.

A scale depends only on the map and the number of classes, so a colour means one value in every picture.
"""

import functools
import math
from collections.abc import Iterable
from dataclasses import dataclass, replace

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from seg_uncertainty.core.maps import Map, map_named
from seg_uncertainty.core.options.results import checked_limits, colormap_name

# Levels run from 0 (sure) to TOP (doubtful); one more marks no-data.
TOP = 254
NO_DATA = 255
NO_DATA_COLOR = (128, 128, 128)
MIN_WIDTH = 224


@dataclass(frozen=True)
class Scale:
    """Turns values into colours. It is `reversed` where low means doubt, which always gets the far end."""

    title: str
    low: float
    high: float
    log: bool = False
    reversed: bool = False

    @classmethod
    def of(cls, map: str, classes: int | None = None) -> "Scale":
        return cls.of_kind(map_named(map), classes)

    @classmethod
    def of_kind(cls, kind: Map, classes: int | None = None) -> "Scale":
        return cls(kind.title, *kind.limits_for(classes), kind.log, kind.low_is_doubtful)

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


def fitted_scale(scale: Scale, blocks: Iterable[np.ndarray]) -> Scale:
    """With limits from the 0.5th to the 99.5th percentile of all the blocks' values, to within 1%."""
    counts = np.zeros(2**15, np.int64)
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


@functools.lru_cache(maxsize=8)
def color_bar(scale: Scale, colormap: str, width: int) -> np.ndarray:
    """`(height, width, 3)` uint8, with low values on the left. The array is shared: do not change it."""
    size = max(12, width // 64)
    font = ImageFont.load_default(size)
    left, length = 2 * size, width - 4 * size
    top, bottom = round(1.6 * size), round(2.5 * size)
    pixels = np.full((round(4.2 * size), width, 3), 255, np.uint8)
    levels = np.rint(np.linspace(0, TOP, length)).astype(int)
    pixels[top:bottom, left : left + length] = color_table(colormap)[
        TOP - levels if scale.reversed else levels
    ]

    picture = Image.fromarray(pixels)
    draw = ImageDraw.Draw(picture)
    draw.text((left, size // 5), scale.title + (" (log scale)" if scale.log else ""), "black", font)
    taken: list[tuple[float, float]] = []
    ticks = _ticks(scale)
    for value, place in zip(ticks, scale.position(np.array(ticks)).tolist(), strict=True):
        x, text = left + round(place * (length - 1)), f"{value:.3g}"
        extent = draw.textlength(text, font)
        start = min(max(0, x - extent / 2), width - extent)
        if all(start > stop + size / 2 or start + extent < begin - size / 2 for begin, stop in taken):
            taken.append((start, start + extent))
            draw.line((x, bottom, x, bottom + size // 4), "black", max(1, size // 12))
            draw.text((start, bottom + size // 4), text, "black", font)
    return np.asarray(picture)


def _ticks(scale: Scale) -> list[float]:
    """The ends first, since they win where labels would touch, and then round values between them."""
    low, high = scale.low, scale.high
    if scale.log and high / low > 20:
        inner = [10.0**power for power in range(math.ceil(math.log10(low)), math.ceil(math.log10(high)))]
    else:
        unit = 10.0 ** math.floor(math.log10((high - low) / 4))
        step = next(unit * factor for factor in (1, 2, 5, 10) if (high - low) / (unit * factor) <= 7.001)
        inner = [index * step for index in range(math.ceil(low / step), math.ceil(high / step))]
    return [low, high, *inner]
