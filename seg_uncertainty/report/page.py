"""report.html: one page for reviewing a result folder. It loads nothing but the folder's previews."""

import base64
import json
import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any
from urllib.parse import quote

import jinja2

from seg_uncertainty.core.atomic import atomic_path
from seg_uncertainty.core.errors import InputError
from seg_uncertainty.core.maps import BY_DICE, map_named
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
        sentences = verdict(metrics, calibrated="error_probability" in run["maps"])
    except (LookupError, TypeError, ValueError) as error:
        raise InputError(f"{folder / 'metrics.json'} is damaged; run evaluate again to restore it") from error
    try:
        estimate = estimate_sentence(results.estimate if "background" in run else None)
    except (LookupError, TypeError, ValueError) as error:
        raise InputError(f"{folder / 'estimate.json'} is damaged; run predict again to restore it") from error
    images = _Images(results._folder.read_index())
    scores = ranked_scores(metrics)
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
        better_ranking=better_ranking(metrics, run["ranked_by"]),
        lead=lead,
        opens_on=BY_DICE if by_dice else lead or run["ranked_by"],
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

    def __init__(self, records: Iterable[Mapping[str, Any]]) -> None:
        self.columns: dict[str, None] = {}
        self.masked = False
        self.unfamiliar = 0
        self.rows = [self._row(record) for record in records]

    def _row(self, record: Mapping[str, Any]) -> str:
        columns = record["columns"]
        self.columns |= dict.fromkeys(name for name in columns if name != "score")
        self.masked |= record["masked"]
        self.unfamiliar += bool(columns.get("unfamiliar"))
        cells = [
            record["name"],
            quote(os.fsencode(record["name"])),
            *(record[key] for key in ("rank", "kind", "shape", "preview", "slices", "masked")),
            [_short(columns.get(name)) for name in self.columns],
            *([_region(region) for region in record[key]] for key in ("regions", "label_errors")),
        ]
        return jinja2.utils.htmlsafe_json_dumps(cells, separators=(",", ":"))


def _region(region: Mapping[str, Any]) -> list[Any]:
    box = region["box"] and [round(value, 4) for value in region["box"]]
    cells = [_short(region["score"]), region["pixels"], region["class"], region.get("labelled"), box]
    return [*cells, region["suggested"], region["kind"] == "unknown"] if "kind" in region else cells


def _short(value: Any) -> Any:
    return float(f"{value:.5g}") if isinstance(value, float) else value
