"""Finding that a whole mask lies a few pixels off, and saying so."""

import itertools
import math
from functools import cache

import numpy as np

from seg_uncertainty.auditing.disputes import is_labelled
from seg_uncertainty.core.console import counted
from seg_uncertainty.core.windows import Window, evenly_spaced, grid, whole
from seg_uncertainty.results.full_fields import FullFields
from seg_uncertainty.results.records import ImageRecord

# So many differing pixels are added to both counts, since a few may agree by chance.
_CHANCE = 20
_LEAST_GAIN = 0.1
# A lesser gain often comes by chance, with an error of another kind.
_SHIFTED = 0.3
# An input with more pixels is judged by some windows of these sides, which together have as many.
_PIXELS, _WINDOW_SIDES = 2**21, {2: (512, 512), 3: (128, 128, 32)}
_DIRECTIONS = {"x": ("to the left", "to the right"), "y": ("up", "down")}


def shift_of(fields: FullFields) -> dict[str, float]:
    """Columns of images.csv: how far the mask lies off, and the share of the disagreement that this explains.

    It climbs from no shift in ever smaller steps. One pixel is an outline drawn a little off, and gives 0.
    """
    assert fields.target is not None
    samples = [(fields.labels[at], fields.target[at], is_labelled(fields, at)) for at in _windows(fields)]
    sides = np.max([labels.shape for labels, _, _ in samples], axis=0).tolist()

    @cache
    def gain(offset: tuple[int, ...]) -> float:
        if any(4 * abs(by) > side for by, side in zip(offset, sides, strict=True)):
            return 0
        before, after = np.sum([_differing(*sample, offset) for sample in samples], axis=0)
        return 1 - (after + _CHANCE) / (before + _CHANCE)

    best, units = (0,) * len(sides), np.eye(len(sides), dtype=int)
    for step in (2**power for power in reversed(range((max(sides) // 32 + 1).bit_length()))):
        while True:
            around = (
                tuple((best + by * unit).tolist()) for unit, by in itertools.product(units, (step, -step))
            )
            if gain(better := max(around, key=gain)) <= gain(best):
                break
            best = better
    if gain(best) < _LEAST_GAIN or max(map(abs, best)) < 2:
        best = (0,) * len(sides)
    axes = zip("xyz", best[::-1] if len(best) == 2 else best, strict=False)
    return {f"shift_{axis}": by for axis, by in axes} | {"shift_gain": round(float(gain(best)), 4)}


def shift_gain(record: ImageRecord) -> float:
    return record.columns.get("shift_gain") or 0


def is_shifted(record: ImageRecord) -> bool:
    return shift_gain(record) >= _SHIFTED


def shift_in_words(record: ImageRecord) -> str:
    """Such as "5 pixels to the right and 1 pixel up"."""
    steps = {axis: int(by) for axis in "xyz" if (by := record.columns.get(f"shift_{axis}"))}
    if len(record.shape) == 3:
        return " and ".join(f"{by:+} along {axis}" for axis, by in steps.items()) + ", in voxels"
    return " and ".join(
        f"{counted(abs(by), 'pixel')} {_DIRECTIONS[axis][by > 0]}" for axis, by in steps.items()
    )


def _windows(fields: FullFields) -> list[Window]:
    """The whole input, or evenly spaced windows among those in which the mask is disputed."""
    assert fields.target is not None
    if math.prod(fields.shape) <= _PIXELS:
        return [whole(fields.shape)]
    sides = _WINDOW_SIDES[len(fields.shape)]
    windows = list(grid(fields.shape, sides))
    disputed = [
        at for at in windows if ((fields.labels[at] != fields.target[at]) & is_labelled(fields, at)).any()
    ]
    return evenly_spaced(disputed or windows, _PIXELS // math.prod(sides))


def _differing(
    labels: np.ndarray, target: np.ndarray, labelled: np.ndarray, offset: tuple[int, ...]
) -> tuple[int, int]:
    """The pixels that differ as the mask lies, and those that do once it is moved back by the offset."""
    moved, home = (
        tuple(
            slice(max(0, by), max(0, size + min(0, by))) for by, size in zip(each, labels.shape, strict=True)
        )
        for each in (offset, np.negative(offset))
    )
    both = labelled[moved] & labelled[home]
    # The lesser, so that nothing is gained by pushing a disputed object over the edge.
    before = min(np.count_nonzero(both & (target[part] != labels[part])) for part in (moved, home))
    return int(before), int(np.count_nonzero(both & (target[moved] != labels[home])))
