"""Choosing what to label: the images, or tiles of large rasters, that are worth most, but no near copies.

`candidates` gives each a worth, and `choose` takes them one by one. A candidate counts in full unless one
that is already taken both looks like it and has its doubt in the same places. It then counts the less, the
more alike they are.
"""

import heapq
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache
from typing import NamedTuple

import cv2
import numpy as np
from PIL import Image

from seg_uncertainty.core.console import counted
from seg_uncertainty.core.maps import DICE_ORDERS, MAPS
from seg_uncertainty.core.windows import Window, whole
from seg_uncertainty.data.formats.source import reading
from seg_uncertainty.data.result_formats import format_of
from seg_uncertainty.findings.order import choose_order
from seg_uncertainty.handoff.doubt import Doubt, clear
from seg_uncertainty.handoff.review_marks import FINE, Review
from seg_uncertainty.results.reader import Results
from seg_uncertainty.results.records import ImageRecord

# Of one raster, so many tiles for each that is wanted stay in the running.
_SPARE = 8
_SIDE = 32
# The correlation above which a candidate loses worth. Frames of a drive fall to it in about a second.
_ALIKE = 0.7
_ASKED, _UNFAMILIAR, _OTHERS = range(3)


@dataclass(frozen=True)
class Candidate:
    """An image, or one `tile` of it. `asked` is a mark that puts it ahead of those without one."""

    record: ImageRecord
    review: Review
    worth: float
    reason: str
    tile: Window | None = None
    asked: str | None = None

    @property
    def name(self) -> str:
        return self.record.name

    @property
    def window(self) -> Window:
        return self.tile or whole(self.record.shape)


def candidates(
    results: Results, records: Sequence[ImageRecord], reviews: Mapping[str, Review], side: int, count: int
) -> list[Candidate]:
    doubt = Doubt(results)
    found: list[Candidate] = []
    records = [record for record in records if record.columns.pixels]
    for record, worth in zip(records, _worths(results, records), strict=True):
        review = reviews.get(record.name, Review())
        marks = [review.mark, *(mark for _, mark in review.flagged)]
        asked = next((mark for mark in marks if mark not in (None, FINE)), None)
        if review.mark == FINE and not asked:
            continue
        image = Candidate(record, review, *worth, asked=asked)
        if review.fine or max(record.shape[:2]) > side:
            found += _tiles(image, doubt, side, _SPARE * count)
        else:
            found.append(image)
    return found


def _worths(results: Results, records: Sequence[ImageRecord]) -> list[tuple[float, str]]:
    """Each image's, with its reason, by the figure that orders the folder."""
    run = results.run_record
    if run.subject == "masks":
        return [
            (record.columns.score or 0.0, f"place {place} among the masks that are likely wrong")
            for place, record in enumerate(records, start=1)
        ]
    asked = run.settings.get("rank_by")
    maps = records[0].columns.maps if records else []
    ranked_by = run.ranked_by if run.ranked_by in DICE_ORDERS else choose_order(asked, maps).images
    worths = [_worth(record, ranked_by) for record in records]
    if asked or ranked_by != "confidence":
        return worths
    # A network's own doubt misses many of the errors along outlines.
    outlines = [_outline(results, record) for record in records]
    # Over the folder, the two count alike.
    weight = sum(worth for worth, _ in worths) / (sum(outlines) or 1)
    return [
        (worth + weight * outline, f"{reason}, and {counted(outline, 'pixel')} of outline")
        for (worth, reason), outline in zip(worths, outlines, strict=True)
    ]


def _outline(results: Results, record: ImageRecord) -> int:
    """The pairs of neighbouring pixels with data whose labels differ."""
    length = 0
    with results.open_labels(record) as saved:
        for block in saved.blocks():
            for axis, part in enumerate(block):
                # With the last line of the block before it.
                window = (*block[:axis], slice(max(0, part.start - 1), part.stop), *block[axis + 1 :])
                labels = np.moveaxis(saved.read(window)[0][..., 0], axis, 0)
                known = labels != results.run_record.void
                length += int(np.count_nonzero((labels[1:] != labels[:-1]) & known[1:] & known[:-1]))
    return length


def _worth(record: ImageRecord, ranked_by: str) -> tuple[float, str]:
    """The Dice that it lacks, or else its summed doubt, which is an expected count of wrong pixels."""
    if ranked_by in DICE_ORDERS:
        dice, title = record.columns.get(ranked_by), ranked_by.replace("_dice", " Dice")
        if dice is None:  # there is nothing to score, or the estimate is not fit to be shown
            return record.columns.score or 0.0, f"its place in the order of {title}"
        return 1 - dice, f"{title} of {dice:.2f}"
    mean = record.columns.mean(ranked_by)
    reason = f"mean {ranked_by} of {mean:.3g}"
    if ranked_by == "error_probability":
        reason = f"{mean:.1%} expected to be wrong"
    return max(0.0, MAPS[ranked_by].doubt(mean)) * record.columns.pixels, reason


def _tiles(image: Candidate, doubt: Doubt, side: int, most: int) -> Iterator[Candidate]:
    """They share the image's worth as they share its doubt, of which the regions marked fine keep none."""
    record, review = image.record, image.review
    cut = format_of(record.kind).windowed
    if not cut and not review.fine:
        yield image
        return
    # Tiles are of one size to within a pixel, so that none is a sliver.
    counts = [math.ceil(size / side) if cut else 1 for size in record.shape]
    edges = [np.arange(n + 1) * size // n for n, size in zip(counts, record.shape, strict=True)]
    sums, total = np.zeros(counts), 0.0
    for window, values in doubt.blocks(record):
        total += values.sum(dtype=float)
        clear(values, window, review.fine)
        _add(sums, edges, window, values)
    if sums.size == 1:
        yield replace(image, worth=image.worth * sums.item() / (total or 1))
        return
    order = np.argsort(-sums, axis=None, kind="stable")[:most]
    ranked = [tuple(map(int, np.unravel_index(index, counts))) for index in order]
    doubtful = [] if review.mark == FINE else [place for place in ranked if sums[place]]
    asked = {ranked[0]: review.mark} if review.mark not in (None, FINE) else {}
    for box, mark in review.flagged:
        # The middle of a region's box may hold none of it, so take the crossed tile with the most doubt.
        crossed = tuple(_crossed(part, along) for part, along in zip(box, edges, strict=True))
        best = np.unravel_index(sums[crossed].argmax(), sums[crossed].shape)
        asked[tuple(int(part.start + at) for part, at in zip(crossed, best, strict=True))] = mark
    for place in dict.fromkeys([*asked, *doubtful]):
        tile = tuple(
            slice(int(along[at]), int(along[at + 1])) for along, at in zip(edges, place, strict=True)
        )
        share = sums[place] / (total or 1)
        reason = f"{100 * share:.3g}% of the doubt in its raster; {image.reason} there"
        yield replace(image, worth=image.worth * share, reason=reason, tile=tile, asked=asked.get(place))


def _crossed(part: slice, edges: np.ndarray) -> slice:
    """The tiles that a stretch of pixels reaches."""
    return slice(int(np.searchsorted(edges, part.start, "right")) - 1, int(np.searchsorted(edges, part.stop)))


def _add(sums: np.ndarray, edges: Sequence[np.ndarray], window: Window, values: np.ndarray) -> None:
    """Add a block's values to the sums of the tiles that it reaches."""
    crossed = tuple(_crossed(part, along) for part, along in zip(window, edges, strict=True))
    for axis, (part, along, tiles) in enumerate(zip(window, edges, crossed, strict=True)):
        values = np.add.reduceat(values, (along[tiles] - part.start).clip(0), axis, float)
    sums[crossed] += values


class _Waiting(NamedTuple):
    """A candidate in the queue, where the least comes first.

    Attributes:
        compared: How many of the chosen it has been compared with.
        share: How much of its worth they have left it.
    """

    group: int
    negated_worth: float
    number: int
    compared: int = 0
    share: float = 1.0


def choose(results: Results, candidates: Sequence[Candidate], count: int) -> list[Candidate]:
    doubt = Doubt(results)
    thumbnails = cache(lambda number: _thumbnails(results, doubt, candidates[number]))
    count = min(count, len(candidates))
    chosen: list[Candidate] = []
    of_chosen = np.empty((count, 2, _SIDE**2), np.float32)
    # The scores of unfamiliar images may be far too low, so they get at least their share of the places.
    reserved = math.ceil(count * sum(map(_is_unfamiliar, candidates)) / len(candidates))
    # A candidate's worth only falls, so it is looked at again only when it reaches the top.
    queue = [_Waiting(_group(each), -each.worth, number) for number, each in enumerate(candidates)]
    heapq.heapify(queue)
    while len(chosen) < count:
        top = heapq.heappop(queue)
        candidate = candidates[top.number]
        if top.group == _UNFAMILIAR and reserved <= 0:
            heapq.heappush(queue, top._replace(group=_OTHERS))
        elif top.group != _ASKED and top.compared < len(chosen):
            share = min(top.share, _share_left(thumbnails(top.number), of_chosen[top.compared : len(chosen)]))
            heapq.heappush(
                queue, _Waiting(top.group, -candidate.worth * share, top.number, len(chosen), share)
            )
        else:
            of_chosen[len(chosen)] = thumbnails(top.number)
            reserved -= _is_unfamiliar(candidate)
            chosen.append(replace(candidate, reason=_reason(candidate, top.share)))
    return chosen


def _share_left(thumbnails: np.ndarray, others: np.ndarray) -> float:
    """0 beside an exact copy, and 1 or more if no other is alike in both picture and doubt."""
    # Between unit vectors, half the squared distance is one less the correlation.
    distances = np.square(others - thumbnails).sum(axis=-1) / 2
    return float(distances.max(axis=1).min()) / (1 - _ALIKE)


def _reason(candidate: Candidate, share: float) -> str:
    phrases = []
    if candidate.asked:
        phrases.append(f"marked '{candidate.asked}'")
    if _is_unfamiliar(candidate):
        phrases.append("unlike the calibration's images")
    phrases.append(candidate.reason)
    if share < 0.5:
        phrases.append("much like one above")
    return "; ".join(phrases)


def _is_unfamiliar(candidate: Candidate) -> bool:
    return candidate.record.columns.unfamiliar


def _group(candidate: Candidate) -> int:
    if candidate.asked:
        return _ASKED
    return _UNFAMILIAR if _is_unfamiliar(candidate) else _OTHERS


def picture_thumbnail(results: Results, candidate: Candidate) -> np.ndarray:
    record = candidate.record
    rows, columns = candidate.window[:2]
    height, width = record.shape[:2]
    path = results.folder.preview(record.name, "image")
    with reading(path), Image.open(path) as preview:
        left, right = (at * preview.width / width for at in (columns.start, columns.stop))
        top, bottom = (at * preview.height / height for at in (rows.start, rows.stop))
        box = left, top, right, bottom
        return np.asarray(preview.convert("F").resize((_SIDE, _SIDE), Image.Resampling.BILINEAR, box))


def _thumbnails(results: Results, doubt: Doubt, candidate: Candidate) -> np.ndarray:
    """Its picture and its doubt, each small, centred and of length 1."""
    picture = picture_thumbnail(results, candidate)
    values = doubt.window(candidate.record, candidate.window)
    flat = values.reshape(*values.shape[:2], -1).sum(axis=-1)
    both = np.stack([picture, cv2.resize(flat, (_SIDE, _SIDE), interpolation=cv2.INTER_AREA)]).reshape(2, -1)
    both = both - both.mean(axis=1, keepdims=True)
    return both / np.linalg.norm(both, axis=1, keepdims=True).clip(1e-12)
