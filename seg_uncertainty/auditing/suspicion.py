"""Scoring each mask of an audit against the others, since a model always disputes some right labels."""

import math
from array import array
from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import numpy as np

from seg_uncertainty.auditing.disputes import Dispute
from seg_uncertainty.auditing.shifts import is_shifted, shift_gain
from seg_uncertainty.results.csv_files import plain
from seg_uncertainty.results.records import ImageRecord

STANDS_OUT = 5
# Of fewer, a wrong mask sets the median itself.
FEWEST_MASKS = 3
# What a pair of classes usually reaches: this quantile over the masks, plus a share of their median total.
_QUANTILE, _SHARE = 0.9, 0.1
# A shift that explains this share of the disagreement doubles the score.
_DOUBLING = 0.1
# Among masks that all agree with the judge, one stray pixel is infinitely odd, and still no finding.
_MOST_WITHOUT_FINDING = 4


class _Evidence:
    """Of some masks: each one's total, and what they have for each pair of classes."""

    def __init__(self) -> None:
        self.totals = array("d")
        self.by_pair = defaultdict[tuple[int, int], Any](lambda: array("d"))

    def add(self, disputes: list[Dispute]) -> None:
        self.totals.append(sum(evidence for *_, evidence in disputes))
        for given, predicted, evidence in disputes:
            self.by_pair[given, predicted].append(evidence)

    def of_pair(self, pair: tuple[int, int]) -> float:
        values = self.by_pair.get(pair, ())
        return float(np.quantile(np.pad(values, (0, len(self.totals) - len(values))), _QUANTILE))


class Suspicion:
    """Learns from all the records how much evidence is usual, and then scores each."""

    def __init__(self, records: Iterable[ImageRecord]) -> None:
        every, outlined = _Evidence(), _Evidence()
        for record in filter(_is_labelled, records):
            every.add(_disputes(record))
            if record.sums.true and np.count_nonzero(record.sums.true[2]) > 1:
                outlined.add(_disputes(record))
        # A mask of one class has no outline to dispute, and beside many such, any object would stand out.
        usual = outlined if len(outlined.totals) >= FEWEST_MASKS else every
        self._typical = max(float(np.median(usual.totals or [0])), 1e-6)
        self._usual = {pair: usual.of_pair(pair) + _SHARE * self._typical for pair in every.by_pair}

    def scored(self, record: ImageRecord) -> ImageRecord:
        score = plain(self._score(record)) if _is_labelled(record) else None
        return record.replace(columns=record.columns.updated({"score": score, "suspicion": score}))

    def _score(self, record: ImageRecord) -> float:
        """The geometric mean of two ratios to the usual: of all its evidence, and of its oddest pair's.

        The first keeps a mistake that many masks share from passing as usual.
        """
        disputes = _disputes(record)
        whole = sum(evidence for *_, evidence in disputes) / self._typical
        oddest = max((evidence / self._usual[given, other] for given, other, evidence in disputes), default=0)
        score = math.sqrt(whole * oddest) * 2 ** (shift_gain(record) / _DOUBLING)
        has_finding = bool(record.label_errors) or is_shifted(record)
        return score if has_finding else min(score, _MOST_WITHOUT_FINDING)


def _disputes(record: ImageRecord) -> list[Dispute]:
    return record.notes["disputes"]


def _is_labelled(record: ImageRecord) -> bool:
    return record.columns.error_rate is not None
