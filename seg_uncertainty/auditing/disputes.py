"""What a prediction holds against one mask: at each pixel, for each pair of classes, and in patches."""

import math
from collections import Counter
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING

import numpy as np
from scipy import ndimage

from seg_uncertainty.core.classes import VOID
from seg_uncertainty.core.windows import Window, relative, widened
from seg_uncertainty.findings.pieces import blocks_of, find_pieces, strongest
from seg_uncertainty.findings.regions import (
    LEAST_PIXELS,
    SLIVER_REACH,
    Listed,
    label_error_of,
    pair_keys,
    pair_of,
    without_slivers,
)
from seg_uncertainty.results.full_fields import FullFields

if TYPE_CHECKING:  # `heatmaps` needs no torch
    from seg_uncertainty.core.prediction import Block

LABEL_DOUBT = "label_doubt"

# Saved probabilities are often exactly 0.
_LEAST = 1e-5
# A patch is listed where another class is 3 times as probable as its label, or 100 times if it is thin.
_LISTED, _LISTED_IF_THIN = math.log(3), math.log(100)
_SLIVER_WEIGHT, _MOST_PAIRS = 0.1, 32
# How far off a judge may put an outline: this share of the longest side, within these bounds in pixels.
_REACH, _REACH_BOUNDS = 0.02, (3, 32)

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


def disputes_of(fields: FullFields) -> list[Dispute]:
    """The pairs of classes that have most evidence, which is the squared doubt, summed over a patch.

    A pair's evidence is that of its strongest patch.
    """
    labelled = sum(np.count_nonzero(is_labelled(fields, block)) for block in blocks_of(fields.shape))
    totals, strengths = Counter[int](), dict[int, float]()
    for table in find_pieces(fields.shape, partial(_differences, fields)):
        # By the root of its size: a large patch is often one mistake of the judge's, many times over.
        scaled = table["remote_evidence"] / np.sqrt(table["pixels"] * float(labelled))
        for key in np.unique(table["key"]).tolist():
            own = table["key"] == key
            totals[key] += table["evidence"][own].sum()
            strengths[key] = max(strengths.get(key, 0), float(scaled[own].max()))
    return [(*pair_of(key), strengths[key]) for key, _ in totals.most_common(_MOST_PAIRS)]


def disputed_patches(fields: FullFields, limit: int) -> Listed:
    """The patches that have most evidence. Each is of one pair of classes."""

    def read(window: Window) -> tuple[np.ndarray, dict[str, np.ndarray]]:
        around = widened(window, SLIVER_REACH, fields.shape)
        pairs, doubt, evidence = _evidence(fields, around)
        keys = np.where(doubt > _LISTED_IF_THIN, pairs, without_slivers(pairs * (doubt > _LISTED)))
        inner = relative(window, around)
        return keys[inner], {"evidence": evidence[inner]}

    large = (table[table["pixels"] >= LEAST_PIXELS] for table in find_pieces(fields.shape, read))
    patches, unlisted = strongest(large, "evidence", limit)
    return Listed([label_error_of(fields, patch, patch["evidence"]) for patch in patches], unlisted)


def is_labelled(fields: FullFields, window: Window) -> np.ndarray:
    assert fields.target is not None
    return (fields.labels[window] != VOID) & (fields.target[window] != VOID)


def _evidence(fields: FullFields, window: Window) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The key of the mask's and the predicted class where these differ, the doubt, and the evidence."""
    assert fields.target is not None
    labels, target, doubt = fields.labels[window], fields.target[window], fields.maps[LABEL_DOUBT][window]
    differing = (labels != target) & (labels != VOID) & (target != VOID)
    weights = np.where(without_slivers(differing), np.float32(1), np.float32(_SLIVER_WEIGHT))
    return pair_keys(target, labels, differing), doubt, doubt**2 * weights


def _differences(fields: FullFields, window: Window) -> tuple[np.ndarray, dict[str, np.ndarray]]:
    """For `find_pieces`. Beside what the mask draws of a class, the judge only disputes an outline.

    So `remote_evidence` grows from nothing there to all of the evidence out of its reach.
    """
    assert fields.target is not None
    reach = float(np.clip(_REACH * max(fields.shape), *_REACH_BOUNDS))
    around = widened(window, SLIVER_REACH, fields.shape)
    pairs, _, evidence = (each[relative(window, around)] for each in _evidence(fields, around))
    around = widened(window, math.ceil(reach), fields.shape)
    labels, target, remote = fields.labels[window], fields.target[around], evidence.copy()
    for predicted in np.unique(labels[pairs != 0]):
        if (drawn := target == predicted).any():
            own = labels == predicted
            distance = ndimage.distance_transform_cdt(~drawn)[relative(window, around)]
            remote[own] *= np.minimum(distance[own] / reach, 1)
    return pairs, {"evidence": evidence, "remote_evidence": remote}
