"""What the masks of a data set hold, in a record whose size does not depend on their number."""

from collections import Counter
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from seg_uncertainty.core.console import progress_bar
from seg_uncertainty.core.errors import InputError
from seg_uncertainty.data.formats.source import ImageSource
from seg_uncertainty.data.masks.values import GREY, brightness, open_mask, pack, read_runs

# Above the class limit, and reached only by soft edges, instance ids, or a photo among the masks.
_MAX_DISTINCT = 2**13
# A photograph has more values than this, and more than this share of its pixels is neither dark nor bright.
_PHOTO_VALUES, _PHOTO_SHARE = 32, 0.4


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
        lossy: How many masks are JPEGs; `blurred` of them hold several values, as `first_blurred` does.
        photos: How many are shaded like photographs; `first_photo` is one of them.
        grey_rgb: How many of `plain` have three channels.
        one_beside_255: Whether some mask holds both 1 and 255.
        nodata: The no-data values that the masks declare.
    """

    def __init__(self, paths: Iterable[Path]) -> None:
        self.plain, self.colored, self.indexed = Tally(), Tally(), Tally()
        self.lossy = self.grey_rgb = self.photos = 0
        self.first_photo: Path | None = None
        self.blurred, self.first_blurred = 0, Path()
        self.one_beside_255 = False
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
            self.first_blurred = self.first_blurred if self.blurred else source.path
            self.blurred += 1
        if source.palette is None and _is_photo(counts, total, colored=source.channels == 3):
            self.photos += 1
            self.first_photo = self.first_photo or source.path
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
            self.one_beside_255 |= 1 in counts and 255 in counts
            self.plain.add(source.path, counts, total)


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
