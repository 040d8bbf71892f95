"""What a prediction holds against one mask: at each pixel, for each pair of classes, and as patches."""

import math
from dataclasses import replace
from functools import cache

import numpy as np
import torch
from scipy import ndimage

from seg_uncertainty.core.classes import VOID
from seg_uncertainty.core.maps import LABEL_DOUBT
from seg_uncertainty.core.prediction import Block
from seg_uncertainty.results.fields import Fields
from seg_uncertainty.results.regions import Region, coarse, region_in, without_slivers

# Saved probabilities are often exactly 0.
_LEAST = 1e-5
# A patch is listed where another class is 3 times as probable as its label, or 100 times if it is thin.
_LISTED, _LISTED_IF_THIN = math.log(3), math.log(100)
_SLIVER_WEIGHT, _LEAST_CELLS, _MOST_PAIRS = 0.1, 9, 32
# How far off a judge may put an outline: this share of the longest side, or else so many cells.
_REACH, _LEAST_REACH = 0.02, 3

# The class in the mask, the predicted one, and the evidence.
Dispute = tuple[int, int, float]


def with_label_doubt(block: Block) -> Block:
    """Add the map log(p of the likeliest class / p of the mask's), which is 0 where the mask is void.

    The mask stands as the suggestion, since most of it is right and a correction should start from it.
    """
    found, target = block.prediction, block.target
    assert target is not None
    labelled = found.probs.gather(1, target.clamp_min(0)[:, None])[:, 0]
    labelled = torch.where(target == VOID, found.confidence, labelled)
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
            region_in(fields, boxes[n], patches[boxes[n]] == n + 1, sums[n]) | {"labelled": given}
            for n in large[np.argsort(-sums[large], kind="stable")[:limit]]
        ]
    return disputes, sorted(found, key=lambda region: -region["score"])[:limit]


def _remoteness(drawn: np.ndarray) -> np.ndarray:
    """From 0 on what is drawn to 1 out of its reach. Beside it, the judge only disputes an outline."""
    distance = ndimage.distance_transform_cdt(~drawn).astype(np.float32)  # -1 if nothing is drawn
    reach = max(_LEAST_REACH, _REACH * max(drawn.shape))
    return np.where(distance < 0, 1, np.minimum(distance / reach, 1))


def _patches(inside: np.ndarray, evidence: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The connected patches, numbered from 1, and each one's size and summed evidence."""
    patches, _ = ndimage.label(inside)
    return patches, np.bincount(patches[inside])[1:], np.bincount(patches[inside], evidence[inside])[1:]
