"""Noticing a value that stands for no data in a file which does not declare it."""

import numpy as np

from seg_uncertainty.core.errors import warn

# No scan or survey measures these. -999 and -1024 are air in a CT, and 0 and 65535 are black and white.
_USUAL = (-9999, -99999, -999999, -32767, -32768, -(2**31))
_ABSURD = 1e30
# Whole numbers may hit one by chance.
_LEAST_SHARE = 0.001


def warn_of_fill(pixels: np.ndarray, valid: np.ndarray | None = None) -> None:
    """Look at the extremes of the valid `(*spatial, C)` pixels."""
    if pixels.dtype.kind not in "if":
        return
    known = pixels if valid is None else pixels[valid]
    least = 0 if pixels.dtype.kind == "f" else known.size * _LEAST_SHARE
    for value in (known.min(), known.max()) if known.size else ():
        if (value.item() in _USUAL or abs(value.item()) > _ABSURD) and (known == value).sum() > least:
            text = str(value).removesuffix(".0")
            warn(
                f"images hold {text}, which usually means no data, and do not declare it, so it is read as "
                f"a measurement; add --no-data {text} to leave those pixels out"
            )
