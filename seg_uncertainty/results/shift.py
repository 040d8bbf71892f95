"""Finding that a mask lies beside its image."""

import itertools
from functools import cache

import numpy as np

from seg_uncertainty.core.classes import VOID
from seg_uncertainty.core.maps import LABEL_DOUBT
from seg_uncertainty.results.fields import Fields
from seg_uncertainty.results.regions import coarse

# So many differing cells are added to both counts, since a few may agree by chance.
_CHANCE = 20
_LEAST_GAIN = 0.1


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
