"""The labelled colour bar under an overlay."""

import functools
import math

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from seg_uncertainty.drawing.scales import TOP, Scale, color_table

MIN_WIDTH = 320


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
        x, text = left + round(place * (length - 1)), f"{value:.4g}"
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
