"""The one way that images are brought to a network's size, in training and in prediction alike."""

import math
from collections.abc import Sequence
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from seg_uncertainty.core.errors import InputError
from seg_uncertainty.core.limits import MAX_PIXELS
from seg_uncertainty.core.resize_rule import Resize, ResizeRule, sides_at
from seg_uncertainty.core.windows import Window

# Pixels further than this from a whole number were not made from 8 bits.
_OFF_LEVEL = 1e-3


def check_resizable(shape: Sequence[int]) -> None:
    if math.prod(shape) > MAX_PIXELS:
        raise InputError(f"--resize takes inputs of up to {MAX_PIXELS:,} pixels; use --tile instead")


def resize_images(images: Tensor, resize: Resize) -> Tensor:
    """`(B, C, *spatial)`, linearly unless a rule says otherwise. Pictures are antialiased, as by Pillow."""
    sides = sides_at(resize, images.shape[2:])
    check_resizable(sides)
    if len(sides) == 3:
        return F.interpolate(images, sides, mode="trilinear")
    if not isinstance(resize, ResizeRule):
        return F.interpolate(images, sides, mode="bilinear", antialias=True)
    interpolate = partial(
        F.interpolate, size=sides, mode="bicubic" if resize.cubic else "bilinear", antialias=True
    )
    scaling = resize.rounds_under
    if scaling is None or max(len(scaling.mean), len(scaling.std)) not in (1, images.shape[1]):
        return interpolate(images)
    mean, std = (
        images.new_tensor(values).view(-1, 1, 1) * (scaling.max_value or 255)
        for values in (scaling.mean, scaling.std)
    )
    pixels = torch.addcmul(mean, images, std)
    levels = pixels.round().clamp_(0, 255)
    if pixels.sub_(levels).abs_().max() > _OFF_LEVEL:
        return interpolate(images)
    # Only the CPU interpolates 8 bits.
    return (interpolate(levels.to("cpu", torch.uint8)).to(images) - mean) / std


def enlarged_window(fields: Tensor, shape: Sequence[int], window: Window) -> Tensor:
    """A window of `(B, F, *spatial)` fields that are interpolated linearly to `shape`."""
    for dim, (size, part) in enumerate(zip(shape, window, strict=True), 2):
        centres = torch.arange(part.start, part.stop, dtype=torch.float64) + 0.5
        last = fields.shape[dim] - 1
        places = (centres * (last + 1) / size - 0.5).clamp(0, last).to(fields.device)
        before, after = (fields.index_select(dim, at.long()) for at in (places.floor(), places.ceil()))
        fields = before.lerp_(after, places.frac().float().view(-1, *[1] * (fields.ndim - dim - 1)))
    return fields
