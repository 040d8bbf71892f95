"""Whether saved values are logits or probabilities, and turning either into probabilities."""

from collections import Counter
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from seg_uncertainty.core.errors import InputError

LOGITS, PROBABILITIES, BYTES = "logits", "probabilities", "probabilities from 0 to 255"
# What a file may show without settling it: values from 0 to 1, or values that could be anything.
_FAINT, _BOUNDED, _UNCLEAR = "faint", "bounded", "unclear"
# What the classes of a pixel may sum to, and how far half precision and resampling move that.
_TOTALS = np.array([1, 100, 255, 1000, 10000, 65535])
_SLACK = 0.03


def evidence(values: np.ndarray) -> str | None:
    """What the `(K, N)` values of one file look like. None where they are blank."""
    telling = (values != (values[:1] if len(values) > 1 else 0)).any(axis=0)
    values = values.compress(telling & ~np.isnan(values).any(axis=0), axis=1)
    if not values.size:
        return None
    low, high = values.min(), values.max()
    totals = values.sum(axis=0)
    if len(values) > 1 and _is_near(totals, _usual_total(totals, high), len(values)).mean() > 0.5:
        return PROBABILITIES
    if low >= -_SLACK and high <= 1 + _SLACK:
        return _BOUNDED if high > 0.5 and (values % 1).any() else _FAINT
    if low >= 0 or (high > 100 and low > -high / 4):
        return BYTES if 100 < high <= 255 else _UNCLEAR
    # Probabilities may have a fill value beside them, or overshoot at edges after cubic resampling.
    negative = values[values < -_SLACK]
    filled = -np.inf < low and high <= 1 + _SLACK and negative.size < values.size and (negative == low).all()
    overshot = low > -0.25 and high < 1.25 and negative.size < values.size / 10
    return _UNCLEAR if filled or overshot else LOGITS


def decide(seen: Sequence[str], output: str, folder: Path) -> str:
    """What a folder holds, from the `evidence` of some of its files, and from --output."""
    if output == LOGITS:
        return LOGITS
    votes = Counter(seen)
    probable = BYTES if votes[BYTES] > votes[_BOUNDED] else PROBABILITIES
    if output == PROBABILITIES or votes[PROBABILITIES] > votes[LOGITS]:
        return probable
    if votes[LOGITS] > votes[PROBABILITIES] and votes[LOGITS] >= votes[_BOUNDED]:
        return LOGITS
    if votes[LOGITS] or (votes[_UNCLEAR] and not votes[BYTES]):
        raise InputError(
            f"cannot tell whether {folder} holds logits or probabilities; add --output logits, or --output "
            "probabilities if they lie from 0 to 1 or to 255, or --probability-max 100 if they are per cent. "
            "Class ids are given as --labels"
        )
    return probable


def top_of(dtype: np.dtype, kind: str) -> int:
    """The value of certainty, in a file of one channel that does not state it."""
    if dtype.name == "uint16":
        return 65535
    return 255 if dtype.kind in "iu" or kind == BYTES else 1


def to_probabilities(values: np.ndarray, kind: str, top: float, path: Path, *, stated: bool) -> Tensor:
    """From float32 `(channels, *window)`, which it changes. A pixel without values is NaN in every class.

    Only some files decide what a folder holds, so every window is held against that, unless it was `stated`.
    """
    if kind != LOGITS:
        return _checked(values, top, path)
    if len(values) > 1 and not stated and _are_probabilities(values):
        raise InputError(f"{path} holds probabilities, and the files beside it logits; save them all alike")
    if np.isposinf(values).any():
        raise InputError(f"{path} holds infinite logits, as after an overflow in float16; save it again")
    logits = torch.from_numpy(values)
    if len(logits) == 1:
        logits = torch.cat([torch.zeros_like(logits), logits])
    return logits.softmax(dim=0)


def _are_probabilities(values: np.ndarray) -> bool:
    return not (values < -_SLACK).any() and evidence(values.reshape(len(values), -1)) == PROBABILITIES


def _checked(values: np.ndarray, top: float, path: Path) -> Tensor:
    several = len(values) > 1
    low, high = np.fmin.reduce(values, axis=None), np.fmax.reduce(values, axis=None)
    totals = values.sum(axis=0)
    top = _usual_total(totals, high) if several else top
    if low < -_SLACK * top or high > (np.inf if several else (1 + _SLACK) * top):
        other_range = "" if several else ", or --probability-max if they have another range"
        raise InputError(
            f"{path} holds values from {low:.4g} to {high:.4g}, and probabilities lie from 0 to {top:g}; add "
            f"--output logits if they are logits{other_range}, and save no data as NaN"
        )
    if not several:
        foreground = torch.from_numpy(values).div_(top).clamp_(0, 1)
        return torch.cat([1 - foreground, foreground])
    if not (_is_near(totals, top, len(values)) | ~(totals > 0)).all():
        raise InputError(
            f"the {len(values)} channels of {path} do not sum to 1, as with one sigmoid for each class; "
            "add --multilabel if the classes may overlap, or --output logits if they are logits"
        )
    probs = torch.from_numpy(values)
    if low < 0:
        probs.clamp_min_(0)
    return probs.div_(probs.sum(dim=0))


def _usual_total(totals: np.ndarray, highest_value: float) -> int:
    """What the pixels come nearest to summing to."""
    if highest_value <= 1 + _SLACK:
        return 1
    totals = totals[np.isfinite(totals) & (totals > 0)]
    if not totals.size:
        return 1
    return int(_TOTALS[np.abs(np.log(_TOTALS / np.median(totals))).argmin()])


def _is_near(totals: np.ndarray, top: float, classes: int) -> np.ndarray:
    # Each class may have been rounded down to a whole number.
    slack = _SLACK if top == 1 else min(_SLACK + classes / top, 0.25)
    return np.abs(totals / top - 1) <= slack
