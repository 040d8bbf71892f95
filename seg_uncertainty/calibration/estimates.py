"""How good a segmentation is, without its labels: figures from expected counts, and their intervals.

Counts are `(..., 3, K)`: each class's predicted, rightly predicted and true pixels. Intervals come from how
far off the same figures were on whole calibration images that the fit did not see.
"""

import math
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from seg_uncertainty.core.console import counted
from seg_uncertainty.metrics.counts import class_dice, error_rate, folder_figures, mean_dice, rank_correlation

if TYPE_CHECKING:  # `compare` needs no torch
    from seg_uncertainty.calibration.held_out import HeldOut

# Where there is a background, an estimate also has the foreground's Dice, after these.
FIGURES = ("pixel_accuracy", "miou", "mean_dice")
COVERAGE = 0.9
# Fewer residuals than this bound nothing at that coverage.
LEAST_IMAGES = 9
# A fit needs so many wrong pixels, and this share of right ones.
LEAST_ERRORS, LEAST_RIGHT = 30, 0.05
MOST_UNFAMILIAR = 0.2
# The share of an estimated change from the calibration images that may have gone unnoticed.
UNNOTICED = 0.5
# A class in this share of the calibration masks is expected in every image.
_USUAL = 0.9
_RESAMPLES, _GROUPS = 400, 20
# A folder's mix of classes is unlike the calibration's if it lies further than this share of the resamples.
_BY_CHANCE = 0.99
# An interval is stretched at most so many times: the differences between near copies are no yardstick.
_MOST_EXCESS = 30


class Interval(NamedTuple):
    """An estimate and its bounds. NaN is undefined."""

    value: float
    low: float
    high: float


class FolderCounts:
    """The sums of a folder's expected counts, kept apart for the images that are unlike the calibration's."""

    def __init__(self, classes: int) -> None:
        self.familiar = np.zeros((3, classes))
        self.unfamiliar = np.zeros((3, classes))
        self.present = np.zeros(classes, bool)  # in any familiar image
        self.familiar_images = 0
        self.unfamiliar_images = 0

    @property
    def images(self) -> int:
        return self.familiar_images + self.unfamiliar_images


class _Residuals(NamedTuple):
    """What a bootstrap of the calibration images says of a folder. The arrays hold the FIGURES."""

    calibration: np.ndarray  # as expected of the calibration images
    shift: np.ndarray  # how far the truth lay from that
    margin: np.ndarray  # how far from this shift a like folder's may lie
    excess: float  # how far the folder's mix of classes lies beyond chance, in the bootstrap's deviations


class Estimator:
    """Turns expected counts into figures. An image's Dice leaves out `background`. `void` is no class."""

    def __init__(self, held_out: "HeldOut", background: int | None = None, void: int | None = None) -> None:
        self._expected = held_out.expected.numpy()
        self._true = held_out.true.numpy()
        self._background, self._void = background, void
        self._left_out = [channel for channel in (background, void) if channel is not None]
        count, classes = len(self._true), self._true.shape[-1]
        true_shares = _shares(self._true[:, 2], self._expected)
        where_present = np.ma.masked_equal(true_shares, 0)
        self._is_usual = where_present.count(axis=0) >= _USUAL * max(1, count)
        self._typical_share = np.full(classes, np.inf)
        if count:
            self._typical_share = np.ma.filled(np.ma.median(where_present, axis=0), np.inf)
        self._mix = self._expected[:, 0].sum(axis=0)
        distances = _mix_distance(self._expected[:, 0], self._mix)
        self._usual_distance = math.sqrt(np.square(distances).sum() / max(1, count)) + 1e-9
        stretch = self._stretch(self._expected)
        expected = self._without_absent(self._expected)
        self._error_rate = _ConformalInterval(
            error_rate(self._expected), error_rate(self._true), stretch, centred=True
        )
        self._dice = _ConformalInterval(
            self._mean_dice(expected), self._mean_dice(self._true), stretch, centred=True
        )
        expected_shares = _shares(self._expected[:, 2], self._expected)
        self._areas = [
            _ConformalInterval(expected_shares[:, channel], true_shares[:, channel], stretch, centred=False)
            for channel in range(classes)
        ]

    def reason_to_distrust(self) -> str | None:
        """Why no estimate from this calibration can be trusted, if none can."""
        if len(self._true) < LEAST_IMAGES:
            tested = counted(len(self._true), "distinct image")
            return f"the calibration could test itself on {tested}, and needs {LEAST_IMAGES}"
        pixels, right = self._true[:, :2].sum(axis=(0, 2))
        if pixels - right < LEAST_ERRORS or right < LEAST_RIGHT * pixels:
            return "the labels of the calibration's images were almost all right, or almost all wrong"
        return None

    def error_rate(self, counts: np.ndarray, unfamiliar: bool) -> Interval:
        """Of one image. Nothing bounds the figures of an unfamiliar one."""
        return self._error_rate.around(float(error_rate(counts)), self._stretch_of(counts, unfamiliar))

    def dice(self, counts: np.ndarray, unfamiliar: bool) -> Interval:
        """One image's mean Dice."""
        uncorrected = self._mean_dice(self._without_absent(counts))
        return self._dice.around(float(uncorrected), self._stretch_of(counts, unfamiliar))

    def class_dice(self, counts: np.ndarray) -> np.ndarray:
        return class_dice(self._without_absent(counts))

    def areas(self, counts: np.ndarray, areas: np.ndarray, unfamiliar: bool) -> list[Interval]:
        """Each class's area in one image, from its expected true `areas` in any unit."""
        total = areas.sum()
        stretch = self._stretch_of(counts, unfamiliar)
        found = []
        for interval, area in zip(self._areas, areas, strict=True):
            _, low, high = interval.around(area / total if total else 0.0, stretch)
            found.append(Interval(area, low * total, high * total))
        return found

    def add(self, folder: FolderCounts, counts: np.ndarray, unfamiliar: bool) -> None:
        """Add one image to a folder's sums. An image without data counts for nothing."""
        if not counts.any():
            return
        if unfamiliar:
            folder.unfamiliar += counts
            folder.unfamiliar_images += 1
        else:
            folder.familiar += counts
            folder.familiar_images += 1
            folder.present |= self._without_absent(counts)[2] > 0

    def folder(self, folder: FolderCounts) -> dict[str, Any]:
        """The contents of estimate.json. An untrusted estimate has no value, and spans 0 to 1."""
        names = FIGURES if self._background is None else (*FIGURES, "foreground_dice")
        reason = self.reason_to_distrust()
        if not reason and folder.unfamiliar_images > MOST_UNFAMILIAR * folder.images:
            share = f"{folder.unfamiliar_images:,} of {folder.images:,}"
            reason = f"too many images are unlike the calibration's ({share})"
        value, change = np.full((2, len(names)), np.nan)
        low, high = np.zeros(len(names)), np.ones(len(names))
        if not reason:
            residuals = self._residuals(folder)
            if residuals.excess > _MOST_EXCESS:
                reason = "the calibration's images are too much alike to speak for another mix of classes"
            else:
                value, low, high, change = self._folder_figures(folder, residuals)
        estimate: dict[str, Any] = {
            name: {"value": _rounded(value[at]), "low": _rounded(low[at]), "high": _rounded(high[at])}
            for at, name in enumerate(names)
        }
        estimate["trusted"] = reason is None
        if reason:
            estimate["reason"] = reason
        return estimate | {
            "coverage": COVERAGE,
            "images": folder.images,
            "unfamiliar": folder.unfamiliar_images,
            "calibration_images": len(self._true),
            "change_from_calibration": dict(zip(names, map(_rounded, change), strict=True)),
        }

    def prefers_dice(self) -> bool:
        """Whether predicted Dice ordered the calibration images better than the mean error probability did.

        Where the background is most of the image, the aim is the order of the true Dice.
        """
        areas = self._true[:, 2].sum(axis=0)
        small = self._background is not None and bool(areas[self._background] > areas.sum() / 2)
        if len(self._true) < LEAST_IMAGES:
            return small
        expected = self._without_absent(self._expected)
        aim = -self._mean_dice(self._true) if small else error_rate(self._true)
        by_dice = rank_correlation(-self._mean_dice(expected), aim)
        by_errors = rank_correlation(error_rate(self._expected), aim)
        # The other order must win by more than chance gives.
        return bool(np.nan_to_num(by_dice - by_errors) > (-1 if small else 1) / math.sqrt(len(aim)))

    def _mean_dice(self, counts: np.ndarray) -> np.ndarray:
        return mean_dice(counts, self._left_out)

    def _without_absent(self, counts: np.ndarray) -> np.ndarray:
        """A class that is not predicted was missed if it is usual, or half its typical area is expected."""
        missed = self._is_usual | (_shares(counts[..., 2, :], counts) >= self._typical_share / 2)
        predicted = counts[..., 0, :] > 0
        present = predicted | (missed & predicted.any(axis=-1, keepdims=True))
        return np.maximum(counts, np.array([0, 0, 1e-9])[:, None]) * present[..., None, :]

    def _stretch(self, counts: np.ndarray) -> np.ndarray:
        """How many times further than usual an image's mix of classes is from the calibration's; at least 1.

        Calibration images that are much alike, such as those of one drive, have small residuals and small
        distances. An image from elsewhere is taken to be as much further off in the one as in the other.
        """
        return np.maximum(1, _mix_distance(counts[..., 0, :], self._mix) / self._usual_distance)

    def _stretch_of(self, counts: np.ndarray, unfamiliar: bool) -> float:
        return math.inf if unfamiliar else float(self._stretch(counts))

    def _folder_figures(self, folder: FolderCounts, residuals: _Residuals) -> tuple[np.ndarray, ...]:
        """The FIGURES, their low and high ends, and their change from the calibration's."""
        familiar = folder.familiar * folder.present
        uncorrected = _expected_figures(familiar, self._void, self._background)
        # A bootstrap that understates how far the mix of classes moves does so for the residual too.
        allowance = np.hypot(
            UNNOTICED * (uncorrected - residuals.calibration), residuals.excess * residuals.margin
        )
        margin = residuals.margin + allowance
        value = (uncorrected + residuals.shift).clip(0, 1)
        low, high = (value - margin).clip(0, 1), (value + margin).clip(0, 1)
        if folder.unfamiliar_images:
            # They take the same share of what is right, or of what is wrong, from each end.
            worst, best = hidden_range(familiar, folder.unfamiliar[0], self._void, self._background)
            low = low * worst / uncorrected.clip(1e-9)
            high = 1 - (1 - high) * (1 - best) / (1 - uncorrected).clip(1e-9)
            present = folder.present | (folder.unfamiliar[0] > 0)
            uncorrected = _expected_figures(
                (folder.familiar + folder.unfamiliar) * present, self._void, self._background
            )
            value = (uncorrected + residuals.shift).clip(low, high)
        return value, low, high, uncorrected - residuals.calibration

    def _residuals(self, folder: FolderCounts) -> _Residuals:
        from scipy.special import stdtrit

        known = len(self._true)
        present = self._without_absent(self._expected)[:, 2] > 0

        def figures(weights: np.ndarray) -> np.ndarray:
            counts = np.tensordot(weights, self._expected, 1)
            return _expected_figures(
                counts * (weights @ present > 0)[..., None, :], self._void, self._background
            )

        def residual(weights: np.ndarray) -> np.ndarray:
            return folder_figures(
                np.tensordot(weights, self._true, 1), self._void, self._background
            ) - figures(weights)

        # Each row of weights is one resample: of the calibration itself, or of a folder like it. Neighbours
        # are drawn together, since frames of one clip say less than as many separate ones.
        generator = np.random.default_rng(0)
        groups = min(_GROUPS, known)
        calibrations = generator.multinomial(groups, np.full(groups, 1 / groups), _RESAMPLES)
        calibrations = calibrations[:, np.arange(known) * groups // known]
        folders = generator.multinomial(folder.familiar_images, np.full(known, 1 / known), _RESAMPLES)
        deviation = _root_mean_square(residual(folders) - residual(calibrations))
        margin = deviation * stdtrit(groups - 1, (1 + COVERAGE) / 2) * math.sqrt(groups / (groups - 1))

        predicted = self._expected[:, 0]
        by_chance = _mix_distance(folders @ predicted, calibrations @ predicted)
        beyond = _mix_distance(folder.familiar[0], self._mix) - np.quantile(by_chance, _BY_CHANCE)
        excess = max(0.0, beyond) / (_root_mean_square(by_chance) + 1e-9)
        return _Residuals(figures(np.ones(known)), residual(np.ones(known)), margin, float(excess))


def _expected_figures(counts: np.ndarray, void: int | None, background: int | None) -> np.ndarray:
    """The FIGURES of counts without their absent classes. What was expected of those is still wrong."""
    figures = folder_figures(counts, void, background)
    figures[..., 0] = counts[..., 1, :].sum(axis=-1) / counts[..., 0, :].sum(axis=-1).clip(1e-9)
    return figures


def hidden_range(
    known: np.ndarray, predicted: np.ndarray, void: int | None = None, background: int | None = None
) -> tuple[np.ndarray, np.ndarray]:
    """The worst and the best FIGURES of `known` counts, joined by `(K,)` `predicted` pixels of any truth.

    At best those are all right. At worst they are all wrong, and truly of the classes that this hurts most.
    """
    best = _expected_figures(known + predicted, void, background)
    hits = known[1]
    sizes = known[0] + predicted + known[2]
    # A pixel that is wrong can be of any class but the one that was predicted.
    room = predicted.sum() - predicted
    scored = np.ones(len(hits), bool)
    if void is not None:
        scored[void] = False
    accuracy = hits.sum() / (known[0] + predicted).sum()
    miou = _least_mean_ratio(hits[scored], (sizes - hits)[scored], room[scored], predicted.sum())
    dice = _least_mean_ratio(2 * hits[scored], sizes[scored], room[scored], predicted.sum())
    worst = [accuracy, miou, dice]
    if background is not None:
        scored[background] = False
        worst.append(_least_mean_ratio(2 * hits[scored], sizes[scored], room[scored], predicted.sum()))
    return np.array(worst), best


def _least_mean_ratio(
    numerators: np.ndarray, denominators: np.ndarray, room: np.ndarray, total: float
) -> float:
    """The least mean of the ratios, if `total` is shared out among the denominators, each within its `room`.

    At the minimum, all that get a part fall equally fast. So they are in proportion to the roots of their
    numerators, and bisection finds the factor.
    """
    roots = np.sqrt(numerators)
    low, high = 1e-9, 1e18
    for _ in range(60):
        factor = math.sqrt(low * high)
        added = (factor * roots - denominators).clip(0, room)
        low, high = (factor, high) if added.sum() < total else (low, factor)
    return float(np.mean(numerators / (denominators + added).clip(1e-9)))


class _ConformalInterval:
    """A conformal interval for a share, from residuals that are each divided by their image's `stretch`.

    On the arcsine scale, residuals near 0 and 1 are like the others. They say nothing of estimates beyond
    those that they came from, so there the interval grows wider.
    """

    def __init__(
        self, estimated: np.ndarray, true: np.ndarray, stretch: np.ndarray, *, centred: bool
    ) -> None:
        known = ~(np.isnan(estimated) | np.isnan(true))
        angles = _angle(estimated[known])
        residuals = _angle(true[known]) - angles
        self._least = angles.min(initial=np.pi / 2)
        self._most = angles.max(initial=0)
        self._shift, self._half_width = 0.0, math.inf
        if len(residuals) >= LEAST_IMAGES:
            if centred:
                self._shift = float(np.median(residuals))
            rank = math.ceil(COVERAGE * (len(residuals) + 1) - 1e-9)
            self._half_width = np.sort(np.abs(residuals - self._shift) / stretch[known])[rank - 1]

    def around(self, share: float, stretch: float) -> Interval:
        """The corrected share, and its interval."""
        angle = _angle(share)
        beyond = max(0, self._least - angle, angle - self._most)
        half_width = math.inf if math.isinf(stretch) else self._half_width * stretch + UNNOTICED * beyond
        angles = angle + self._shift + np.array([0, -half_width, half_width])
        return Interval(*(np.sin(angles.clip(0, np.pi / 2)) ** 2).tolist())


def _angle(shares: Any) -> Any:
    return np.arcsin(np.sqrt(np.clip(shares, 0, 1)))


def _mix_distance(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Hellinger's but for a factor, between the shares of `(..., K)` pixels."""
    one, other = (np.sqrt(each / each.sum(axis=-1, keepdims=True).clip(1)) for each in (first, second))
    return np.linalg.norm(one - other, axis=-1)


def _root_mean_square(values: np.ndarray) -> np.ndarray:
    return np.sqrt(np.ma.filled(np.ma.masked_invalid(values**2).mean(axis=0), np.nan))


def _shares(areas: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """Of the pixels with data."""
    return areas / np.maximum(counts[..., 0, :].sum(axis=-1, keepdims=True), 1)


def _rounded(value: float) -> float | None:
    return None if math.isnan(value) else round(float(value), 6)
