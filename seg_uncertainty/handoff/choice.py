"""Choosing the candidates that are worth most, but not near copies of one another.

They are taken one by one. A candidate counts in full unless one that is already taken both looks like it
and has its doubt in the same places: then it counts the less, the more alike they are.
"""

import heapq
import math
from collections.abc import Sequence
from dataclasses import replace
from functools import cache

import cv2
import numpy as np
from PIL import Image

from seg_uncertainty.data.formats.source import reading
from seg_uncertainty.handoff.candidates import Candidate
from seg_uncertainty.handoff.doubt import Doubt
from seg_uncertainty.results.reader import Results

_SIDE = 32
# The correlation above which a candidate loses worth. Frames of a drive fall to it in about a second.
_ALIKE = 0.7
_ASKED, _UNFAMILIAR, _OTHERS = range(3)


def choose(results: Results, candidates: Sequence[Candidate], count: int) -> list[Candidate]:
    doubt, chosen = Doubt(results), list[Candidate]()
    sketch = cache(lambda index: _sketch(results, doubt, candidates[index]))
    taken = np.empty((count := min(count, len(candidates)), 2, _SIDE**2), np.float32)
    # The scores of unfamiliar images may be far too low, so they get at least their share of the places.
    places = math.ceil(count * sum(map(_is_unfamiliar, candidates)) / len(candidates))
    # A candidate's worth only falls, so it is looked at again only when it reaches the top.
    queue = [(_group(each), -each.worth, index, 0, 1.0) for index, each in enumerate(candidates)]
    heapq.heapify(queue)
    while len(chosen) < count:
        group, worth, index, compared, share = heapq.heappop(queue)
        each = candidates[index]
        if group == _UNFAMILIAR and places <= 0:
            heapq.heappush(queue, (_OTHERS, worth, index, compared, share))
        elif group != _ASKED and compared < len(chosen):
            # Between unit vectors, half the squared distance is one less the correlation.
            distances = np.square(taken[compared : len(chosen)] - sketch(index)).sum(axis=-1) / 2
            share = min(share, float(distances.max(axis=1).min()) / (1 - _ALIKE))
            heapq.heappush(queue, (group, -each.worth * share, index, len(chosen), share))
        else:
            taken[len(chosen)] = sketch(index)
            places -= _is_unfamiliar(each)
            words = [f"marked '{each.asked}'"] * bool(each.asked)
            words += ["unlike the calibration's images"] * _is_unfamiliar(each)
            words += [each.reason, *["much like one above"] * (share < 0.5)]
            chosen.append(replace(each, reason="; ".join(words)))
    return chosen


def _is_unfamiliar(candidate: Candidate) -> bool:
    return candidate.record.columns.unfamiliar


def _group(candidate: Candidate) -> int:
    return _ASKED if candidate.asked else _UNFAMILIAR if _is_unfamiliar(candidate) else _OTHERS


def _sketch(results: Results, doubt: Doubt, candidate: Candidate) -> np.ndarray:
    """Its picture and its doubt, each small, centred and of length 1."""
    record = candidate.record
    rows, columns = (window := candidate.window)[:2]
    height, width = record.shape[:2]
    with reading(path := results.folder.preview(record.name, "image")), Image.open(path) as preview:
        left, right = (at * preview.width / width for at in (columns.start, columns.stop))
        top, bottom = (at * preview.height / height for at in (rows.start, rows.stop))
        box = left, top, right, bottom
        picture = np.asarray(preview.convert("F").resize((_SIDE, _SIDE), Image.Resampling.BILINEAR, box))
    values = doubt.window(record, window)
    flat = values.reshape(*values.shape[:2], -1).sum(axis=-1)
    both = np.stack([picture, cv2.resize(flat, (_SIDE, _SIDE), interpolation=cv2.INTER_AREA)]).reshape(2, -1)
    both = both - both.mean(axis=1, keepdims=True)
    return both / np.linalg.norm(both, axis=1, keepdims=True).clip(1e-12)
