"""Which of two result folders is better, and by how much: the contents of comparison.json."""

import re
from collections.abc import Sequence
from typing import Any

import numpy as np

from seg_uncertainty.calibration.estimates import COVERAGE, FIGURES, MOST_UNFAMILIAR, UNNOTICED
from seg_uncertainty.comparison.same_scene import is_same_scene
from seg_uncertainty.comparison.scores import Scores, read_scores
from seg_uncertainty.core.console import counted, note
from seg_uncertainty.core.errors import InputError
from seg_uncertainty.metrics.counts import jackknife_margin, without_each_block
from seg_uncertainty.results.csv_files import plain
from seg_uncertainty.results.reader import Results

FORMAT, FORMAT_VERSION = "seg-uncertainty comparison", 1
# Of mIoU. A paired interval can exclude 0 for a difference that matters to nobody.
LEAST_DIFFERENCE = 0.01
# Assumed, between what two calibrations fail to notice of the same images' change from their own.
_CORRELATION = 0.5

Row = dict[str, Any]


def compare_results(a: Results, b: Results, paired: bool | None = None) -> Row:
    """Every difference is b's figure less a's. docs/formats.md lists the keys."""
    measured, classes = _both_measured(a, b), _shared_classes(a, b)
    sides = [read_scores(each, list(classes), measured=measured) for each in (a, b)]
    shared = _paired_names(sides[0], sides[1], paired, measured=measured)
    names = [shared or sorted(side.images, key=_natural) for side in sides]
    counts = [side.counts(own) for side, own in zip(sides, names, strict=True)]
    first, second = (side.figures(own.sum(axis=0)) for side, own in zip(sides, counts, strict=True))
    without = [side.figures(without_each_block(own)) for side, own in zip(sides, counts, strict=True)]
    if shared:
        margins = jackknife_margin(without[1] - without[0], COVERAGE)
    else:
        margins = np.hypot(*(jackknife_margin(own, COVERAGE) for own in without))
    below, above = margins.copy(), margins.copy()
    reason, whole = None, len(FIGURES)
    if not measured:
        reason = " and ".join(filter(None, map(_distrust, "AB", sides, names)))
        margin = _with_calibrations(margins[:whole], (second - first)[:whole], *sides, paired=bool(shared))
        a_lower, a_higher = sides[0].hidden(names[0])
        b_lower, b_higher = sides[1].hidden(names[1])
        below[:whole] = margin + b_lower + a_higher
        above[:whole] = margin + b_higher + a_lower
        # A class's own estimate is neither corrected nor tested in calibration.
        below[whole:] = above[whole:] = np.nan
    if reason:
        first[:] = second[:] = np.nan
    rows = list(map(_difference, first, second, below, above))
    figures = dict(zip(FIGURES, rows, strict=False))
    by_class = [
        {"id": id, "name": classes[id], **row}
        for id, row in zip(classes, rows[whole:], strict=True)
        if (row["a"], row["b"]) != (None, None)
    ]
    background = a.run_record.background
    by_dice = background is not None and background == b.run_record.background
    column = ("" if measured else "predicted_") + ("dice" if by_dice else "error_rate")
    by_image = [
        {"name": name, **_change(*(side.images[name].columns.get(column) for side in sides))}
        for name in shared
        if not reason
    ]
    return {
        "format": FORMAT,
        "format_version": FORMAT_VERSION,
        "verdict": verdict_of(figures["miou"]),
        "trusted": not reason,
        **({"reason": reason} if reason else {}),
        "basis": "measured" if measured else "estimated",
        "paired": bool(shared),
        "coverage": COVERAGE,
        "least_difference": LEAST_DIFFERENCE,
        **figures,
        **{key: _described(side, own) for key, side, own in zip("ab", sides, names, strict=True)},
        "different_masks": int((counts[0] != counts[1])[:, 2].any(axis=1).sum())
        if measured and shared
        else 0,
        "classes": sorted(by_class, key=lambda row: -abs((row["b"] or 0) - (row["a"] or 0))),
        "image_figure": column,
        "images": sorted(by_image, key=lambda row: -abs(image_gain(row, column))),
    }


def image_gain(row: Row, column: str) -> float:
    """How much better b did on one image. With nothing to find and nothing found, a Dice counts as 1."""
    a, b = (1 if row[key] is None else row[key] for key in "ab")
    return b - a if column.endswith("dice") else a - b


def _both_measured(a: Results, b: Results) -> bool:
    """Otherwise both are estimated. A measured figure is never held against an estimated one."""
    masks = [bool(each.metrics and each.metrics.get("pixels")) for each in (a, b)]
    estimates = [bool(each.estimate) for each in (a, b)]
    if all(masks) or all(estimates):
        return all(masks)
    for each, *figures in zip((a, b), masks, estimates, strict=True):
        if not any(figures):
            raise InputError(
                f"{each.path} has neither measured nor estimated figures; make it with evaluate --masks DIR, "
                "or with predict --calibration FILE"
            )
    measured, estimated = (a, b) if masks[0] else (b, a)
    raise InputError(
        f"{measured.path} has only measured figures and {estimated.path} only estimates; "
        "run the first with --calibration, or the second with masks"
    )


def _shared_classes(a: Results, b: Results) -> dict[int, str]:
    """Names by id. Their order and letter case may differ, and one folder may have only a count."""
    first, second = ({each.id: each.name for each in results.run_record.classes} for results in (a, b))
    for id in sorted({*first, *second}):
        names = first.get(id), second.get(id)
        if None in names or len({str(n).strip().casefold() for n in names} - {f"class_{id}"}) > 1:
            one, other = ("missing" if name is None else repr(name) for name in names)
            raise InputError(
                f"the classes differ: id {id} is {one} in {a.path} and {other} in {b.path}; "
                "give both runs the same --classes"
            )
    return {id: second[id] if name == f"class_{id}" else name for id, name in first.items()}


def _paired_names(a: Scores, b: Scores, paired: bool | None, *, measured: bool) -> list[str]:
    """In the order of the frames. Empty where the folders hold different images."""
    shared = sorted(a.images.keys() & b.images.keys(), key=_natural)
    if paired and not shared:
        raise InputError(f"{a.results.path} and {b.results.path} share no image's name; leave out --paired")
    if paired is not None:
        return shared if paired else []
    if 2 * len(shared) < min(len(a.images), len(b.images)):
        return []
    advice = "add --paired if equal names mean the same scene, or else --no-paired"
    for name in shared:
        if a.images[name].shape != b.images[name].shape:
            raise InputError(f"both folders have an image {name}, but in different sizes; {advice}")
    others = [name for name in shared if not is_same_scene(a, b, name, measured=measured)]
    if 2 * len(others) > len(shared):
        note(f"equal names, such as {others[0]}, are different pictures, so they are not paired")
        return []
    if others:
        raise InputError(f"both folders have an image {others[0]}, but they look different; {advice}")
    return shared


def _natural(name: str) -> tuple[list[Any], str]:
    """Frame 9 comes before frame 10."""
    return [int(part) if i % 2 else part for i, part in enumerate(re.split(r"(\d{1,18})", name))], name


def _with_calibrations(
    margin: np.ndarray, difference: np.ndarray, a: Scores, b: Scores, *, paired: bool
) -> np.ndarray:
    """Widen a margin over images by what the estimates themselves may be off."""
    first, second = (side.results.run_record.identity.get("calibration") for side in (a, b))
    if first and first == second:
        # Its own error is in both figures. What is left is the part of a change that it does not notice.
        return margin + UNNOTICED * np.abs(difference)
    covariance = paired * _CORRELATION * (UNNOTICED * a.change) * (UNNOTICED * b.change)
    return np.sqrt(margin**2 + a.margin**2 + b.margin**2 - 2 * covariance)


def _distrust(letter: str, side: Scores, names: Sequence[str]) -> str | None:
    estimate = side.results.estimate or {}
    if not estimate.get("trusted"):
        return f"in {letter} {estimate.get('reason', 'the estimate is not trusted')}"
    # The folder as a whole may be familiar, and the part that is compared not.
    if (unfamiliar := sum(side.images[n].columns.unfamiliar for n in names)) > MOST_UNFAMILIAR * len(names):
        share = f"{unfamiliar:,} of {counted(len(names), 'compared image')}"
        return f"in {letter} too many are unlike the calibration's ({share})"
    return None


def _change(a: float | None, b: float | None) -> Row:
    return {"a": plain(a), "b": plain(b), "difference": None if a is None or b is None else plain(b - a)}


def _difference(a: float, b: float, below: float, above: float) -> Row:
    # As far as two shares can differ.
    low, high = np.clip([b - a - below, b - a + above], -1, 1)
    return {**_change(a, b), "low": plain(low), "high": plain(high)}


def verdict_of(miou: Row) -> str:
    """Which is better, "a" or "b"; or else "same" or "unclear"."""
    difference, low, high = (miou[key] for key in ("difference", "low", "high"))
    if low is None:
        return "unclear"
    if abs(difference) >= LEAST_DIFFERENCE and (low > 0 or high < 0):
        return "b" if difference > 0 else "a"
    return "same" if max(-low, high) < LEAST_DIFFERENCE else "unclear"


def _described(side: Scores, compared: Sequence[str]) -> Row:
    left_out = {*side.images, *side.unscored} - {*compared}
    return {
        "folder": str(side.results.path),
        "images": len(compared),
        "left_out": sorted(left_out, key=_natural),
        "failed": len(side.results.run_record.failed),
    }
