"""Averaging fields over their neighbourhood, within the picture's edges or across them."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional as F

# A colour difference of this many of the picture's standard deviations is an edge.
_EDGE = 0.15
_FILTER_STEPS = (1, 3, 2)


def along_edges(fields: Tensor, pictures: Tensor) -> Tensor:
    """A joint bilateral filter, which moves the outlines of coarse fields to the edges of their picture.

    It gives `(B, F, h, w)` at twice the size, each cell averaged with those nearby that have its colour.
    """
    fields = F.interpolate(fields, scale_factor=2, mode="bilinear")
    guide = F.interpolate(pictures, fields.shape[2:], mode="bilinear", antialias=True)
    guide = guide / (_EDGE * guide.std(dim=(1, 2, 3), keepdim=True, correction=0) + 1e-6)
    return smoothed(fields, _FILTER_STEPS, guide)


def smoothed(fields: Tensor, steps: Sequence[int], guide: Tensor | None = None) -> Tensor:
    """Average `(B, F, H, W, ...)` along H and W with the pixels one step away, for each step in turn.

    With a `guide`, a neighbour counts the less the more that differs there, and little beyond 2.
    """
    for step in steps:
        for axis in (2, 3):
            length = fields.shape[axis] - step
            if length < 1:
                continue
            weight = fields.new_ones(())
            if guide is not None:
                gap = guide.narrow(axis, 0, length) - guide.narrow(axis, step, length)
                weight = gap.square_().mean(dim=1, keepdim=True).mul_(-0.5).clamp_min_(-30).exp_()
            sums, totals = fields.clone(), torch.ones_like(fields[:, :1])
            for here, there in ((0, step), (step, 0)):
                sums.narrow(axis, here, length).addcmul_(fields.narrow(axis, there, length), weight)
                totals.narrow(axis, here, length).add_(weight)
            fields = sums.div_(totals)
    return fields


def steps_up_to(longest: float) -> list[int]:
    """Each is three times the one before, so that together they fill a box with no gaps."""
    steps: list[int] = []
    while longest > 0.5:
        steps.insert(0, round(longest))
        longest /= 3
    return steps
