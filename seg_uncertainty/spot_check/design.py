"""The design of a spot check: its strata, and the order in which their pixels are asked about."""

from dataclasses import dataclass
from typing import Literal

import numpy as np

from seg_uncertainty.core.classes import VOID
from seg_uncertainty.spot_check.guide import LEVELS, Rating, worth_of_levels

DesignName = Literal["guided", "stratified"]

# This share of the questions is spread evenly over the map, whatever the guide says.
_EVEN_SHARE = {"guided": 0.15, "stratified": 0.5}
# With more strata, someone who stops early would leave some of them without an answer.
_MOST_STRATA, _QUESTIONS_PER_STRATUM = 32, 6
# No stratum gets less than this part of an equal share.
_LEAST_SHARE = 0.75


class CellSums:
    """The pixels, area and guessed errors of each class at each level of worth."""

    def __init__(self, classes: int) -> None:
        self.pixels, self.area, self.errors = np.zeros((3, classes * LEVELS))

    def add(self, rating: Rating, pixel_size: float | np.ndarray = 1.0) -> None:
        has_data = rating.cell != VOID
        cells, length = rating.cell[has_data], len(self.pixels)
        self.pixels += np.bincount(cells, minlength=length)
        self.area += np.bincount(cells, np.broadcast_to(pixel_size, has_data.shape)[has_data], length)
        self.errors += np.bincount(cells, rating.risk[has_data], length)


@dataclass(frozen=True)
class Design:
    """Strata, each a range of levels within one mapped class.

    Attributes:
        stratum_of_cell: For each cell of a `Rating`.
        mapped, pixels, area: Of each stratum.
        risk: The guide's guess of each stratum's error rate.
        shares: The part of the questions that each stratum gets.
    """

    stratum_of_cell: np.ndarray
    mapped: np.ndarray
    pixels: np.ndarray
    area: np.ndarray
    risk: np.ndarray
    shares: np.ndarray

    @classmethod
    def of(cls, sums: CellSums, name: DesignName, count: int) -> "Design":
        pixels = sums.pixels.reshape(-1, LEVELS)
        if name == "guided":
            worth = pixels * worth_of_levels()
            wanted = min(_MOST_STRATA, max(1, count // _QUESTIONS_PER_STRATUM))
        else:
            worth = pixels / np.maximum(pixels.sum(axis=1, keepdims=True), 1)
            wanted = 1
        even = _EVEN_SHARE[name]
        shares = (1 - even) * worth / worth.sum() + even * pixels / pixels.sum()

        # Each class is cut into parts that get about as many questions as each other.
        class_shares = shares.sum(axis=1, keepdims=True)
        parts = np.maximum(1, np.round(class_shares * wanted))
        middles = (shares.cumsum(axis=1) - shares / 2) / np.maximum(class_shares, 1e-300)
        keys = (
            np.arange(len(pixels))[:, None] * _MOST_STRATA + np.minimum(middles * parts, parts - 1)
        ).ravel()
        used = sums.pixels > 0
        strata, of_used = np.unique(keys[used].astype(int), return_inverse=True)
        stratum_of_cell = np.full(len(keys), VOID)
        stratum_of_cell[used] = of_used

        def total(values: np.ndarray) -> np.ndarray:
            return np.bincount(of_used, values.ravel()[used])

        raised = np.maximum(total(shares), _LEAST_SHARE / max(len(strata), wanted))
        sizes = total(sums.pixels)
        risk = total(sums.errors) / sizes
        mapped = strata // _MOST_STRATA
        return cls(stratum_of_cell, mapped, sizes.astype(int), total(sums.area), risk, raised / raised.sum())

    def draw(self, count: int, seed: int) -> tuple[np.ndarray, np.ndarray]:
        """Each question's stratum, and its pixel's rank among those of the stratum. No pixel comes twice.

        The order is random, and yet any first part of it gives each stratum its share, to within one.
        """
        generator = np.random.default_rng(seed)
        most = np.minimum(self.pixels, count)
        strata = np.repeat(np.arange(len(most)), most)
        turns = np.concatenate([np.arange(each) for each in most])
        times = (turns + generator.random(len(turns))) / self.shares[strata]
        strata = strata[np.argsort(times)[:count]]
        ranks = np.empty(len(strata), np.int64)
        for stratum, drawn in enumerate(np.bincount(strata)):
            ranks[strata == stratum] = generator.choice(self.pixels[stratum], drawn, replace=False)
        return strata, ranks


class RankFinder:
    """Finds the pixels of `Design.draw`, given the same blocks in the same order as were summed."""

    def __init__(self, design: Design, strata: np.ndarray, ranks: np.ndarray) -> None:
        self._design, self._strata, self._ranks = design, strata, ranks
        self.passed = np.zeros(len(design.mapped), np.int64)

    def find(self, rating: Rating) -> tuple[np.ndarray, tuple[np.ndarray, ...]]:
        """The numbers of the questions that lie in the next block, and their index into it."""
        positions = np.flatnonzero(rating.cell != VOID)
        strata = self._design.stratum_of_cell[rating.cell.ravel()[positions]].astype(np.int16)
        sizes = np.bincount(strata, minlength=len(self.passed))
        ranks = self._ranks - self.passed[self._strata]
        self.passed += sizes
        found = np.flatnonzero((ranks >= 0) & (ranks < sizes[self._strata]))
        starts = sizes.cumsum() - sizes
        places = np.argsort(strata, kind="stable")[starts[self._strata[found]] + ranks[found]]
        return found, np.unravel_index(positions[places], rating.cell.shape)
