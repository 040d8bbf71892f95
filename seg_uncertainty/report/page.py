"""report.html: one page for reviewing a result folder. It loads nothing but the folder's previews."""

import base64
import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Literal

from seg_uncertainty.core.atomic import atomic_path
from seg_uncertainty.core.classes import ClassTable
from seg_uncertainty.core.errors import InputError
from seg_uncertainty.core.maps import BY_ERRORS, DICE_ORDERS
from seg_uncertainty.report.by_class import overlapping_class
from seg_uncertainty.report.estimate import estimate_sentence
from seg_uncertainty.report.next_step import NextStep, next_step
from seg_uncertainty.report.plots import reliability_plot, risk_coverage_plot
from seg_uncertainty.report.privacy import PathHider, paths_in
from seg_uncertainty.report.rows import Rows
from seg_uncertainty.report.scorecard import Score, Scorecard, estimated_scorecard, measured_scorecard
from seg_uncertainty.report.templating import template
from seg_uncertainty.report.verdict import (
    BASELINE,
    best_map,
    better_ranking,
    mixed_up_classes,
    ranked_scores,
    score_title,
    verdict,
)
from seg_uncertainty.results.folder import PAGE, content_of
from seg_uncertainty.results.reader import Results
from seg_uncertainty.results.records import ImageRecord

_NAMED_CLASSES = 3


@dataclass(frozen=True)
class RegionList:
    """A table of regions on the page, and their list in the viewer. `file` has them all."""

    kind: Literal["doubtful", "unknown", "label-error", "object"]
    heading: str
    note: str
    file: str


@dataclass(frozen=True)
class PageParts:
    """What the page says of a run's findings.

    Attributes:
        verdict: Sentences, of which the first is the headline. Under a leading figure they are warnings.
        ranked_column: The column of images.csv that gives the order.
        lists: The kinds of region that are shown.
        judges_maps: Whether masks show how well the maps find errors.
        beside: The layer that the viewer first shows beside the map.
        scorecards: All that is known of the labels' quality. The page leads with the first.
        remark: Gives any sentence that the viewer says of a whole image.
    """

    verdict: Sequence[str]
    ranked_column: str
    lists: Sequence[RegionList]
    judges_maps: bool = True
    beside: Literal["labels", "truth"] = "labels"
    scorecards: Sequence[Scorecard] = ()
    next_step: NextStep | None = None
    remark: Callable[[ImageRecord], str | None] | None = None


def usual_parts(results: Results, checked: Scorecard | None = None) -> PageParts:
    """For a run that looks for the model's errors. `checked` holds the figures of a spot check."""
    run, metrics = results.run_record, results.metrics
    estimated = _estimated(results)
    scorecards = [each for each in (checked, measured_scorecard(results), estimated) if each]
    mixed_up = mixed_up_classes(metrics) if metrics else []
    if run.maps:
        column = run.ranked_by if run.ranked_by in DICE_ORDERS else f"mean_{run.ranked_by}"
    else:
        column = BY_ERRORS if metrics else "pixels"
    return PageParts(
        verdict=[" ".join(mixed_up)] * bool(mixed_up) if scorecards else _why_no_figure(results),
        ranked_column=column,
        lists=[*_object_lists(results), *(_region_lists(results) if run.maps else _disagreements(results))],
        judges_maps=bool(run.maps),
        beside="labels" if run.maps else "truth",
        scorecards=scorecards,
        next_step=None if mixed_up else next_step(results, scorecards[0] if scorecards else None),
    )


def _estimated(results: Results) -> Scorecard | None:
    try:
        estimate_sentence(results.estimate)  # it reads all that the page takes from an untrusted one
        return estimated_scorecard(results)
    except InputError:
        raise
    except (AttributeError, LookupError, TypeError, ValueError) as error:
        raise InputError(
            f"{results.path / 'estimate.json'} is damaged; delete it, and run predict again"
        ) from error


def _why_no_figure(results: Results) -> list[str]:
    headline = "The quality of these labels is not known yet."
    if results.metrics:
        return [headline, "The masks are all void. Check the masks and --ignore."]
    if untrusted := estimate_sentence(results.estimate):
        return [headline, untrusted]
    if not results.run_record.maps:
        return [
            headline,
            "There are no masks, and labels alone show no doubt. They are only counted and shown.",
        ]
    return [headline, "There are no masks. The maps below show where errors are likely, but not how many."]


def _object_lists(results: Results) -> list[RegionList]:
    note = "Objects that may be false or missed, scored by their size times the doubt that they raise."
    return [RegionList("object", "Doubtful objects", note, "objects.csv")] * results.run_record.counts_objects


def _region_lists(results: Results) -> list[RegionList]:
    run, first = results.run_record, next(results.records(), None)
    doubtful = "Patches where the labels are in doubt, scored by the doubt in their "
    doubtful += f"{score_title(first.regions_by if first else run.ranked_by)}, summed."
    lists = []
    if first and first.has_second_opinion:
        doubtful += " An arrow points to the class that both opinions together favour."
    if first and "disagreement" in first.columns.maps:
        doubtful += (
            " The second opinion learnt from the network, so it cannot find an error that the network makes "
            "everywhere."
        )
    if first and "novelty" in first.columns.maps:
        unknown = "Patches unlike anything in the reference images, scored by their summed novelty."
        lists.append(RegionList("unknown", "Unknown objects", unknown, "regions.csv"))
    if first and first.label_errors is not None:
        errors = (
            "Patches where the network is sure and the mask disagrees, scored by their summed confidence. "
            "Either may be wrong."
        )
        lists.append(RegionList("label-error", "Likely errors in the masks", errors, "label_errors.csv"))
    return [RegionList("doubtful", "Doubtful regions", doubtful, "regions.csv"), *lists]


def _disagreements(results: Results) -> list[RegionList]:
    note = "Patches where the labels and the mask disagree, by their size. Either may be wrong."
    return [RegionList("label-error", "Disagreements", note, "label_errors.csv")] if results.metrics else []


def write_report(results: Results, parts: PageParts) -> Path:
    """Write the page, record it in run.json, and return its path."""
    folder, run, metrics = results.folder, results.run_record, results.metrics
    scorecard = parts.scorecards[0] if parts.scorecards else None
    is_untrusted = results.estimate is not None and not results.estimate["trusted"]
    hide = _path_hider(results)
    images = Rows(results, hide, parts.remark)
    scores = ranked_scores(metrics) if parts.judges_maps else []
    plots = {}
    scored = bool(metrics and metrics["pixels"])
    if metrics and scored and run.maps:
        plots["reliability"] = reliability_plot(metrics)
        if scores:
            plots["risk_coverage"] = risk_coverage_plot(metrics)
    kinds = {name: run.map_kind(name) for name in run.maps}
    details = run.to_json()
    del details["written"]
    page = template("report.html").stream(
        title=overlapping_class(results) or folder.root.resolve().name,
        has_index=overlapping_class(results) is not None,
        run=run,
        parts=parts,
        failed=hide(details["failed"]),
        warnings=hide(run.warnings),
        details=json.dumps(hide(details), indent=2, ensure_ascii=False),
        classes=details["classes"],
        metrics=metrics,
        verdict=parts.verdict if images.rows else ["No image was finished, so there is nothing to review."],
        scorecard=scorecard,
        scorecards=parts.scorecards,
        untrusted=estimate_sentence(results.estimate) if is_untrusted else None,
        requirements=[
            each.replace(grounds=hide(each.grounds))
            for each in (*(scorecard.requirements if scorecard else ()), *run.requirements)
        ],
        worst_classes=_worst_classes(scorecard, run.background) if scorecard else [],
        doubted_classes=_doubted_classes(images.scores[parts.lists[0].kind], results.classes)
        if parts.lists
        else [],
        maps_verdict=verdict(metrics, explained=True) if metrics and parts.judges_maps and scored else [],
        meanings={name: kind.meaning for name, kind in kinds.items()},
        low_is_doubtful=[name for name, kind in kinds.items() if kind.low_is_doubtful],
        better_ranking=better_ranking(metrics, run.ranked_by) if scores else None,
        estimate=results.estimate,
        scored=scored,
        scores=scores,
        baseline=BASELINE,
        best=best_map(metrics) if scores else None,
        plots={name: base64.b64encode(svg).decode() for name, svg in plots.items()},
        colors={each.id: each.color for each in run.classes},
        class_names={each.id: each.name for each in run.classes},
        images=images,
    )
    # Until its content is recorded, the page is ours whatever it holds.
    folder.write_run(run.replace(written=run.written | {PAGE: None}))
    with atomic_path(folder.page) as partial:
        page.dump(str(partial), "utf-8", errors="backslashreplace")
    folder.write_run(run.replace(written=run.written | {PAGE: content_of(folder.page)}))
    return folder.page


def _worst_classes(scorecard: Scorecard, background: int | None) -> list[tuple[int, Score]]:
    """Their ids and IoUs. None where there is only one class to find, since the leading figure is its own."""
    classes = [(id, score) for id, score in scorecard.class_iou.items() if id != background]
    return sorted(classes, key=lambda each: each[1].value)[:_NAMED_CLASSES] if len(classes) > 1 else []


def _path_hider(results: Results) -> PathHider:
    run = results.run_record
    known: list[str | Path] = [results.path, Path.cwd() / "*", Path.home() / "*"]
    known += paths_in([run.settings, run.identity])
    if "images" not in run.settings:
        known += [record.file for record in islice(results.records(), 1)]
    return PathHider(known)


def _doubted_classes(scores: Mapping[int, float], classes: ClassTable) -> list[tuple[int, float]]:
    """The ids of the channels whose regions score most, each with its share of all the scores."""
    total = sum(scores.values())
    if len(classes) <= 2 or not total:
        return []
    most = sorted(scores, key=lambda channel: -scores[channel])[:_NAMED_CLASSES]
    return [(classes.ids[channel], scores[channel] / total) for channel in most]
