"""The one order of a folder's inputs and regions, which the tables, the page and `select` all follow."""

import json
from array import array
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from typing import IO, Any

import numpy as np

from seg_uncertainty.core.maps import BY_DICE, BY_ERRORS, DICE_ORDERS, Map
from seg_uncertainty.results.csv_files import plain
from seg_uncertainty.results.records import Columns


@dataclass(frozen=True)
class Order:
    """`images` go by the mean of a map, a kind of Dice or their errors. `regions` are found in a map."""

    images: str
    regions: str


def choose_order(rank_by: str | None, maps: Collection[str], *, prefers_dice: bool = False) -> Order:
    """The order that the user asks for with `rank_by`, or else the best that is known.

    Args:
        maps: Those that the run computes.
        prefers_dice: Whether predicted Dice ordered the calibration's images better than any map.
    """
    if not maps:
        return Order(BY_ERRORS, "confidence")
    best_map = next((name for name in ("error_probability", "disagreement") if name in maps), "confidence")
    images = rank_by or (BY_DICE if prefers_dice else best_map)
    return Order(images, best_map if images in DICE_ORDERS else images)


def score_of(columns: Columns, ranked_by: str, kind: Map) -> float | None:
    """An input's doubt, from 0 up. `kind` describes the map that ranks it, or else its regions."""
    if ranked_by == BY_ERRORS:
        return columns.error_rate
    if ranked_by in DICE_ORDERS:
        dice = columns.get(ranked_by)
        return None if dice is None else plain(1 - dice)
    mean = columns.mean(ranked_by)
    return None if mean is None else plain(kind.doubt(mean))


class Ranking:
    """Keeps rows in a scratch file, and gives them back by falling score, the `first` ahead. Ties stay."""

    def __init__(self, scratch: IO[bytes]) -> None:
        self._scratch = scratch
        self._scores, self._offsets, self._first = array("d"), array("q"), array("b")

    def add(self, row: Mapping[str, Any], score: float | None, first: bool = False) -> None:
        self._first.append(first)
        self._scores.append(-np.inf if score is None else score)
        self._offsets.append(self._scratch.tell())
        self._scratch.write(json.dumps(row).encode() + b"\n")

    def __len__(self) -> int:
        return len(self._scores)

    def __iter__(self) -> Iterator[dict[str, Any]]:
        """Each row with its `rank`, from 1."""
        order = np.lexsort([-np.asarray(self._scores), -np.asarray(self._first)])
        for rank, index in enumerate(order, start=1):
            self._scratch.seek(self._offsets[index])
            yield {"rank": rank, **json.loads(self._scratch.readline())}
