"""report.html: one page for reviewing a result folder. It loads nothing but the folder's previews."""

import base64
import hashlib
import json
import os
from collections.abc import Mapping
from functools import cached_property
from pathlib import Path
from typing import Any
from urllib.parse import quote

import jinja2

from seg_uncertainty.core.atomic import atomic_path
from seg_uncertainty.core.errors import InputError
from seg_uncertainty.core.maps import BY_DICE, map_named
from seg_uncertainty.drawing.flat_view import FlatView, SliceStack
from seg_uncertainty.report.audit import audit_verdict, is_audit
from seg_uncertainty.report.estimate import estimate_sentence
from seg_uncertainty.report.plots import reliability_plot, risk_coverage_plot
from seg_uncertainty.report.templating import template
from seg_uncertainty.report.verdict import (
    BASELINE,
    best_map,
    better_ranking,
    leading_map,
    ranked_scores,
    verdict,
)
from seg_uncertainty.results.reader import Results


def write_report(results: Results) -> Path:
    """Write the page, and return its path."""
    folder, run, metrics = results._folder.root, results.run, results.metrics
    try:
        calibrated = "error_probability" in run["maps"]
        sentences = (
            audit_verdict(results)
            if is_audit(run)
            else verdict(metrics, calibrated=calibrated, explained=True)
        )
    except (LookupError, TypeError, ValueError) as error:
        raise InputError(f"{folder / 'metrics.json'} is damaged; run evaluate again to restore it") from error
    try:
        estimate = estimate_sentence(results.estimate if "background" in run else None)
    except (LookupError, TypeError, ValueError) as error:
        raise InputError(f"{folder / 'estimate.json'} is damaged; run predict again to restore it") from error
    images = _Images(results)
    scores = [] if is_audit(run) else ranked_scores(metrics)
    lead, order = leading_map(run, metrics), {"column": "rank", "falling": False}
    if lead and lead != run["ranked_by"]:
        order = {"column": f"mean_{lead}", "falling": not map_named(lead).low_is_doubtful}
    by_dice = run.get("best_order") == BY_DICE and not run.get("chosen", True)
    if by_dice:
        order = {"column": BY_DICE, "falling": False}
    plots = {}
    if metrics and metrics["pixels"]:
        plots["reliability"] = reliability_plot(metrics)
        if scores:
            plots["risk_coverage"] = risk_coverage_plot(metrics)
    page = template("report.html").stream(
        title=folder.resolve().name,
        run=run,
        details=json.dumps(run, indent=2, ensure_ascii=False),
        metrics=metrics,
        verdict=sentences if images.rows else ["No image was finished, so there is nothing to review."],
        meanings={name: map_named(name).meaning for name in run["maps"]},
        low_is_doubtful=[name for name in run["maps"] if map_named(name).low_is_doubtful],
        better_ranking=better_ranking(metrics, run["ranked_by"]),
        lead=lead,
        digest=_digest(run),
        region_map="error_probability" if run["ranked_by"] == BY_DICE else run["ranked_by"],
        estimate=estimate and {**(results.estimate or {}), "sentence": estimate},
        order=order,
        scores=scores,
        baseline=BASELINE,
        best=best_map(metrics),
        plots={name: base64.b64encode(svg).decode() for name, svg in plots.items()},
        colors={entry["id"]: entry["color"] for entry in run["classes"]},
        images=images,
    )
    path = folder / "report.html"
    with atomic_path(path) as partial:
        page.dump(str(partial), "utf-8", errors="backslashreplace")
    return path


class _Images:
    """The index as short rows of JSON, which take far less memory and page than its records.

    `templates/data.js` names the cells again.
    """

    def __init__(self, results: Results) -> None:
        self._results = results
        self.columns: dict[str, None] = {}
        self.masked = self.volumes = False
        self.unfamiliar = 0
        self.rows = [self._row(record) for record in results._folder.read_index()]

    def _row(self, record: Mapping[str, Any]) -> str:
        name, shape, columns = record["name"], record["shape"], record["columns"]
        self.columns |= dict.fromkeys(name for name in columns if name != "score")
        self.masked |= record["masked"]
        self.unfamiliar += bool(columns.get("unfamiliar"))
        # Release 0.1 wrote no grids, and of a volume only the picture of its six most doubtful slices.
        grids, size, stack = self._results._folder.class_grids(name).is_file(), record["preview"], None
        if grids and len(shape) == 3:
            view = FlatView(**record["sheet"])
            self.volumes, size = True, [shape[0], shape[1] * view.aspect]
            stack = {"perStrip": SliceStack(view).per_strip, "axes": view.axes, "flipped": view.flipped}
        cells = [
            name,
            quote(os.fsencode(name)),
            record.get("file") or self._files.get(name, name),
            *(record[key] for key in ("rank", "shape", "slices", "masked")),
            *(size, grids, stack),
            [_short(columns.get(name)) for name in self.columns],
            *([_region(each, bool(stack)) for each in record[key]] for key in ("regions", "label_errors")),
        ]
        return jinja2.utils.htmlsafe_json_dumps(cells, separators=(",", ":"))

    @cached_property
    def _files(self) -> dict[str, str]:
        """An index of release 0.1 lacks them."""
        try:
            return {row["name"]: row["file"] for row in self._results.images}
        except (InputError, KeyError):
            return {}


def _region(region: Mapping[str, Any], in_voxels: bool) -> list[Any]:
    box = [*region["start"], *region["stop"]] if in_voxels else region["box"]
    cells = [_short(region["score"]), region["pixels"], region["class"], region.get("labelled"), box]
    return [*cells, region["suggested"], region["kind"] == "unknown"] if "kind" in region else cells


def _digest(run: Mapping[str, Any]) -> str:
    """Tells these results from others that later take their folder, whose marks would not be theirs."""
    identity = {key: value for key, value in run["identity"].items() if value is not None}
    return hashlib.sha256(json.dumps(identity, sort_keys=True).encode()).hexdigest()[:16]


def _short(value: Any) -> Any:
    return float(f"{value:.5g}") if isinstance(value, float) else value
