"""Choosing a varied set to train on: one that shows each class in as many of its looks as it can.

Each class in each candidate has a look. A candidate stands in for another's look as far as the two are alike,
and in full only if it has a good amount of the class. The choice greedily raises how well all looks are stood
in for, which is facility location. Every class counts the same, so rare ones are favoured.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from seg_uncertainty.core.classes import VOID, LabelCode
from seg_uncertainty.core.console import note, progress_bar
from seg_uncertainty.core.windows import Window, evenly_spaced, nearest_grid
from seg_uncertainty.handoff.choice import Candidate, picture_thumbnail
from seg_uncertainty.results.reader import Results

# Every pair of them is compared.
_MOST_CANDIDATES = 1000
# A candidate has a good amount of a class if it has more than this share of those that show it.
_GOOD_AMOUNT = 0.9


class _Contents(NamedTuple):
    """For each class of a candidate: its pixels, and its look."""

    pixels: dict[int, int]
    looks: dict[int, np.ndarray]


class _Class:
    """How well each candidate that shows a class stands in for each other, and how well the chosen do."""

    def __init__(self, label: int, contents: Sequence[_Contents]) -> None:
        self.label = label
        self.members = [number for number, each in enumerate(contents) if label in each.pixels]
        pixels = np.array([contents[number].pixels[label] for number in self.members])
        looks = np.stack([contents[number].looks[label] for number in self.members])
        looks = looks - looks.mean(axis=0)
        looks /= np.linalg.norm(looks, axis=1, keepdims=True).clip(1e-12)
        # From 1 for the same look to 0 for the opposite one.
        likeness = 1 - (np.square(looks).sum(1) + np.square(looks).sum(1)[:, None] - 2 * looks @ looks.T) / 4
        amounts = np.sqrt(pixels / np.quantile(pixels, _GOOD_AMOUNT)).clip(max=1)
        self._stands_in = (amounts[:, None] * likeness).astype(np.float32)
        self._covered = np.zeros(len(self.members), np.float32)

    def gains(self) -> np.ndarray:
        return (self._stands_in - self._covered).clip(0).mean(axis=1)

    def take(self, number: int) -> None:
        if number in self.members:
            self._covered = np.maximum(self._covered, self._stands_in[self.members.index(number)])


def choose_varied(results: Results, candidates: Sequence[Candidate], count: int) -> list[Candidate]:
    """Those that are marked for correction come first."""
    asked = [each for each in candidates if each.asked]
    others = sorted((each for each in candidates if not each.asked), key=lambda each: each.name)
    candidates = [*asked, *evenly_spaced(others, max(_MOST_CANDIDATES, count))]
    contents = _contents(results, candidates)
    classes = [_Class(label, contents) for label in sorted({k for each in contents for k in each.pixels})]
    chosen = []
    is_taken = np.zeros(len(candidates), bool)
    for rank in range(min(count, len(candidates))):
        gains = np.zeros((len(results.classes), len(candidates)))
        for each in classes:
            gains[each.label, each.members] = each.gains()
        number = rank if rank < len(asked) else int(np.where(is_taken, -1, gains.sum(axis=0)).argmax())
        is_taken[number] = True
        for each in classes:
            each.take(number)
        candidate = candidates[number]
        reason = f"adds most to the variety of {results.classes.names[gains[:, number].argmax()]}"
        chosen.append(replace(candidate, reason=f"marked '{candidate.asked}'" if candidate.asked else reason))
    return chosen


def _contents(results: Results, candidates: Sequence[Candidate]) -> list[_Contents]:
    """A look is the mean of the encoder's features over the class, or else the whole picture's thumbnail."""
    from seg_uncertainty.pipeline.kept_features import FolderFeatures, NotKeptError  # it loads torch

    try:
        features = FolderFeatures(results)
        return [
            _by_features(results, each, list(features.tiles(each.record, each.window)))
            for each in progress_bar(candidates, desc="reading features")
        ]
    except NotKeptError:
        note("the folder lacks the features of --second-opinion for some inputs, so thumbnails show variety")
    return [_by_thumbnail(results, each) for each in progress_bar(candidates, desc="reading labels")]


def _by_features(results: Results, candidate: Candidate, tiles: list[tuple[Window, np.ndarray]]) -> _Contents:
    features, labels = [], []
    for seen, own in tiles:
        of_tile = _labels(results, candidate, seen)
        labels.append(of_tile[nearest_grid(of_tile.shape, own.shape[:2])].ravel())
        features.append(own.reshape(-1, own.shape[-1]))
    patches, of_patches = np.concatenate(features), np.concatenate(labels)
    pixels = _pixels(results, candidate)
    # A class that lies between the centres of all patches is too small to have a look, or to teach much.
    looks = {label: patches[of_patches == label].mean(axis=0) for label in pixels if label in of_patches}
    return _Contents({label: pixels[label] for label in looks}, looks)


def _by_thumbnail(results: Results, candidate: Candidate) -> _Contents:
    pixels = _pixels(results, candidate)
    return _Contents(pixels, dict.fromkeys(pixels, picture_thumbnail(results, candidate).ravel()))


def _pixels(results: Results, candidate: Candidate) -> dict[int, int]:
    labels = _labels(results, candidate, candidate.window)
    counts = np.bincount(labels[labels != VOID])
    return {label: count for label, count in enumerate(counts.tolist()) if count}


def _labels(results: Results, candidate: Candidate, window: Window) -> np.ndarray:
    """The suggestions, where there are any."""
    record = candidate.record
    with results.open_labels(record, suggested=record.has_second_opinion) as saved:
        return LabelCode(results.classes, None).decode(saved.read(window)[0][..., 0])
