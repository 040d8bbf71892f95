"""What masks of pixels hold: one number for each pixel, and their counts over a data set.

Masks are mostly long runs, so the work is done on the runs.
"""

from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from seg_uncertainty.core.classes import Color
from seg_uncertainty.core.console import counted, progress_bar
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
# Above the class limit, and reached only by soft edges, instance ids, or a photo among the masks.
_MAX_DISTINCT = 2**13
# A photograph has more values than this, and more than this share of its pixels is neither dark nor bright.
_PHOTO_VALUES, _PHOTO_SHARE = 32, 0.4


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
    elif pixels.dtype == bool:
        values = pixels[..., 0] * np.uint8(255)
    else:
        values = pixels[..., 0]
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
    listed = ", ".join(f"{key} ({counted(counts[key], 'pixel')})" for key in common)
    return f"{listed} and more" if len(counts) > _LISTED else listed


def _pack_pixels(pixels: np.ndarray, path: Path) -> np.ndarray:
    if pixels.dtype != np.uint8 and pixels.size:
        # 16-bit colours are 8-bit ones times 257.
        if pixels.dtype == np.uint16 and not (pixels % 257).any():
            pixels = pixels >> 8
        if not np.array_equal(pixels, pixels.clip(0, 255).round()):
            raise InputError(f"{path} has three channels that are not 8-bit colours; save one channel of ids")
    values = pixels[..., 0].astype(np.int32)
    for channel in (1, 2):
        values <<= 8
        values |= pixels[..., channel].astype(np.uint8, copy=False)
    return values


class Tally:
    """The pixels of each value in some files, the first file with each, and how many files have it."""

    def __init__(self) -> None:
        self.pixels: Counter[Any] = Counter()
        self.files_with: Counter[Any] = Counter()
        self.first: dict[Any, Path] = {}
        self.files = 0
        self.total = 0

    def add(self, path: Path, counts: Counter[Any], total: int) -> None:
        self.files += 1
        self.total += total
        for value, count in counts.items():
            if value in self.first or len(self.first) < 2 * _MAX_DISTINCT:
                self.first.setdefault(value, path)
                self.pixels[value] += count
                self.files_with[value] += 1


class MaskContents:
    """The values that a set of masks holds. One that cannot be read is reported later, when it is used.

    Attributes:
        plain: The values of one-channel masks, and the grey levels of RGB masks without colour.
        colored: The colours of the other RGB masks.
        indexed: The `(index, colour)` pairs of palette masks.
        lossy: How many masks are JPEGs.
        blurred: Those of them that hold several values.
        photos: The masks that are shaded like photographs.
        grey_rgb: How many of `plain` have three channels.
        class_beside_255: Whether some mask holds 255 together with a value other than 0.
        only_255: The masks of 8 bits or more that hold 255 and nothing else but 0.
        nodata: The no-data values that the masks declare.
    """

    def __init__(self, paths: Iterable[Path]) -> None:
        self.plain, self.colored, self.indexed = Tally(), Tally(), Tally()
        self.lossy = self.grey_rgb = 0
        self.blurred: list[Path] = []
        self.photos: list[Path] = []
        self.only_255: list[Path] = []
        self.class_beside_255 = False
        self.nodata: set[float] = set()
        for path in progress_bar(paths, desc="reading masks", unit="mask", delay=2):
            try:
                with open_mask(path) as source:
                    self._add(source)
            except InputError:
                continue

    @property
    def files(self) -> int:
        return self.plain.files + self.colored.files + self.indexed.files

    @property
    def mostly_photos(self) -> bool:
        return 2 * len(self.photos) > self.files

    def colors(self) -> Counter[int]:
        """The pixels of each colour, as a viewer shows the masks."""
        found = Counter(self.colored.pixels)
        for (_, color), count in self.indexed.pixels.items():
            found[color] += count
        found.update({int(v) * GREY: count for v, count in self.plain.pixels.items() if v in range(256)})
        return found

    def _add(self, source: ImageSource) -> None:
        counts, total = _count(source)
        self.lossy += source.lossy
        if source.lossy and len(counts) > 1:
            self.blurred.append(source.path)
        if source.palette is None and _is_photo(counts, total, colored=source.channels == 3):
            self.photos.append(source.path)
        if source.nodata is not None:
            self.nodata.add(source.nodata)
        if source.palette is not None:
            entries = Counter(
                {(index, pack(source.palette[index])): count for index, count in counts.items()}
            )
            self.indexed.add(source.path, entries, total)
        elif source.channels == 3 and any(color % GREY for color in counts):
            self.colored.add(source.path, counts, total)
        else:
            if source.channels == 3:
                self.grey_rgb += 1
                counts = Counter({brightness(color): count for color, count in counts.items()})
            self.plain.add(source.path, counts, total)
        if 255 in counts and counts.keys() - {0, 255}:
            self.class_beside_255 = True
        elif 255 in counts and source.dtype != bool:
            self.only_255.append(source.path)


def _is_photo(counts: Counter[Any], total: int, *, colored: bool) -> bool:
    """Compression and soft edges also leave many values, but most pixels stay near black or the paint."""
    if len(counts) <= _PHOTO_VALUES:
        return False
    levels: Counter[float] = Counter()
    for value, count in counts.items():
        levels[brightness(value) if colored else value] += count
    brightest = max(levels)
    paint = max((level for level in levels if 2 * level >= brightest), key=levels.__getitem__, default=0)
    flat = sum(count for level, count in levels.items() if min(level, abs(level - paint)) <= brightest / 8)
    return total - flat > _PHOTO_SHARE * total


def _count(source: ImageSource) -> tuple[Counter[Any], int]:
    counts: Counter[Any] = Counter()
    total = 0
    for window in source.blocks():
        runs = read_runs(source, window)
        pixels = runs.counts
        total += int(pixels.sum())
        common = (-pixels).argsort(kind="stable")[:_MAX_DISTINCT]
        counts.update(dict(zip(runs.distinct[common].tolist(), pixels[common].tolist(), strict=True)))
        if len(counts) > _MAX_DISTINCT:
            counts = Counter(dict(counts.most_common(_MAX_DISTINCT)))
    return +counts, total
