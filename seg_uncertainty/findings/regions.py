"""The places to look at first: where the model doubts, and where it is sure that the mask is wrong."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import islice
from typing import NamedTuple

import cv2
import numpy as np

from seg_uncertainty.core.classes import VOID
from seg_uncertainty.core.maps import MAPS, Map
from seg_uncertainty.core.windows import Window, grid, overlap, relative, widened
from seg_uncertainty.data.result_formats import ResultFormat
from seg_uncertainty.findings.pieces import BLOCK_SIDES, blocks_of, box_of, find_pieces, piece_at, strongest
from seg_uncertainty.results.full_fields import FullFields, Layer
from seg_uncertainty.results.records import Region

SURE = 0.9
LEAST_PIXELS = 9
# The pixels of context that `without_slivers` needs.
SLIVER_REACH = 2
# A label error is dropped if a second opinion sides with the mask on this share of it.
_VETO = 0.25
# Structures are small where one class has this share of the input.
_BACKGROUND = 0.8
# An outline is cut along a grid with so many cells a side, each at least so many pixels long.
_CELLS, _LEAST_CELL = 9, 3
_ADJACENT = np.eye(_CELLS, k=-1) + np.eye(_CELLS) + np.eye(_CELLS, k=1)
# Cutting holds its box in memory, so one of more pixels stays whole.
_LARGEST_CUT = 2**24
# The middle of a longer box may lie far from all of the region's pixels.
_LONGEST_CENTRED = 512
_KEY_BASE = 2**15


class Listed(NamedTuple):
    """The strongest regions of one kind, and the number of further ones that were found."""

    regions: list[Region]
    unlisted: int = 0


@dataclass(frozen=True)
class RegionSearch:
    """Where to look for an input's regions: in this `map`, which is of this `kind`.

    Attributes:
        limit: The most that are listed of each kind.
        unknown_above: With a second opinion, the novelty that its references reach.
    """

    map: str
    kind: Map
    limit: int
    unknown_above: float | None = None


def region_limit(format: ResultFormat) -> int:
    """The most regions, and the most label errors, that are listed for one input."""
    return 100 if format.windowed else 10


def doubtful_regions(fields: FullFields, search: RegionSearch) -> Listed:
    """The peaks of the smoothed map, each cut at about half its height, and scored by the map's sum.

    Every class boundary is a thin line of doubt, and one threshold would join them all into a web. So the
    map is smoothed, and the threshold is halved step by step: a patch is a region when it first appears.
    A patch has one predicted and one suggested class. Round a small structure the line is all there is, so
    there it is cut into parts. Once the list is full, fainter patches are neither sought nor counted.
    """
    doubt = _Doubt(fields, search.map, search.kind)
    level = doubt.peak()
    floor = search.kind.floor or level / 16
    small_structures = level > floor and _has_small_structures(fields.labels)
    regions, seen, unlisted = list[Region](), list[np.ndarray](), 0
    while level > floor and len(regions) + unlisted <= search.limit:
        level = max(level / 2, floor)
        tables = find_pieces(fields.shape, partial(doubt.patches, level, seen))
        # A patch that could not lift the smoothed map this high on its own is a speck, or another's fringe.
        least = level * doubt.width**2
        new = (table[(table["doubt"] >= least) & (table["seen"] == 0)] for table in tables)
        patches, unlisted = strongest(new, "doubt", search.limit - len(regions))
        for patch in patches:
            seen.append(patch["core"])
            region = region_of(fields, patch, patch["doubt"])
            if small_structures and _is_outline(patch):
                regions += islice(_parts(region, *doubt.pixels_of(patch, level)), search.limit)
            else:
                regions.append(region)
    regions.sort(key=lambda region: -region.score)
    return Listed(regions[: search.limit], unlisted + len(regions[search.limit :]))


class _Doubt:
    """A map as doubt from 0 up. It is smoothed within each slice, since one slice alone may be wrong."""

    def __init__(self, fields: FullFields, map: str, kind: Map) -> None:
        self._fields, self._map, self._kind = fields, fields.maps[map], kind
        self.width = 1 + 2 * min(4, max(1, max(fields.shape) // 120))
        self._latest: tuple[Window, np.ndarray, np.ndarray] | None = None

    def read(self, window: Window) -> tuple[np.ndarray, np.ndarray]:
        """As it is, and smoothed. The latest window is kept, since most inputs are one block."""
        if self._latest is not None and overlap(self._latest[0], window) == window:
            around, doubt, smooth = self._latest
            return doubt[relative(window, around)], smooth[relative(window, around)]
        around = widened(window, self.width // 2, self._fields.shape)
        doubt = np.fmax(self._kind.doubt(self._map[around]), 0)
        smooth = cv2.blur(doubt, (self.width, self.width), borderType=cv2.BORDER_REFLECT).reshape(doubt.shape)
        doubt, smooth = doubt[relative(window, around)], smooth[relative(window, around)]
        self._latest = window, doubt, smooth
        return doubt, smooth

    def peak(self) -> float:
        return max(float(self.read(block)[1].max()) for block in blocks_of(self._fields.shape))

    def patches(
        self, level: float, seen: Sequence[np.ndarray], window: Window
    ) -> tuple[np.ndarray, dict[str, np.ndarray]]:
        """For `find_pieces`. `seen` holds a pixel of each patch that was found at a higher level."""
        doubt, smooth = self.read(window)
        labels, suggested = self._fields.labels[window], self._fields.suggested
        above = (smooth >= level) & (labels != VOID)
        keys = pair_keys(labels, labels if suggested is None else suggested[window], above)
        marks = np.zeros(doubt.shape, bool)
        for point in seen:
            at = point - [part.start for part in window]
            if (at >= 0).all() and (at < marks.shape).all():
                marks[tuple(at)] = True
        return keys, {"doubt": doubt, "seen": marks}

    def pixels_of(self, patch: np.void, level: float) -> tuple[np.ndarray, np.ndarray]:
        """The `(N, axes)` positions of a patch's pixels, and the doubt of each."""
        box, size = box_of(patch), patch["stop"] - patch["start"]
        alike = np.zeros(size, bool)
        for block in grid(size, BLOCK_SIDES[len(size)]):
            window = tuple(
                slice(outer.start + own.start, outer.start + own.stop)
                for outer, own in zip(box, block, strict=True)
            )
            alike[block] = self.patches(level, (), window)[0] == patch["key"]
        inside = piece_at(alike, patch["core"] - patch["start"])
        return np.argwhere(inside) + patch["start"], np.fmax(self._kind.doubt(self._map[box][inside]), 0)


def _has_small_structures(labels: Layer) -> bool:
    areas: np.ndarray = np.zeros(0, int)
    for block in blocks_of(labels.shape):
        own = np.bincount(labels[block].ravel() - VOID, minlength=len(areas))
        areas = own + np.pad(areas, (0, len(own) - len(areas)))
    return bool(areas[1:].max(initial=0) >= _BACKGROUND * areas[1:].sum())


def _is_outline(patch: np.void) -> bool:
    size = (patch["stop"] - patch["start"]).tolist()
    return patch["pixels"] * 2 ** (len(size) - 1) < math.prod(size) <= _LARGEST_CUT


def _parts(whole: Region, pixels: np.ndarray, doubt: np.ndarray) -> Iterator[Region]:
    """A region's most doubtful parts, each about a third as long along every axis. They share no pixel."""
    sides = np.maximum(_LEAST_CELL, np.ceil(np.subtract(whole.stop, whole.start) / _CELLS)).astype(int)
    cells = np.ravel_multi_index(tuple(((pixels - whole.start) // sides).T), shape := (_CELLS,) * len(sides))
    left, first = np.bincount(cells, doubt, math.prod(shape)).reshape(shape), 0.0
    while True:
        sums = _with_neighbours(left)
        first = first or sums.max()
        if sums.max() <= first / 4:
            return
        window = tuple(slice(max(0, at - 1), at + 2) for at in np.unravel_index(sums.argmax(), shape))
        taken = np.zeros(shape, bool)
        taken[window] = left[window] > 0
        left[window] = 0
        inside = taken.ravel()[cells]
        part, weights = pixels[inside], doubt[inside]
        start, stop = part.min(axis=0), part.max(axis=0) + 1
        point = (start + stop) // 2
        if len(point) == 3:
            point[2] = np.bincount(part[:, 2], weights).argmax()
        box = {"start": start.tolist(), "stop": stop.tolist(), "point": point.tolist()}
        yield whole.replace(score=_rounded(weights.sum(dtype=float)), pixels=len(part), **box)


def _with_neighbours(cells: np.ndarray) -> np.ndarray:
    """The sum of each cell and those around it."""
    in_planes = _ADJACENT @ cells @ _ADJACENT  # along the last two axes
    return in_planes if cells.ndim == 2 else np.tensordot(_ADJACENT, in_planes, 1)


def unknown_objects(fields: FullFields, search: RegionSearch) -> Listed:
    """Patches whose smoothed novelty is above what the references reach, scored by its sum.

    The network gives the parts of an unknown object all kinds of labels, so these are not split by class.
    """
    if (above := search.unknown_above) is None:
        return Listed([])
    novelty = _Doubt(fields, "novelty", MAPS["novelty"])

    def read(window: Window) -> tuple[np.ndarray, dict[str, np.ndarray]]:
        values, smooth = novelty.read(window)
        return (smooth > above) & (fields.labels[window] != VOID), {"novelty": values}

    large = (table[table["pixels"] >= novelty.width**2] for table in find_pieces(fields.shape, read))
    patches, unlisted = strongest(large, "novelty", search.limit)
    regions = [region_of(fields, patch, patch["novelty"]).replace(kind="unknown") for patch in patches]
    return Listed(regions, unlisted)


def label_errors(fields: FullFields, limit: int) -> Listed:
    """Patches where the model is sure and disagrees with the mask, scored by their summed confidence.

    Where a second opinion sides with the mask, the error is the model's, and the patch is left out.
    """

    def read(window: Window) -> tuple[np.ndarray, dict[str, np.ndarray]]:
        assert fields.target is not None
        around = widened(window, SLIVER_REACH, fields.shape)
        labels, target, confidence = (
            fields.labels[around],
            fields.target[around],
            fields.maps["confidence"][around],
        )
        disputed = (labels != target) & (labels != VOID) & (target != VOID) & (confidence >= SURE)
        keys = without_slivers(pair_keys(labels, target, disputed))
        inner = relative(window, around)
        suggested = labels[inner] if fields.suggested is None else fields.suggested[window]
        return keys[inner], {"confidence": confidence[inner], "vetoed": suggested == target[inner]}

    upheld = (table[table["vetoed"] < _VETO * table["pixels"]] for table in find_pieces(fields.shape, read))
    patches, unlisted = strongest(upheld, "confidence", limit)
    return Listed([label_error_of(fields, patch, patch["confidence"]) for patch in patches], unlisted)


def pair_keys(first: np.ndarray, second: np.ndarray, inside: np.ndarray) -> np.ndarray:
    """Keys for `find_pieces`: one for each pair of classes, and 0 where a pixel is not `inside`."""
    return (first.astype(np.int32) * _KEY_BASE + second + 1) * inside


def pair_of(key: int) -> tuple[int, int]:
    return divmod(key - 1, _KEY_BASE)


def without_slivers(keys: np.ndarray) -> np.ndarray:
    """Under three pixels wide is an outline drawn a little off. One slice alone may still be mislabelled."""
    rows, columns = (max(0, size - 2) for size in keys.shape[:2])
    square = [np.s_[top : top + rows, left : left + columns] for top, left in np.ndindex(3, 3)]
    middle = keys[square[4]]
    filled = middle != 0
    for part in square:
        filled &= keys[part] == middle
    thick = np.zeros(keys.shape, bool)
    for part in square:
        thick[part] |= filled
    return keys * thick


def point_in(pieces: np.ndarray | np.void) -> np.ndarray:
    """Of each piece, the middle of its box on the slice of its core. Of a long one, the core itself."""
    start, stop, point = pieces["start"][..., :2], pieces["stop"][..., :2], pieces["core"].copy()
    is_short = (stop - start).max(axis=-1, keepdims=True) <= _LONGEST_CENTRED
    point[..., :2] = np.where(is_short, (start + stop) // 2, point[..., :2])
    return point


def region_of(fields: FullFields, piece: np.void, score: float) -> Region:
    """From a row of a table of pieces. Its classes are those at its core."""
    return Region(
        score=_rounded(score),
        pixels=int(piece["pixels"]),
        start=piece["start"].tolist(),
        stop=piece["stop"].tolist(),
        point=point_in(piece).tolist(),
        predicted=_class_at(fields.labels, piece),
        suggested=None if fields.suggested is None else _class_at(fields.suggested, piece),
    )


def label_error_of(fields: FullFields, piece: np.void, score: float) -> Region:
    assert fields.target is not None
    return region_of(fields, piece, score).replace(labelled=_class_at(fields.target, piece), suggested=None)


def _class_at(layer: Layer, piece: np.void) -> int:
    return layer[tuple(slice(at, at + 1) for at in piece["core"].tolist())].item()


def _rounded(score: float) -> float:
    return float(f"{score:.6g}")
