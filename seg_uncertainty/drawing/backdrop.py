"""Any image as 8-bit RGB, to lie under a heatmap."""

import numpy as np

from seg_uncertainty.core.display import display_range
from seg_uncertainty.drawing.scales import NO_DATA_COLOR

# In Hounsfield units.
_AIR, _BELOW_AIR = -1024, -1500


def backdrop(pixels: np.ndarray, valid: np.ndarray | None = None, *, stretch: bool = False) -> np.ndarray:
    """`(*spatial, C)` of any dtype to `(*spatial, 3)` uint8, from the first three channels or the first.

    8-bit pixels are kept unless `stretch` is set. Others are stretched between their 1st and 99th
    percentiles, to which no-data does not count.
    """
    shown = pixels[..., : 3 if pixels.shape[-1] >= 3 else 1]
    if stretch or shown.dtype != np.uint8:
        shown = shown.astype(np.float32, order="C")
        finite = np.isfinite(shown).all(axis=-1)
        valid = finite if valid is None else valid & finite
        if stretch:
            _fill_padding(shown, valid)
        # Red, green and blue share one range, which keeps their balance. Other bands have unrelated units.
        low, high = display_range(shown, valid, joint=pixels.shape[-1] == 3)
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
    below = values[padding := (values < _BELOW_AIR) & valid[..., None]]
    if below.size and below.min() == below.max():
        values[padding] = values.min(where=~padding & valid[..., None], initial=_AIR)
