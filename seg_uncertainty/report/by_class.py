"""The page above the result folders of overlapping classes: a row for each, which leads to its own page."""

import os
from pathlib import Path
from typing import Any
from urllib.parse import quote

from seg_uncertainty.core.atomic import write_text
from seg_uncertainty.core.console import counted, say
from seg_uncertainty.report.estimate import spelt
from seg_uncertainty.report.figures import FIGURES
from seg_uncertainty.report.templating import template
from seg_uncertainty.results.by_class import record_classes
from seg_uncertainty.results.reader import Results


def overlapping_class(results: Results) -> str | None:
    """The name of the class, if these are the results of one among several that overlap."""
    return results.classes.names[1] if "output_index" in results.run_record.identity else None


def write_index(results: Results) -> None:
    rows = [_row(name, own) for name, own in results.by_class.items()]
    page = template("classes.html").render(title=results.path.resolve().name, rows=rows)
    write_text(results.path / "report.html", page)
    record_classes(results.path, list(results.by_class))


def print_index(results: Results, out: Path) -> None:
    rows = [_row(name, own) for name, own in results.by_class.items()]
    say(f"Results for {counted(min(row['images'] for row in rows), 'image')} are in {out}, class by class")
    for row in rows:
        parts = [] if row["dice"] is None else [f"foreground Dice {row['dice']:.3f}"]
        if estimate := row["estimate"]:
            parts += [estimate]
        if row["images"] > 1 and row["order"]:
            parts += [f"{row['order']} in {row['worst']}"]
        say(f"  {row['name']}: {', '.join(parts) or out / row['folder']}")
    say(f"Review them in {out / 'report.html'}")


def _row(name: str, results: Results) -> dict[str, Any]:
    metrics = results.metrics or {}
    worst = next((record.name for record in results.records()), None)
    folder = quote(results.path.name)
    return {
        "name": name,
        "folder": results.path.name,
        "link": f"{folder}/report.html",
        "images": results.run_record.images,
        "failed": len(results.run_record.failed),
        "unmet": sum(not each.met for each in results.run_record.requirements),
        "dice": metrics.get("foreground_dice"),
        "miou": metrics.get("miou"),
        "estimate": _estimate(results.estimate),
        "worst": worst,
        "order": _order(results),
        "thumbnail": worst and f"{folder}/previews/thumbnail/{quote(os.fsencode(worst))}.jpg",
    }


def _order(results: Results) -> str | None:
    """What puts an image first. Labels alone are ranked only by masks."""
    if results.run_record.maps:
        return "most uncertain"
    return "most errors" if results.metrics else None


def _estimate(estimate: dict[str, Any] | None) -> str | None:
    if not estimate:
        return None
    if not estimate["trusted"]:
        return "no estimate can be trusted"
    key = "foreground_dice" if estimate.get("foreground_dice", {}).get("value") is not None else "miou"
    return f"estimated {FIGURES[key].title} {spelt(estimate[key], key)}"
