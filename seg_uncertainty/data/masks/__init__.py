"""Masks: what they hold, one decision for the data set, and the decoder that follows it."""

from seg_uncertainty.data.masks.decision import decide_masks
from seg_uncertainty.data.masks.decoder import MaskDecoder, MaskReader

__all__ = ["MaskDecoder", "MaskReader", "decide_masks"]
