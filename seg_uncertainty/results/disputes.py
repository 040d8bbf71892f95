"""What a prediction holds against one mask: at each pixel, for each pair of classes, and as patches."""

import math
from dataclasses import replace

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
    return block._replace(prediction=replace(found, _suggested=target, extra_maps={LABEL_DOUBT: doubt}))


def disputes_of(fields: Fields, limit: int) -> tuple[list[Dispute], list[Region]]:
    """The pairs of classes and the patches that have most evidence, which is the squared doubt.

    A pair's is a mean over the labelled pixels, and a patch's a sum. Each patch is of one pair.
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
    disputes, found = [], list[Region]()
    for index in np.argsort(-totals, kind="stable")[:_MOST_PAIRS]:
        given, predicted = divmod(int(pairs[index]), base)
        disputes.append((given, predicted, float(totals[index] / labelled.sum())))
        own = np.where(codes == pairs[index], doubt, 0)
        patches, _ = ndimage.label(listed := without_slivers(own > _LISTED) | (own > _LISTED_IF_THIN))
        sizes, sums = (np.bincount(patches[listed], weights)[1:] for weights in (None, evidence[listed]))
        boxes, large = ndimage.find_objects(patches), np.flatnonzero(sizes >= _LEAST_CELLS)
        found += [
            region_in(fields, boxes[n], patches[boxes[n]] == n + 1, sums[n]) | {"labelled": given}
            for n in large[np.argsort(-sums[large], kind="stable")[:limit]]
        ]
    return disputes, sorted(found, key=lambda region: -region["score"])[:limit]
