"""report.html: one page for reviewing a result folder. It loads nothing but the folder's previews."""

import base64
import json
import os
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any, Literal
from urllib.parse import quote

import jinja2

from seg_uncertainty.core.atomic import atomic_path
from seg_uncertainty.core.errors import InputError
from seg_uncertainty.core.maps import BY_DICE, BY_ERRORS
from seg_uncertainty.drawing.flat_view import SliceStack
from seg_uncertainty.report.estimate import estimate_sentence
from seg_uncertainty.report.plots import reliability_plot, risk_coverage_plot
from seg_uncertainty.report.privacy import PathHider, paths_in
from seg_uncertainty.report.templating import template
from seg_uncertainty.report.verdict import (
    BASELINE,
    best_map,
    better_ranking,
    labels_verdict,
    ranked_scores,
    score_title,
    verdict,
)
from seg_uncertainty.results.folder import PAGE, content_of
from seg_uncertainty.results.quality import ESTIMATED_COLUMNS
from seg_uncertainty.results.reader import Results
from seg_uncertainty.results.records import ImageRecord, Region


@dataclass(frozen=True)
class RegionList:
    """A table of regions on the page, and their list in the viewer. `file` has them all."""

    kind: Literal["doubtful", "unknown", "label-error"]
    heading: str
    note: str
    file: str


@dataclass(frozen=True)
class PageParts:
    """What the page says of a run's findings.

    Attributes:
        verdict: Sentences, of which the first is the headline.
        ranked_column: The column of images.csv that gives the order.
        lists: The kinds of region that are shown.
        judges_maps: Whether masks show how well the maps find errors.
        beside: The layer that the viewer first shows beside the map.
    """

    verdict: Sequence[str]
    ranked_column: str
    lists: Sequence[RegionList]
    judges_maps: bool = True
    beside: Literal["labels", "truth"] = "labels"


def usual_parts(results: Results) -> PageParts:
    """For a run that looks for the model's errors."""
    run, first = results.run_record, next(results.records(), None)
    if not run.maps:
        return _labels_parts(results)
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
            "Patches where the model is sure and the mask disagrees, scored by their summed confidence. "
            "Either may be wrong."
        )
        lists.append(RegionList("label-error", "Likely label errors", errors, "label_errors.csv"))
    return PageParts(
        verdict=verdict(results.metrics, calibrated="error_probability" in run.maps, explained=True),
        ranked_column=BY_DICE if run.ranked_by == BY_DICE else f"mean_{run.ranked_by}",
        lists=[RegionList("doubtful", "Doubtful regions", doubtful, "regions.csv"), *lists],
    )


def _labels_parts(results: Results) -> PageParts:
    note = "Patches where the labels and the mask disagree, by their size. Either may be wrong."
    lists = [RegionList("label-error", "Disagreements", note, "label_errors.csv")] if results.metrics else []
    column = BY_ERRORS if results.metrics else "pixels"
    return PageParts(labels_verdict(results.metrics), column, lists, judges_maps=False, beside="truth")


def write_report(results: Results, parts: PageParts) -> Path:
    """Write the page, record it in run.json, and return its path."""
    folder, run, metrics = results.folder, results.run_record, results.metrics
    try:
        estimate = estimate_sentence(results.estimate)
    except (LookupError, TypeError, ValueError) as error:
        raise InputError(
            f"{folder.root / 'estimate.json'} is damaged; delete it, and run predict again"
        ) from error
    hide = _path_hider(results)
    images = _Images(results, hide)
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
        title=folder.root.resolve().name,
        run=run,
        parts=parts,
        failed=hide(details["failed"]),
        warnings=hide(run.warnings),
        details=json.dumps(hide(details), indent=2, ensure_ascii=False),
        classes=details["classes"],
        metrics=metrics,
        verdict=parts.verdict if images.rows else ["No image was finished, so there is nothing to review."],
        meanings={name: kind.meaning for name, kind in kinds.items()},
        low_is_doubtful=[name for name, kind in kinds.items() if kind.low_is_doubtful],
        better_ranking=better_ranking(metrics, run.ranked_by) if scores else None,
        estimate={**results.estimate, "sentence": estimate} if results.estimate else None,
        scored=scored,
        scores=scores,
        baseline=BASELINE,
        best=best_map(metrics) if scores else None,
        plots={name: base64.b64encode(svg).decode() for name, svg in plots.items()},
        colors={each.id: each.color for each in run.classes},
        images=images,
    )
    # Until its content is recorded, the page is ours whatever it holds.
    folder.write_run(run.replace(written=run.written | {PAGE: None}))
    with atomic_path(folder.page) as partial:
        page.dump(str(partial), "utf-8", errors="backslashreplace")
    folder.write_run(run.replace(written=run.written | {PAGE: content_of(folder.page)}))
    return folder.page


def _path_hider(results: Results) -> PathHider:
    run = results.run_record
    known: list[str | Path] = [results.path, Path.cwd() / "*", Path.home() / "*"]
    known += paths_in([run.settings, run.identity])
    if "images" not in run.settings:
        known += [record.file for record in islice(results.records(), 1)]
    return PathHider(known)


class _Images:
    """The records as short rows of JSON, which take far less memory and page. `data.js` names the cells."""

    def __init__(self, results: Results, hide: PathHider) -> None:
        self._results, self._hide = results, hide
        self.columns: dict[str, None] = {}
        self.masked = self.volumes = self.advised = False
        self.unfamiliar = 0
        untrusted = results.estimate is not None and not results.estimate["trusted"]
        self._left_out = {"score", *ESTIMATED_COLUMNS} if untrusted else {"score"}
        self.rows = [self._row(rank, record) for rank, record in enumerate(results.records(), start=1)]

    def _row(self, rank: int, record: ImageRecord) -> str:
        view, figures = record.view, record.columns.row()
        masked = record.label_errors is not None
        self.columns |= dict.fromkeys(name for name in figures if name not in self._left_out)
        self.masked |= masked
        self.advised |= record.has_second_opinion
        self.unfamiliar += record.columns.unfamiliar
        # Without its grids, a volume has only the one picture of its most doubtful slices.
        has_grids = self._results.folder.class_grids(record.name).is_file()
        size: Sequence[float] = view.preview_size
        stack = None
        if has_grids and len(record.shape) == 3:
            self.volumes = True
            size = [record.shape[0], record.shape[1] * view.aspect]
            stack = {"perStrip": SliceStack(view).per_strip, "axes": view.axes, "flipped": view.flipped}
        cells = [
            *(record.name, quote(os.fsencode(record.name)), self._hide(record.file), record.picture),
            *(rank, record.shape, view.slices, masked, size, has_grids, stack),
            [_short(figures.get(name)) for name in self.columns],
            [self._region(record, region, in_voxels=bool(stack)) for region in record.findings.values()],
        ]
        return jinja2.utils.htmlsafe_json_dumps(cells, separators=(",", ":"))

    def _region(self, record: ImageRecord, region: Region, *, in_voxels: bool) -> list[Any]:
        names = self._results.classes.names
        box: object = [*region.start, *region.stop]
        if not in_voxels:
            box = record.view.box(region.start, region.stop, record.shape)
        labelled = None if region.labelled is None else names[region.labelled]
        cells = [_short(region.score), region.pixels, names[region.predicted], labelled, box]
        if region.suggested is not None:
            cells += [names[region.suggested], region.kind == "unknown"]
        return cells


def _short(value: Any) -> Any:
    return float(f"{value:.5g}") if isinstance(value, float) else value
