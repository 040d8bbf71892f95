"""Finding the pixels that hold no measurement."""

import math

import numpy as np

# No scan or survey measures these. -999 and -1024 are air in a CT, and 0 and 65535 are black and white.
_USUAL_FILLS = (-9999, -99999, -999999, -32767, -32768, -(2**31), 1 - 2**31)
_ABSURD = np.float64(1e30)
# Measurements that run through a usual fill value hit it by chance, in fewer than this share of pixels.
_CHANCE = 0.001


def find_valid(
    pixels: np.ndarray, nodata: float | None = None, alpha: np.ndarray | None = None
) -> np.ndarray | None:
    """Where `(*spatial, C)` pixels hold data, or None if everywhere."""
    tests = [] if alpha is None else [alpha > 0]
    if pixels.dtype.kind == "f" and not (finite := np.isfinite(pixels)).all():
        tests.append(finite.all(axis=-1))
    if nodata is not None and math.isfinite(nodata):
        with np.errstate(over="ignore"):
            differs = pixels != nodata
        if pixels.dtype.kind == "f" and 3.4e38 <= abs(nodata) <= 3.403e38:
            # The end of float32's range is shown, and so typed, with any number of digits.
            differs &= np.sign(nodata) * pixels < 3.399e38
        # Pure red has a 0 and a 255 in it, so black and white count only where all bands agree.
        ordinary = nodata == 0 or (nodata == 255 and pixels.dtype == np.uint8)
        tests.append(differs.any(axis=-1) if ordinary else differs.all(axis=-1))
    valid = np.logical_and.reduce(tests)
    return None if valid.all() else valid


def without_usual_fills(pixels: np.ndarray, valid: np.ndarray | None) -> np.ndarray | None:
    """`valid`, less the pixels with a value such as -9999 or -3.4e38 in any band."""
    if pixels.dtype.kind not in "if" or not pixels.size:
        return valid
    lowest, highest = float(np.fmin.reduce(pixels, axis=None)), float(np.fmax.reduce(pixels, axis=None))
    if lowest > max(_USUAL_FILLS) and highest < _ABSURD:
        return valid
    usual = np.isin(pixels, _USUAL_FILLS)
    filled = (pixels > _ABSURD) | (pixels < -_ABSURD)
    for value in np.unique(pixels[usual]).tolist():
        found = pixels == value
        near = (pixels > 1.1 * value) & (pixels < 0.9 * value) & ~usual
        if found.mean() > _CHANCE or not near.any():
            filled |= found
    if not filled.any():
        return valid
    measured = np.asarray(~filled.any(axis=-1))
    return measured if valid is None else measured & valid


def is_transparency(band: np.ndarray) -> bool:
    """Whether a band tagged as alpha is that. TIFF writers tag any fourth band so, near infrared included."""
    full = 1 if band.dtype.kind in "bf" else np.iinfo(band.dtype).max
    # A change of type often leaves the band's values as they were.
    with np.errstate(over="ignore"):
        opaque = max(np.count_nonzero(band == value) for value in {full, 255, 65535})
    return bool(2 * opaque >= np.count_nonzero(band > 0))
