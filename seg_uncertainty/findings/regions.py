"""The places to look at first: where the model doubts, and where it is sure that the mask is wrong."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice

import cv2
import numpy as np
from scipy import ndimage

from seg_uncertainty.core.classes import VOID
from seg_uncertainty.core.maps import Map
from seg_uncertainty.core.windows import Window
from seg_uncertainty.data.result_formats import ResultFormat
from seg_uncertainty.results.fields import Fields, reduce_fields
from seg_uncertainty.results.records import Region

SURE = 0.9
_CELLS = 2**21
# Structures are small where one class has this share of the input.
_BACKGROUND = 0.8
_LEAST_SIDE = 8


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


def coarse(fields: Fields, map: str) -> Fields:
    """The copy on which regions are found."""
    return reduce_fields(fields, math.ceil((fields.labels.size / _CELLS) ** (1 / fields.labels.ndim)), [map])


def doubtful_regions(fields: Fields, search: RegionSearch) -> list[Region]:
    """The peaks of the smoothed map, each cut at about half its height, and scored by the map's sum.

    Every class boundary is a thin line of doubt, and one threshold would join them all into a web. So the
    map is smoothed, and the threshold is halved step by step: a patch is a region when it first appears.
    Round a small structure the line is all there is, so there it is cut into pieces.
    """
    fields, limit = coarse(fields, search.map), search.limit
    valid = fields.labels != VOID
    doubt = np.where(valid, np.fmax(search.kind.doubt(fields.maps[search.map]), 0), 0)
    smooth, width = _smoothed(doubt)
    level, regions = float(smooth.max()), list[Region]()
    seen, floor = np.zeros(doubt.shape, bool), search.kind.floor or level / 16
    areas = np.bincount(fields.labels[valid], minlength=1)
    small_structures = areas.max() >= _BACKGROUND * areas.sum()
    while level > floor and len(regions) < limit:
        level = max(level / 2, floor)
        above = (smooth >= level) & valid
        patches, count = ndimage.label(above)
        sizes = np.bincount(patches[above], minlength=count + 1)
        totals = np.bincount(patches[above], doubt[above], count + 1)
        # A patch that has only just appeared is a speck; the next level shows more of it.
        large = sizes >= width**2
        new = large.copy()
        new[patches[seen]] = False
        seen = large[patches]
        numbers = np.flatnonzero(new)
        numbers = numbers[np.argsort(-totals[numbers], kind="stable")][: limit - len(regions)]
        boxes = ndimage.find_objects(patches)
        for number in numbers:
            box = boxes[number - 1]
            inside = patches[box] == number
            hollow = small_structures and inside.mean() < 0.5 ** (inside.ndim - 1)
            for part, piece in islice(_pieces(box, inside, doubt[box]), limit) if hollow else [(box, inside)]:
                regions.append(region_in(fields, part, piece, doubt[part][piece].sum(dtype=float)))
    return sorted(regions, key=lambda region: -region.score)[:limit]


def _pieces(box: Window, inside: np.ndarray, doubt: np.ndarray) -> Iterator[tuple[Window, np.ndarray]]:
    """A patch's most doubtful parts, each at most a third as long along every axis. They share no pixel."""
    sides = [min(size, max(_LEAST_SIDE, math.ceil(size / 3))) for size in inside.shape]
    left, first = np.where(inside, doubt, 0), 0.0
    while True:
        sums = ndimage.uniform_filter(left, sides, mode="constant")
        first = first or sums.max()
        if sums.max() <= first / 4:
            return
        middle = np.unravel_index(sums.argmax(), sums.shape)
        window = tuple(
            slice(max(0, at - side // 2), at - side // 2 + side)
            for at, side in zip(middle, sides, strict=True)
        )
        piece = np.zeros_like(inside)
        piece[window] = left[window] > 0
        left[window] = 0
        [tight] = ndimage.find_objects(piece.view(np.uint8))
        pairs = zip(box, tight, strict=True)
        yield (
            tuple(slice(outer.start + own.start, outer.start + own.stop) for outer, own in pairs),
            piece[tight],
        )


def unknown_objects(fields: Fields, above: float, limit: int) -> list[Region]:
    """Patches whose smoothed novelty is `above` what the references reach, scored by its sum."""
    fields = coarse(fields, "novelty")
    novelty = np.nan_to_num(fields.maps["novelty"])
    smooth, width = _smoothed(novelty)
    patches, _ = ndimage.label(novel := (smooth > above) & (fields.labels != VOID))
    sizes, totals = (np.bincount(patches[novel], weights)[1:] for weights in (None, novelty[novel]))
    boxes = ndimage.find_objects(patches)
    return [
        region_in(fields, boxes[index], patches[boxes[index]] == index + 1, totals[index]).replace(
            kind="unknown"
        )
        for index in np.argsort(-totals, kind="stable")[:limit]
        if sizes[index] >= width**2
    ]


def _smoothed(values: np.ndarray) -> tuple[np.ndarray, int]:
    width = 1 + 2 * min(4, max(1, max(values.shape) // 120))
    return ndimage.uniform_filter(values, [min(width, size) for size in values.shape]), width


def label_errors(fields: Fields, limit: int) -> list[Region]:
    """Patches where the model is sure and disagrees with the mask, scored by their summed confidence."""
    fields = coarse(fields, "confidence")
    assert fields.target is not None
    labels, target, confidence = fields.labels, fields.target, fields.maps["confidence"]
    disputed = (labels != target) & (labels != VOID) & (target != VOID) & (confidence >= SURE)
    disputed = without_slivers(disputed)
    if not disputed.any():
        return []
    patches, _ = ndimage.label(disputed)
    totals = np.bincount(patches[disputed], confidence[disputed])[1:]
    boxes, regions = ndimage.find_objects(patches), []
    for index in np.argsort(-totals, kind="stable")[:limit]:
        box = boxes[index]
        inside = patches[box] == index + 1
        region = region_in(fields, box, inside, totals[index])
        inside &= labels[box] == region.predicted
        regions.append(region.replace(labelled=_commonest(target[box][inside])))
    return regions


def without_slivers(mask: np.ndarray) -> np.ndarray:
    """Under three pixels wide is an outline drawn a little off. One slice alone may still be mislabelled."""
    square, planes = np.ones((3, 3), np.uint8), np.moveaxis(np.atleast_3d(mask).view(np.uint8), -1, 0)
    opened = [cv2.morphologyEx(plane, cv2.MORPH_OPEN, square, borderValue=(0,)) for plane in planes]
    return np.stack(opened, axis=-1).reshape(mask.shape).view(bool)


def region_in(fields: Fields, box: Window, inside: np.ndarray, total: float) -> Region:
    cell = fields.step**inside.ndim
    start = [part.start * fields.step for part in box]
    stop = [min(part.stop * fields.step, size) for part, size in zip(box, fields.shape, strict=True)]
    extent = math.prod(end - begin for begin, end in zip(start, stop, strict=True))
    predicted, suggested = _commonest(fields.labels[box][inside]), None
    if fields.suggested is not None:
        suggested = _commonest(fields.suggested[box][inside & (fields.labels[box] == predicted)])
    return Region(
        score=float(f"{total * cell:.6g}"),
        pixels=min(extent, int(inside.sum()) * cell),
        start=start,
        stop=stop,
        predicted=predicted,
        suggested=suggested,
    )


def _commonest(labels: np.ndarray) -> int:
    return int(np.bincount(labels).argmax())
