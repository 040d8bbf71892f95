"""How good a folder's labels are, in the one form that the page's first screen shows."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np

from seg_uncertainty.core.console import counted
from seg_uncertainty.core.errors import InputError
from seg_uncertainty.metrics.counts import class_dice
from seg_uncertainty.report.figures import FIGURES
from seg_uncertainty.results.reader import Results
from seg_uncertainty.results.records import RequirementRecord
from seg_uncertainty.results.spot_check import SPOT_CHECK, stored_spot_check


@dataclass(frozen=True)
class Score:
    """A figure's value, and the ends of its interval if it has one."""

    value: float
    low: float | None = None
    high: float | None = None


@dataclass(frozen=True)
class Scorecard:
    """The figures from one source: masks, a calibration's estimate, or a spot check.

    Attributes:
        figures: By their keys in `FIGURES`. `leading` is the one that the page starts with.
        known_by: A sentence on how they are known, and on what that assumes.
        file: The link to all of them, from the result folder.
        coverage: That of the intervals.
        class_iou: By class id, for the classes that are there.
        requirements: Any that were held against these figures, besides the run's own.
    """

    basis: Literal["measured", "estimated", "checked"]
    leading: str
    figures: Mapping[str, Score]
    known_by: str
    file: str
    coverage: float | None = None
    class_iou: Mapping[int, Score] = field(default_factory=dict)
    requirements: Sequence[RequirementRecord] = ()


def leading_figure(figures: Mapping[str, Score], areas: Mapping[int, float], background: int | None) -> str:
    """The figure that suits classes of these areas, by id. A large background would flatter the mIoU."""
    is_mostly_background = background is not None and areas.get(background, 0) > sum(areas.values()) / 2
    return "foreground_dice" if is_mostly_background and "foreground_dice" in figures else "miou"


def measured_scorecard(results: Results) -> Scorecard | None:
    metrics, run = results.metrics, results.run_record
    if not metrics or metrics["miou"] is None:
        return None
    figures = {key: Score(metrics[key]) for key in FIGURES if metrics.get(key) is not None}
    areas = {row["id"]: row["pixels"] for row in metrics["classes"]}
    return Scorecard(
        basis="measured",
        leading=leading_figure(figures, areas, run.background),
        figures=figures,
        known_by=f"Measured against the masks of {counted(run.images, 'image')}.",
        file="metrics.json",
        class_iou={row["id"]: Score(row["iou"]) for row in metrics["classes"] if row["iou"] is not None},
    )


def estimated_scorecard(results: Results) -> Scorecard | None:
    estimate, run = results.estimate, results.run_record
    if not (estimate and estimate["trusted"]):
        return None
    figures = {
        key: _score(estimate[key]) for key in FIGURES if estimate.get(key, {}).get("value") is not None
    }
    counts = _expected_counts(results)
    dice = class_dice(counts)
    ids = results.classes.ids
    calibration = counted(estimate["calibration_images"], "distinct image")
    return Scorecard(
        basis="estimated",
        leading=leading_figure(figures, dict(zip(ids, counts[2], strict=True)), run.background),
        figures=figures,
        known_by=f"Estimated without masks. It holds for images like the calibration's {calibration}.",
        file="estimate.json",
        coverage=estimate["coverage"],
        class_iou={
            id: Score(float(each / (2 - each)))
            for id, each in zip(ids, dice, strict=True)
            if np.isfinite(each) and id != run.void_class
        },
    )


def checked_scorecard(results: Results) -> Scorecard | None:
    assessment = stored_spot_check(results)
    try:
        return _checked(assessment, results.run_record.background) if assessment else None
    except (LookupError, TypeError, ValueError, AttributeError) as error:
        raise InputError(
            f"{results.path / SPOT_CHECK} is damaged; delete it, and run assess again"
        ) from error


def _checked(assessment: Mapping[str, Any], background: int | None) -> Scorecard | None:
    if assessment["miou"]["value"] is None:
        return None
    figures = {
        key: _score(assessment[key]) for key in FIGURES if assessment.get(key, {}).get("value") is not None
    }
    classes = assessment["classes"]
    areas = {row["id"]: row["area"]["value"] for row in classes}
    answers = counted(assessment["answered"], "answer")
    return Scorecard(
        basis="checked",
        leading=leading_figure(figures, areas, background),
        figures=figures,
        known_by=f"From a spot check of these very images, with {answers}.",
        file=SPOT_CHECK,
        coverage=assessment["coverage"],
        class_iou={row["id"]: _score(row["iou"]) for row in classes if row["iou"]["value"] is not None},
        requirements=list(map(RequirementRecord.model_validate, assessment["requirements"])),
    )


def _score(figure: Mapping[str, Any]) -> Score:
    return Score(figure["value"], figure["low"], figure["high"])


def _expected_counts(results: Results) -> np.ndarray:
    """`(3, K)`, summed over the inputs. They are 0 for a class that the estimate finds in none."""
    counts, present = np.zeros((3, len(results.classes))), np.zeros(len(results.classes), bool)
    for record in results.records():
        if record.sums.expected and record.sums.present:
            counts += record.sums.expected
            present |= record.sums.present
    return counts * present
