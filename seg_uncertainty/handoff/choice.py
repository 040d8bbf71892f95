"""Choosing the candidates that are worth most, but not near copies of one another.

They are taken one by one. A candidate counts in full unless one that is already taken both looks like it
and has its doubt in the same places: then it counts the less, the more alike they are.
"""

import heapq
import math
from collections.abc import Sequence
from dataclasses import replace
from functools import cache
from typing import NamedTuple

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


class _Waiting(NamedTuple):
    """A candidate in the queue, where the least comes first.

    Attributes:
        compared: How many of the chosen it has been compared with.
        share: How much of its worth they have left it.
    """

    group: int
    negated_worth: float
    number: int
    compared: int = 0
    share: float = 1.0


def choose(results: Results, candidates: Sequence[Candidate], count: int) -> list[Candidate]:
    doubt = Doubt(results)
    thumbnails = cache(lambda number: _thumbnails(results, doubt, candidates[number]))
    count = min(count, len(candidates))
    chosen: list[Candidate] = []
    of_chosen = np.empty((count, 2, _SIDE**2), np.float32)
    # The scores of unfamiliar images may be far too low, so they get at least their share of the places.
    reserved = math.ceil(count * sum(map(_is_unfamiliar, candidates)) / len(candidates))
    # A candidate's worth only falls, so it is looked at again only when it reaches the top.
    queue = [_Waiting(_group(each), -each.worth, number) for number, each in enumerate(candidates)]
    heapq.heapify(queue)
    while len(chosen) < count:
        top = heapq.heappop(queue)
        candidate = candidates[top.number]
        if top.group == _UNFAMILIAR and reserved <= 0:
            heapq.heappush(queue, top._replace(group=_OTHERS))
        elif top.group != _ASKED and top.compared < len(chosen):
            share = min(top.share, _share_left(thumbnails(top.number), of_chosen[top.compared : len(chosen)]))
            heapq.heappush(
                queue, _Waiting(top.group, -candidate.worth * share, top.number, len(chosen), share)
            )
        else:
            of_chosen[len(chosen)] = thumbnails(top.number)
            reserved -= _is_unfamiliar(candidate)
            chosen.append(replace(candidate, reason=_reason(candidate, top.share)))
    return chosen


def _share_left(thumbnails: np.ndarray, others: np.ndarray) -> float:
    """0 beside an exact copy, and 1 or more if no other is alike in both picture and doubt."""
    # Between unit vectors, half the squared distance is one less the correlation.
    distances = np.square(others - thumbnails).sum(axis=-1) / 2
    return float(distances.max(axis=1).min()) / (1 - _ALIKE)


def _reason(candidate: Candidate, share: float) -> str:
    phrases = []
    if candidate.asked:
        phrases.append(f"marked '{candidate.asked}'")
    if _is_unfamiliar(candidate):
        phrases.append("unlike the calibration's images")
    phrases.append(candidate.reason)
    if share < 0.5:
        phrases.append("much like one above")
    return "; ".join(phrases)


def _is_unfamiliar(candidate: Candidate) -> bool:
    return candidate.record.columns.unfamiliar


def _group(candidate: Candidate) -> int:
    if candidate.asked:
        return _ASKED
    return _UNFAMILIAR if _is_unfamiliar(candidate) else _OTHERS


def _thumbnails(results: Results, doubt: Doubt, candidate: Candidate) -> np.ndarray:
    """Its picture and its doubt, each small, centred and of length 1."""
    record = candidate.record
    rows, columns = candidate.window[:2]
    height, width = record.shape[:2]
    path = results.folder.preview(record.name, "image")
    with reading(path), Image.open(path) as preview:
        left, right = (at * preview.width / width for at in (columns.start, columns.stop))
        top, bottom = (at * preview.height / height for at in (rows.start, rows.stop))
        box = left, top, right, bottom
        picture = np.asarray(preview.convert("F").resize((_SIDE, _SIDE), Image.Resampling.BILINEAR, box))
    values = doubt.window(record, candidate.window)
    flat = values.reshape(*values.shape[:2], -1).sum(axis=-1)
    both = np.stack([picture, cv2.resize(flat, (_SIDE, _SIDE), interpolation=cv2.INTER_AREA)]).reshape(2, -1)
    both = both - both.mean(axis=1, keepdims=True)
    return both / np.linalg.norm(both, axis=1, keepdims=True).clip(1e-12)
