"""How good a segmentation is, without its labels: figures from expected counts, and their intervals.

Counts are `(..., 3, K)`: each class's predicted, rightly predicted and true pixels. Intervals come from how
far off the same figures were on whole calibration images that the fit did not see.
"""

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from seg_uncertainty.core.console import counted
from seg_uncertainty.metrics.counts import class_dice, error_rate, folder_figures, mean_dice, rank_correlation

if TYPE_CHECKING:  # `compare` needs no torch
    from seg_uncertainty.calibration.held_out import HeldOut

COVERAGE = 0.9
# Fewer residuals than this bound nothing at that coverage.
LEAST_IMAGES = 9
# A fit needs so many wrong pixels, and this share of right ones.
LEAST_ERRORS, LEAST_RIGHT = 30, 0.05
MOST_UNFAMILIAR = 0.2
# A class in this share of the calibration masks is expected in every image.
_USUAL = 0.9
_RESAMPLES, _GROUPS = 400, 20
# The share of an estimated change from the calibration images that may have gone unnoticed.
UNNOTICED = 0.5
# A folder's mix of classes is unlike the calibration's if it lies further than this share of the resamples.
_BY_CHANCE = 0.99
# An interval is stretched at most so many times: the differences between near copies are no yardstick.
_MOST_EXCESS = 30


class Estimator:
    """Turns expected counts into figures. An image's Dice leaves out `background`. `void` is no class."""

    def __init__(self, held_out: "HeldOut", background: int | None = None, void: int | None = None) -> None:
        self._expected, self._true = held_out.expected.numpy(), held_out.true.numpy()
        self._void, self._left_out = void, [channel for channel in (background, void) if channel is not None]
        self._background = background
        shares = np.ma.masked_equal(_shares(self._true[:, 2], self._expected), 0)
        self._usual = shares.count(axis=0) >= _USUAL * max(1, len(shares))
        self._typical = np.ma.filled(np.ma.median(shares, axis=0), np.inf) if len(shares) else np.inf
        expected = self.without_absent(self._expected)
        self._pairs = {
            "predicted_error_rate": (error_rate(expected), error_rate(self._true)),
            "predicted_dice": (mean_dice(expected, self._left_out), mean_dice(self._true, self._left_out)),
        }
        self._bands = {name: _Band(*pair, centred=True) for name, pair in self._pairs.items()}
        areas = (_shares(counts[:, 2], self._expected).T for counts in (self._expected, self._true))
        self._area_bands = [_Band(*pair, centred=False) for pair in zip(*areas, strict=True)]

    def without_absent(self, counts: np.ndarray) -> np.ndarray:
        """A class that is not predicted was missed if it is usual, or half its typical area is expected."""
        missed = self._usual | (_shares(counts[..., 2, :], counts) >= self._typical / 2)
        predicted = counts[..., 0, :] > 0
        present = predicted | (missed & predicted.any(axis=-1, keepdims=True))
        return np.maximum(counts, np.array([0, 0, 1e-9])[:, None]) * present[..., None, :]

    def image(self, counts: np.ndarray, unfamiliar: bool) -> dict[str, float]:
        """One image's columns. NaN is undefined. Nothing bounds the figures of an unfamiliar image."""
        counts, columns = self.without_absent(counts), dict[str, float]()
        for name, plain in zip(
            self._bands, (error_rate(counts), mean_dice(counts, self._left_out)), strict=True
        ):
            found = self._bands[name].around(float(plain), bounded=not unfamiliar)
            columns |= dict(zip((name, f"{name}_low", f"{name}_high"), found, strict=True))
        return columns

    def classes(self, counts: np.ndarray, areas: np.ndarray, unfamiliar: bool) -> list[dict[str, float]]:
        """Each class's columns, from its expected true area in any unit."""
        total, rows = areas.sum(), []
        for band, area, dice in zip(
            self._area_bands, areas, class_dice(self.without_absent(counts)), strict=True
        ):
            _, low, high = band.around(area / total if total else 0.0, bounded=not unfamiliar)
            rows.append({"estimate": area, "low": low * total, "high": high * total, "predicted_dice": dice})
        return rows

    def folder(self, counts: np.ndarray, present: np.ndarray, images: int, unfamiliar: int) -> dict[str, Any]:
        """The contents of estimate.json, from the summed counts and the classes `present` in any image."""
        found, known = folder_figures(counts * present, self._void), len(self._true)
        low, high, change, excess = np.zeros(3), np.ones(3), np.full(3, np.nan), 0.0
        if known >= LEAST_IMAGES:
            before, shift, spread, excess = self._folder_residuals(counts, images)
            change = found - before
            # A bootstrap that understates how far the mix of classes moves does so for the residual too.
            margin = spread + np.hypot(UNNOTICED * change, excess * spread)
            found = (found + shift).clip(0, 1)
            low, high = (found - margin).clip(0, 1), (found + margin).clip(0, 1)
        if reason := self._objection(images, unfamiliar, excess):
            low, high = np.zeros(3), np.ones(3)
        figures = {
            name: {"value": _rounded(value), "low": _rounded(least), "high": _rounded(most)}
            for name, value, least, most in zip(
                ("pixel_accuracy", "miou", "mean_dice"), found, low, high, strict=True
            )
        }
        basis = {
            "coverage": COVERAGE,
            "images": images,
            "unfamiliar": unfamiliar,
            "calibration_images": known,
            "change_from_calibration": dict(zip(figures, map(_rounded, change), strict=True)),
        }
        return {**figures, "trusted": reason is None, **({"reason": reason} if reason else {}), **basis}

    def prefers_dice(self) -> bool:
        """Whether predicted Dice ordered the calibration images better than the mean error probability did.

        Where the background is most of the image, the aim is the order of the true Dice.
        """
        if len(self._true) < LEAST_IMAGES:
            return self._background is not None
        (errors, true_errors), (dice, true_dice) = self._pairs.values()
        areas = self._true[:, 2].sum(axis=0)
        small = self._background is not None and areas[self._background] > areas.sum() / 2
        aim = -true_dice if small else true_errors
        gain = np.nan_to_num(rank_correlation(-dice, aim) - rank_correlation(errors, aim))
        # The other order must win by more than chance gives.
        return bool(gain > (-1 if small else 1) / math.sqrt(len(aim)))

    def _objection(self, images: int, unfamiliar: int, excess: float) -> str | None:
        """Why a folder's estimate cannot be trusted, if it cannot."""
        pixels, right = self._true[:, :2].sum(axis=(0, 2))
        if (known := len(self._true)) < LEAST_IMAGES:
            return f"the calibration could test itself on {counted(known, 'image')}, and needs {LEAST_IMAGES}"
        if pixels - right < LEAST_ERRORS or right < LEAST_RIGHT * pixels:
            return "the calibration's images were labelled almost all rightly, or almost all wrongly"
        if unfamiliar > MOST_UNFAMILIAR * images:
            return f"too many images are unlike the calibration's ({unfamiliar:,} of {images:,})"
        if excess > _MOST_EXCESS:
            return "the calibration's images are too much alike to speak for another mix of classes"
        return None

    def _folder_residuals(
        self, counts: np.ndarray, images: int
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray, float]:
        """The calibration's plain figures, their residuals, and how far from those a like folder's may be.

        Last, how far the mix of classes in `counts` lies beyond chance, in the bootstrap's deviations.
        """
        from scipy.special import stdtrit

        known, generator = len(self._true), np.random.default_rng(0)
        present = self.without_absent(self._expected)[:, 2] > 0

        def figures(weights: np.ndarray) -> Sequence[np.ndarray]:
            expected = np.tensordot(weights, self._expected, 1) * (weights @ present > 0)[..., None, :]
            plain = folder_figures(expected, self._void)
            return plain, folder_figures(np.tensordot(weights, self._true, 1), self._void) - plain

        # Neighbours are drawn together, since frames of one clip say less than as many separate ones.
        groups = min(_GROUPS, known)
        again = generator.multinomial(groups, np.full(groups, 1 / groups), _RESAMPLES)
        again = again[:, np.arange(known) * groups // known]
        new = generator.multinomial(max(1, images), np.full(known, 1 / known), _RESAMPLES)
        misses = figures(new)[1] - figures(again)[1]
        widening = stdtrit(groups - 1, (1 + COVERAGE) / 2) * math.sqrt(groups / (groups - 1))
        before, shift = figures(np.ones(known))
        predicted = self._expected[:, 0]
        by_chance = _mix_distance(new @ predicted, again @ predicted)
        beyond = _mix_distance(counts[0], predicted.sum(axis=0)) - np.quantile(by_chance, _BY_CHANCE)
        excess = max(0.0, beyond) / (_root_mean_square(by_chance) + 1e-9)
        return before, shift, widening * _root_mean_square(misses), float(excess)


class _Band:
    """A conformal interval for a share. On the arcsine scale, residuals near 0 and 1 are like the others.

    The residuals say nothing of estimates beyond those that they came from, so there it grows wider.
    """

    def __init__(self, estimated: np.ndarray, true: np.ndarray, *, centred: bool) -> None:
        known = ~(np.isnan(estimated) | np.isnan(true))
        angles, self._shift, self._reach = _angle(estimated[known]), 0.0, math.inf
        self._seen = angles.min(initial=np.pi / 2), angles.max(initial=0)
        if (count := len(residuals := _angle(true[known]) - angles)) >= LEAST_IMAGES:
            self._shift = float(np.median(residuals)) if centred else 0.0
            rank = math.ceil(COVERAGE * (count + 1) - 1e-9)
            self._reach = np.sort(np.abs(residuals - self._shift))[rank - 1]

    def around(self, share: float, *, bounded: bool) -> list[float]:
        """The corrected share, and its interval."""
        angle, (least, most) = _angle(share), self._seen
        reach = self._reach + UNNOTICED * max(0, least - angle, angle - most) if bounded else math.inf
        angles = angle + self._shift + np.array([0, -reach, reach])
        return (np.sin(angles.clip(0, np.pi / 2)) ** 2).tolist()


def _angle(shares: Any) -> Any:
    return np.arcsin(np.sqrt(np.clip(shares, 0, 1)))


def _mix_distance(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Hellinger's but for a factor, between the shares of `(..., K)` pixels."""
    one, other = (np.sqrt(each / each.sum(axis=-1, keepdims=True).clip(1)) for each in (first, second))
    return np.linalg.norm(one - other, axis=-1)


def _root_mean_square(values: np.ndarray) -> np.ndarray:
    return np.sqrt(np.nanmean(values**2, axis=0))


def _shares(areas: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """Of the pixels with data."""
    return areas / np.maximum(counts[..., 0, :].sum(axis=-1, keepdims=True), 1)


def _rounded(value: float) -> float | None:
    return None if math.isnan(value) else round(float(value), 6)
