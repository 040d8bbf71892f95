"""What can be chosen, and what labelling it is worth: each image, or the tiles of a large raster."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from seg_uncertainty.core.console import counted
from seg_uncertainty.core.maps import BY_DICE, MAPS
from seg_uncertainty.core.windows import Window, whole
from seg_uncertainty.data.formats.source import reading
from seg_uncertainty.data.result_formats import format_of
from seg_uncertainty.handoff.doubt import Doubt, clear
from seg_uncertainty.handoff.review import FINE, Review
from seg_uncertainty.results.reader import Results, Row
from seg_uncertainty.results.state import Record

# Of one raster, so many tiles for each that is wanted stay in the running.
_SPARE = 8


@dataclass(frozen=True)
class Candidate:
    """An image, or one `tile` of it. `asked` is a mark that puts it ahead of those without one."""

    row: Row
    review: Review
    worth: float
    reason: str
    tile: Window | None = None
    asked: str | None = None

    @property
    def name(self) -> str:
        return self.row["name"]

    def window(self, record: Record) -> Window:
        return self.tile or whole(record.shape)


def candidates(results: Results, reviews: Mapping[str, Review], side: int, count: int) -> list[Candidate]:
    doubt, found = Doubt(results), list[Candidate]()
    rows = [row for row in results.images if row["pixels"]]
    for row, worth in zip(rows, _worths(results, rows), strict=True):
        review = reviews.get(row["name"], Review())
        flags = [mark for mark in (review.mark, *(mark for _, mark in review.flagged)) if mark]
        asked = next((mark for mark in flags if mark != FINE), None)
        if review.mark == FINE and not asked:
            continue
        image = Candidate(row, review, *worth, asked=asked)
        if review.fine or max(row["width"], row["height"]) > side:
            found += _parts(image, results._record(row["name"]), doubt, side, _SPARE * count)
        else:
            found.append(image)
    return found


def _worths(results: Results, rows: Sequence[Row]) -> list[tuple[float, str]]:
    """Each image's, with its reason. A network's own doubt misses many of the errors along outlines."""
    order = dict(results.run.get("settings") or {}).get("rank_by")
    worths = [_worth(results.run, order, row) for row in rows]
    if order or results.run["identity"].get("audit") or "mean_error_probability" in results.images[0]:
        return worths
    outlines = [_outline(results, results._record(row["name"])) for row in rows]
    # Over the folder, the two count alike.
    weight = sum(worth for worth, _ in worths) / (sum(outlines) or 1)
    return [
        (worth + weight * outline, f"{reason}, and {counted(outline, 'pixel')} of outline")
        for (worth, reason), outline in zip(worths, outlines, strict=True)
    ]


def _outline(results: Results, record: Record) -> int:
    """The pairs of neighbouring pixels with data whose labels differ."""
    path, length = results._folder.labels(record.name, record.kind), 0
    with reading(path), format_of(record.kind).open_labels(path) as saved:
        for block in saved.blocks():
            for axis, part in enumerate(block):
                # With the last line of the block before it.
                window = (*block[:axis], slice(max(0, part.start - 1), part.stop), *block[axis + 1 :])
                labels = np.moveaxis(saved.read(window)[0][..., 0], axis, 0)
                known = labels != results.run["void"]
                length += int(np.count_nonzero((labels[1:] != labels[:-1]) & known[1:] & known[:-1]))
    return length


def _worth(run: Row, order: str | None, row: Row) -> tuple[float, str]:
    """The expected count of wrong pixels, unless the folder has a better order or was given another."""
    if run["identity"].get("audit"):
        return row["score"] or 0.0, f"place {row['rank']} among the masks that are likely wrong"
    if order == BY_DICE or (not order and run.get("best_order") == BY_DICE and run["background"] is not None):
        dice = 1.0 if row[BY_DICE] is None else row[BY_DICE]
        return 1 - dice, f"predicted Dice of {dice:.2f}"
    map = order or ("error_probability" if "mean_error_probability" in row else "confidence")
    mean = row[f"mean_{map}"]
    reason = f"{mean:.1%} expected to be wrong" if map == "error_probability" else f"mean {map} of {mean:.3g}"
    return max(0.0, MAPS[map].doubt(mean)) * row["pixels"], reason


def _parts(image: Candidate, record: Record, doubt: Doubt, side: int, most: int) -> Iterator[Candidate]:
    """They share the image's worth as they share its doubt, of which the regions marked fine keep none."""
    cut, review = format_of(record.kind).windowed, image.review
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
    places = [place for place in ranked if sums[place]]
    asked = {ranked[0]: review.mark} if review.mark not in (None, FINE) else {}
    for box, mark in review.flagged:
        # The middle of a region's box may hold none of it, so take the crossed tile with the most doubt.
        crossed = tuple(_crossed(part, along) for part, along in zip(box, edges, strict=True))
        best = np.unravel_index(sums[crossed].argmax(), sums[crossed].shape)
        asked[tuple(int(part.start + at) for part, at in zip(crossed, best, strict=True))] = mark
    for place in dict.fromkeys([*asked, *places * (review.mark != FINE)]):
        tile = tuple(slice(*map(int, along[at : at + 2])) for along, at in zip(edges, place, strict=True))
        share = sums[place] / (total or 1)
        reason = f"{100 * share:.3g}% of the doubt in its raster; {image.reason} there"
        yield replace(image, worth=image.worth * share, reason=reason, tile=tile, asked=asked.get(place))


def _crossed(part: slice, edges: np.ndarray) -> slice:
    """The tiles that a stretch of pixels reaches."""
    return slice(int(np.searchsorted(edges, part.start, "right")) - 1, int(np.searchsorted(edges, part.stop)))


def _add(sums: np.ndarray, edges: Sequence[np.ndarray], window: Window, values: np.ndarray) -> None:
    crossed = tuple(_crossed(part, along) for part, along in zip(window, edges, strict=True))
    for axis, (part, along, tiles) in enumerate(zip(window, edges, crossed, strict=True)):
        values = np.add.reduceat(values, (along[tiles] - part.start).clip(0), axis, float)
    sums[crossed] += values
