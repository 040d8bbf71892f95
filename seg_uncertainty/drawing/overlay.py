"""A heatmap over its image."""

import sys
from collections.abc import Sequence
from typing import Any

import cv2
import numpy as np

from seg_uncertainty.core.errors import InputError
from seg_uncertainty.drawing.backdrop import backdrop
from seg_uncertainty.drawing.scales import TOP, Scale, color_table, fitted_scale

# The heatmap's opacity at each level: the image shows where the model is sure, and at no-data.
_OPACITY = np.append(np.interp(np.linspace(0, 1, TOP + 1), [0, 0.6, 1], [0.35, 0.8, 0.9]), 0)[:, None]
_IMAGE_SHARE = np.rint(255 * (1 - _OPACITY)).astype(np.uint8).repeat(3, axis=1)


def overlay(
    image: Any,
    heatmap: Any,
    map: str = "variance",
    limits: Sequence[float] | str | None = None,
    *,
    colormap: str = "inferno",
) -> np.ndarray:
    """Draw a heatmap over its image, and return `(H, W, 3)` uint8 RGB.

    Args:
        image: An array, tensor or Pillow image: `(H, W)`, `(H, W, C)` or `(C, H, W)`. 8-bit pixels and
            floats from 0 to 1 are shown as they are; others, such as normalised ones, are stretched.
        heatmap: `(H, W)`, such as `prediction.variance[0]`. Where it is NaN, only the image shows.
        map: Which map it is. This picks the fixed scale that result folders use.
        limits: `(low, high)` in place of that scale's ends, or `"auto"` to fit them to this heatmap.
        colormap: A Matplotlib colormap's name.

    >>> su.overlay(torch.rand(3, 16, 24), torch.rand(16, 24), map="entropy").shape
    (16, 24, 3)
    """
    scale, values = Scale.of(map), _array(heatmap, "heatmap")
    if values.ndim == 3 and len(values) == 1:
        values = values[0]
    if values.ndim != 2 or not values.size:
        raise InputError(f"the heatmap must be (H, W), not {values.shape}; pick one image, or one slice")
    if limits is not None:
        auto = isinstance(limits, str) and limits == "auto"
        scale = fitted_scale(map, [values]) if auto else scale.with_limits(limits)
    pixels = _channels_last(_array(image, "image"), values.shape)
    if pixels.dtype.kind == "f" and pixels.min() >= 0 and pixels.max() <= 1:
        pixels = np.rint(pixels * 255).astype(np.uint8)
    return blend(backdrop(pixels), scale.levels(values), colormap)


def blend(picture: np.ndarray, levels: np.ndarray, colormap: str) -> np.ndarray:
    """`picture` is `(H, W, 3)` uint8, and `levels` comes from a `Scale`."""
    colors = paint(levels, np.rint(color_table(colormap) * _OPACITY).astype(np.uint8))
    return cv2.add(cv2.multiply(picture, paint(levels, _IMAGE_SHARE), scale=1 / 255), colors)


def paint(levels: np.ndarray, table: np.ndarray) -> np.ndarray:
    """`table[levels]` for a `(256, 3)` table, several times faster."""
    return cv2.applyColorMap(np.ascontiguousarray(levels), table[:, None])


def _array(value: Any, what: str) -> np.ndarray:
    torch = sys.modules.get("torch")
    if torch is not None and isinstance(value, torch.Tensor):
        value = value.detach().cpu()
        value = (value.float() if value.is_floating_point() else value).numpy()
    elif getattr(value, "mode", None) in ("P", "PA", "CMYK", "YCbCr", "HSV"):
        value = value.convert("RGB")
    array = np.asarray(value)
    if array.dtype.kind not in "buif":
        raise InputError(f"the {what} must be an array or tensor of numbers, not a {type(value).__name__}")
    return array


def _channels_last(pixels: np.ndarray, size: tuple[int, ...]) -> np.ndarray:
    if pixels.ndim == 4 and len(pixels) == 1:
        pixels = pixels[0]
    if pixels.shape == size:
        return pixels[..., None]
    if pixels.ndim == 3 and pixels.shape[:2] == size:
        return pixels
    if pixels.ndim == 3 and pixels.shape[1:] == size:
        return pixels.transpose(1, 2, 0)
    raise InputError(
        f"the image is {pixels.shape} and the heatmap {size}; they must have one height and width"
    )
