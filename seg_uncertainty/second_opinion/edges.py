"""Moving the outlines of coarse fields to the edges of their picture: a joint bilateral filter."""

import torch
from torch import Tensor
from torch.nn import functional as F

# A colour difference of this many of the picture's standard deviations is an edge.
_EDGE = 0.15
_STEPS = (1, 3, 2)


def along_edges(fields: Tensor, pictures: Tensor) -> Tensor:
    """`(B, F, h, w)` at twice the size, each cell averaged with those nearby that have its colour."""
    fields = F.interpolate(fields, scale_factor=2, mode="bilinear")
    guide = F.interpolate(pictures, fields.shape[2:], mode="bilinear", antialias=True)
    guide = guide / (_EDGE * guide.std(dim=(1, 2, 3), keepdim=True, correction=0) + 1e-6)
    for step in _STEPS:
        for axis in (2, 3):
            if (length := fields.shape[axis] - step) < 1:
                continue
            gap = guide.narrow(axis, 0, length) - guide.narrow(axis, step, length)
            weight = gap.square_().mean(dim=1, keepdim=True).mul_(-0.5).clamp_min_(-30).exp_()
            sums, totals = fields.clone(), torch.ones_like(fields[:, :1])
            for here, there in ((0, step), (step, 0)):
                sums.narrow(axis, here, length).addcmul_(fields.narrow(axis, there, length), weight)
                totals.narrow(axis, here, length).add_(weight)
            fields = sums.div_(totals)
    return fields
