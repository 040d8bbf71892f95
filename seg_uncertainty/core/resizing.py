"""The one way that images are brought to a network's size, in training and in prediction alike."""

import math
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from seg_uncertainty.core.errors import InputError
from seg_uncertainty.core.limits import MAX_PIXELS
from seg_uncertainty.core.windows import Window


def check_resizable(shape: Sequence[int]) -> None:
    if math.prod(shape) > MAX_PIXELS:
        raise InputError(f"--resize takes inputs of up to {MAX_PIXELS:,} pixels; use --tile instead")


def resize_images(images: Tensor, sides: Sequence[int]) -> Tensor:
    """`(B, C, *spatial)`, linearly. Pictures are antialiased, as by Pillow and torchvision."""
    flat = len(sides) == 2
    return F.interpolate(images, tuple(sides), mode="bilinear" if flat else "trilinear", antialias=flat)


def enlarged_window(fields: Tensor, shape: Sequence[int], window: Window) -> Tensor:
    """A window of `(B, F, *spatial)` fields that are interpolated linearly to `shape`."""
    for dim, (size, part) in enumerate(zip(shape, window, strict=True), 2):
        centres, last = torch.arange(part.start, part.stop, dtype=torch.float64) + 0.5, fields.shape[dim] - 1
        places = (centres * (last + 1) / size - 0.5).clamp(0, last).to(fields.device)
        before, after = (fields.index_select(dim, at.long()) for at in (places.floor(), places.ceil()))
        fields = before.lerp_(after, places.frac().float().view(-1, *[1] * (fields.ndim - dim - 1)))
    return fields
