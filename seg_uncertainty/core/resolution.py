"""The resolution that slides are read at, in µm per pixel."""

import math
from numbers import Real

from seg_uncertainty.core.console import note
from seg_uncertainty.core.errors import InputError, warn

# Scanners of one magnification differ by about this share.
TOLERANCE = 0.05


def alike(mpp: float, wanted: float) -> bool:
    return abs(mpp - wanted) <= TOLERANCE * wanted


def checked_mpp(mpp: object) -> float | None:
    if mpp is not None and (
        isinstance(mpp, bool) or not isinstance(mpp, Real) or not 0 <= float(mpp) < math.inf
    ):
        raise InputError(f"--mpp is the µm of one pixel, such as 0.5, or 0 for none; got {mpp!r:.60}")
    return None if mpp is None else float(mpp)


def chosen_mpp(given: float | None, trained: float | None) -> float | None:
    """`--mpp`, or else what the network was trained at. None takes pixels as they are."""
    if trained and given is None:
        note(f"slides are read at {trained:g} µm per pixel, as in training")
    elif trained and given is not None and not alike(given, trained):
        now = f"runs at {given:g}" if given else "takes these pixels as they are"
        warn(f"the network was trained at {trained:g} µm per pixel, and {now}; check --mpp")
    return (trained if given is None else given) or None
