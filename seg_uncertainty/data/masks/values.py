"""One number for each pixel of a mask. Masks are mostly long runs, so the work is done on the runs."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from seg_uncertainty.core.classes import Color
from seg_uncertainty.core.errors import InputError
from seg_uncertainty.core.windows import Window
from seg_uncertainty.data.formats import open_image
from seg_uncertainty.data.formats.source import ImageSource

# A colour is the number 0xRRGGBB, so the grey g is g * GREY.
GREY = 0x010101
WHITE = 255 * GREY
# Void wherever they are not a class.
USUAL_VOID = (255, -1)
_LISTED = 10


@dataclass(frozen=True)
class Runs:
    """A window as runs of its `distinct` values: each run's `index` into those, and its length."""

    distinct: np.ndarray
    index: np.ndarray
    lengths: np.ndarray
    shape: tuple[int, ...]
    valid: np.ndarray | None  # the other pixels read as 0

    @property
    def counts(self) -> np.ndarray:
        """The valid pixels of each distinct value."""
        counts = np.bincount(self.index, self.lengths).astype(np.int64)
        if self.valid is not None:
            counts[self.distinct == 0] -= self.valid.size - self.valid.sum()
        return counts


def open_mask(path: Path) -> ImageSource:
    source = open_image(path, mask=True)
    if source.channels not in (1, 3):
        source.close()
        raise InputError(
            f"{path} has {source.channels} channels, and a mask has one of ids or three of colours; "
            "add --multilabel if they are classes that overlap, or else turn them into ids with an argmax"
        )
    return source


def read_runs(source: ImageSource, window: Window | None) -> Runs:
    """One bit reads as 0 and 255."""
    pixels, valid = source.read(window)
    if source.channels == 3:
        values = _pack_pixels(pixels, source.path)
    else:
        values = pixels[..., 0] * np.uint8(255) if pixels.dtype == bool else pixels[..., 0]
    flat = (values if valid is None else np.where(valid, values, 0)).ravel()
    starts = np.flatnonzero(np.r_[True, flat[1:] != flat[:-1]][: flat.size])
    distinct, index = np.unique(flat[starts], return_inverse=True)
    return Runs(distinct, index, np.diff(starts, append=flat.size), values.shape, valid)


def pack(color: Color | np.ndarray) -> int:
    return int(color[0]) << 16 | int(color[1]) << 8 | int(color[2])


def brightness(color: int) -> int:
    return max(color >> 16, color >> 8 & 255, color & 255)


def list_colors(counts: Mapping[int, int]) -> str:
    return _listing({f"#{color:06X}": count for color, count in counts.items()})


def list_values(counts: Mapping[float, int]) -> str:
    return _listing({f"{value:.10g}": count for value, count in counts.items()})


def _listing(counts: Mapping[str, int]) -> str:
    common = sorted(counts, key=lambda key: -counts[key])[:_LISTED]
    rest = " and more" if len(counts) > _LISTED else ""
    return ", ".join(f"{key} ({counts[key]:,} pixel{'s' * (counts[key] != 1)})" for key in common) + rest


def _pack_pixels(pixels: np.ndarray, path: Path) -> np.ndarray:
    if pixels.dtype != np.uint8 and pixels.size:
        # 16-bit colours are 8-bit ones times 257.
        pixels = pixels >> 8 if pixels.dtype == np.uint16 and not (pixels % 257).any() else pixels
        if not np.array_equal(pixels, pixels.clip(0, 255).round()):
            raise InputError(f"{path} has three channels that are not 8-bit colours; save one channel of ids")
    values = pixels[..., 0].astype(np.int32)
    for channel in (1, 2):
        values <<= 8
        values |= pixels[..., channel].astype(np.uint8, copy=False)
    return values
