"""What a prediction holds against one mask: at each pixel, for each pair of classes, and as a shift."""

import itertools
import math
from dataclasses import replace
from functools import cache
from typing import TYPE_CHECKING

import numpy as np
from scipy import ndimage

from seg_uncertainty.core.classes import VOID
from seg_uncertainty.findings.regions import coarse, region_in, without_slivers
from seg_uncertainty.results.fields import Fields
from seg_uncertainty.results.records import Region

if TYPE_CHECKING:  # `heatmaps` needs no torch
    from seg_uncertainty.core.prediction import Block

LABEL_DOUBT = "label_doubt"

# Saved probabilities are often exactly 0.
_LEAST = 1e-5
# A patch is listed where another class is 3 times as probable as its label, or 100 times if it is thin.
_LISTED, _LISTED_IF_THIN = math.log(3), math.log(100)
_SLIVER_WEIGHT, _LEAST_CELLS, _MOST_PAIRS = 0.1, 9, 32
# How far off a judge may put an outline: this share of the longest side, or else so many cells.
_REACH, _LEAST_REACH = 0.02, 3
# In finding a shift, so many differing cells are added to both counts, since a few may agree by chance.
_CHANCE = 20
_LEAST_GAIN = 0.1

# The class in the mask, the predicted one, and the evidence.
Dispute = tuple[int, int, float]


def with_label_doubt(block: "Block") -> "Block":
    """Add the map log(p of the likeliest class / p of the mask's), which is 0 where the mask is void.

    The mask stands as the suggestion, since most of it is right and a correction should start from it.
    """
    found, target = block.prediction, block.target
    assert target is not None
    labelled = found.probs.gather(1, target.clamp_min(0)[:, None])[:, 0]
    labelled = found.confidence.where(target == VOID, labelled)
    doubt = (found.confidence / labelled.clamp_min(_LEAST)).log()
    return block._replace(prediction=replace(found, suggested_labels=target, extra_maps={LABEL_DOUBT: doubt}))


def disputes_of(fields: Fields, limit: int) -> tuple[list[Dispute], list[Region]]:
    """The pairs of classes and the patches that have most evidence, which is the squared doubt.

    Each patch is of one pair, and its evidence is a sum. A pair's is that of its strongest patch.
    """
    fields = coarse(fields, LABEL_DOUBT)
    assert fields.target is not None
    labels, target, doubt = fields.labels, fields.target, fields.maps[LABEL_DOUBT]
    labelled = (labels != VOID) & (target != VOID)
    differing, base = labelled & (labels != target), int(labels.max()) + 1
    evidence = doubt**2 * np.where(without_slivers(differing), 1, _SLIVER_WEIGHT)
    codes = np.where(differing, target.astype(np.int64) * base + labels, VOID)
    pairs, inverse = np.unique(codes[differing], return_inverse=True)
    totals = np.bincount(inverse, evidence[differing])
    remoteness = cache(lambda predicted: _remoteness(target == predicted))
    disputes, found = [], list[Region]()
    for index in np.argsort(-totals, kind="stable")[:_MOST_PAIRS]:
        given, predicted = divmod(int(pairs[index]), base)
        _, sizes, sums = _patches(inside := codes == pairs[index], evidence * remoteness(predicted))
        # By the root of its size: a large patch is often one mistake of the judge's, many times over.
        disputes.append((given, predicted, float((sums / np.sqrt(sizes * labelled.sum())).max())))
        own = np.where(inside, doubt, 0)
        patches, sizes, sums = _patches(without_slivers(own > _LISTED) | (own > _LISTED_IF_THIN), evidence)
        boxes, large = ndimage.find_objects(patches), np.flatnonzero(sizes >= _LEAST_CELLS)
        found += [
            region_in(fields, boxes[n], patches[boxes[n]] == n + 1, sums[n]).replace(labelled=given)
            for n in large[np.argsort(-sums[large], kind="stable")[:limit]]
        ]
    return disputes, sorted(found, key=lambda region: -region.score)[:limit]


def _remoteness(drawn: np.ndarray) -> np.ndarray:
    """From 0 on what is drawn to 1 out of its reach. Beside it, the judge only disputes an outline."""
    distance = ndimage.distance_transform_cdt(~drawn).astype(np.float32)  # -1 if nothing is drawn
    reach = max(_LEAST_REACH, _REACH * max(drawn.shape))
    return np.where(distance < 0, 1, np.minimum(distance / reach, 1))


def _patches(inside: np.ndarray, evidence: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The connected patches, numbered from 1, and each one's size and summed evidence."""
    patches, _ = ndimage.label(inside)
    return patches, np.bincount(patches[inside])[1:], np.bincount(patches[inside], evidence[inside])[1:]


def shift_of(fields: Fields) -> dict[str, float]:
    """Columns of images.csv: how far the mask lies off, and the share of the disagreement that this explains.

    It climbs from no shift in ever smaller steps. One pixel is an outline drawn a little off, and gives 0.
    """
    fields = coarse(fields, LABEL_DOUBT)
    assert fields.target is not None
    labels, target = fields.labels, fields.target
    labelled = (labels != VOID) & (target != VOID)
    differing = labels != target

    @cache
    def gain(offset: tuple[int, ...]) -> float:
        if any(4 * abs(by) > size for by, size in zip(offset, labels.shape, strict=True)):
            return 0
        moved, home = (
            tuple(slice(max(0, by), size + min(0, by)) for by, size in zip(each, labels.shape, strict=True))
            for each in (offset, np.negative(offset))
        )
        both = labelled[moved] & labelled[home]
        # The lesser, so that nothing is gained by pushing a disputed object over the edge.
        before = min(np.count_nonzero(both & differing[part]) for part in (moved, home))
        return 1 - (np.count_nonzero(both & (target[moved] != labels[home])) + _CHANCE) / (before + _CHANCE)

    best, units = (0,) * labels.ndim, np.eye(labels.ndim, dtype=int)
    for step in (2**power for power in reversed(range((max(labels.shape) // 32 + 1).bit_length()))):
        while True:
            around = (
                tuple((best + by * unit).tolist()) for unit, by in itertools.product(units, (step, -step))
            )
            if gain(better := max(around, key=gain)) <= gain(best):
                break
            best = better
    if gain(best) < _LEAST_GAIN or max(map(abs, best)) * fields.step < 2:
        best = (0,) * labels.ndim
    axes = zip("xyz", best[::-1] if len(best) == 2 else best, strict=False)
    return {f"shift_{axis}": by * fields.step for axis, by in axes} | {
        "shift_gain": round(float(gain(best)), 4)
    }
