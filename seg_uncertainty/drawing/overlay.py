"""A heatmap over its image."""

import sys
from collections.abc import Sequence
from numbers import Integral, Real
from typing import Any

import cv2
import numpy as np

from seg_uncertainty.core.display import display_range
from seg_uncertainty.core.errors import InputError
from seg_uncertainty.core.maps import DEFAULT_OPACITY
from seg_uncertainty.drawing.scales import NO_DATA_COLOR, TOP, Scale, color_table, fitted_scale

# Each level's share of the opacity. Sure pixels keep some, or pale colours would not show beside white.
_OPACITY_SHARE = np.interp(np.linspace(0, 1, TOP + 1), [0, 0.5, 1], [0.4, 0.9, 1])
# In Hounsfield units.
_AIR, _BELOW_AIR = -1024, -1500


def overlay(
    image: Any,
    heatmap: Any,
    map: str = "variance",
    limits: Sequence[float] | str | None = None,
    *,
    colormap: str = "inferno",
    opacity: float = DEFAULT_OPACITY,
    classes: int | None = None,
) -> np.ndarray:
    """Draw a map over its image, and return `(H, W, 3)` uint8 RGB.

    Args:
        image: An array, tensor or Pillow image: `(H, W)`, `(H, W, C)` or `(C, H, W)`. 8-bit pixels and
            floats from 0 to 1 are shown as they are; others, such as normalised ones, are stretched.
        heatmap: `(H, W)`, such as `prediction.variance[0]`. Where it is NaN, only the image shows.
        map: Which map it is. This picks the fixed scale that result folders use.
        limits: `(low, high)` in place of that scale's ends, or `"auto"` to fit them to this map.
        colormap: A Matplotlib colormap's name.
        opacity: From 0 to 1, of the map where the doubt is greatest. It is less where the network is sure.
        classes: The number of classes. With few, the scale is shorter, so that a pure guess reaches its end.

    >>> su.overlay(torch.rand(3, 16, 24), torch.rand(16, 24), map="entropy").shape
    (16, 24, 3)
    """
    if not isinstance(opacity, Real) or not 0 <= opacity <= 1:
        raise InputError(f"opacity must be a number from 0 to 1; got {opacity!r}")
    if not isinstance(classes, Integral | None):
        raise InputError(f"classes must be their number; got {classes!r}")
    scale, values = Scale.of(map, classes), _array(heatmap, "heatmap")
    if values.ndim == 3 and len(values) == 1:
        values = values[0]
    if values.ndim != 2 or not values.size:
        raise InputError(f"the heatmap must be (H, W), not {values.shape}; pick one image, or one slice")
    if limits is not None:
        auto = isinstance(limits, str) and limits == "auto"
        scale = fitted_scale(scale, [values]) if auto else scale.with_limits(limits)
    pixels = _channels_last(_array(image, "image"), values.shape)
    if pixels.dtype.kind == "f" and pixels.min() >= 0 and pixels.max() <= 1:
        pixels = np.rint(pixels * 255).astype(np.uint8)
    return blend(backdrop(pixels), scale.levels(values), colormap, opacity)


def blend(picture: np.ndarray, levels: np.ndarray, colormap: str, opacity: float) -> np.ndarray:
    """`picture` is `(H, W, 3)` uint8, and `levels` comes from a `Scale`."""
    alpha = np.append(opacity * _OPACITY_SHARE, 0)[:, None]  # no-data is not covered
    colors = np.rint(color_table(colormap) * alpha).astype(np.uint8)
    image_share = np.rint(255 * (1 - alpha)).astype(np.uint8).repeat(3, axis=1)
    dimmed = cv2.multiply(picture, paint(levels, image_share), scale=1 / 255)
    return cv2.add(dimmed, paint(levels, colors))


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


def backdrop(
    pixels: np.ndarray,
    valid: np.ndarray | None = None,
    *,
    stretch: bool = False,
    limits: Sequence[Any] | None = None,
) -> np.ndarray:
    """`(*spatial, C)` of any dtype to `(*spatial, 3)` uint8, from the first three channels or the first.

    8-bit pixels are kept unless `stretch` is set. Others are stretched between the `limits`, or else their
    1st and 99th percentiles, to which no-data does not count.
    """
    shown = pixels[..., : 3 if pixels.shape[-1] >= 3 else 1]
    if stretch or shown.dtype != np.uint8:
        shown = shown.astype(np.float32, order="C")
        finite = np.isfinite(shown).all(axis=-1)
        valid = finite if valid is None else valid & finite
        if stretch:
            _fill_padding(shown, valid)
        # Red, green and blue share one range, which keeps their balance. Other bands have unrelated units.
        low, high = limits or display_range(shown, valid, joint=pixels.shape[-1] == 3)
        np.copyto(shown, 0, where=~valid[..., None])
        np.clip(shown, low, high, out=shown)
        shown -= low
        shown *= 255 / np.where(high > low, high - low, 1)
    result = np.empty((*shown.shape[:-1], 3), np.uint8)
    result[...] = shown
    if valid is not None:
        np.copyto(result, np.array(NO_DATA_COLOR, np.uint8), where=~valid[..., None])
    return result


def _fill_padding(values: np.ndarray, valid: np.ndarray) -> None:
    """CT scanners pad their round field with one value far below air, which would wash out all else."""
    padding = (values < _BELOW_AIR) & valid[..., None]
    below = values[padding]
    if below.size and below.min() == below.max():
        values[padding] = values.min(where=~padding & valid[..., None], initial=_AIR)
