"""Telling a slide's empty glass from its tissue."""

import math

import cv2
import numpy as np

# In µm. Glass is judged on cells. Spaces of up to twice the reach belong to the tissue, and so does a margin.
CELL, _REACH, _MARGIN = 8.0, 64.0, 16.0
# In levels of 8 bits: the darkest glass, and how much its channels and its neighbourhood may differ.
_DARKEST, _TINT, _TEXTURE = 190, 20, 12


def context(side: float) -> int:
    """How many cells of this side around one have a say in it."""
    return sum(_radii(side))


def find_glass(pixels: np.ndarray, valid: np.ndarray | None, side: float) -> np.ndarray:
    """Where RGB cells lie in a disc that is bright, colourless and even. No data counts as such.

    Evenness needs no guess at how white this scanner's glass is, and keeps pale tissue, fat and its spaces.
    """
    disc, inner = (cv2.getStructuringElement(cv2.MORPH_ELLIPSE, (2 * n + 1,) * 2) for n in _radii(side))
    known = True if valid is None else valid[..., None]
    low = cv2.erode(np.where(known, pixels, np.uint8(255)), disc).astype(np.int16)
    even = (cv2.dilate(np.where(known, pixels, np.uint8(0)), disc) - low <= _TEXTURE).all(axis=-1)
    centres = even & (low.min(axis=-1) >= _DARKEST) & (np.ptp(low, axis=-1) <= _TINT)
    return cv2.dilate(centres.view(np.uint8), inner).view(bool)


def _radii(side: float) -> tuple[int, int]:
    return math.ceil(_REACH / side), int((_REACH - _MARGIN) / side)
