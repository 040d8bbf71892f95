"""A comparison in plain words, and its page, which loads nothing."""

import base64
import os
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any
from urllib.parse import quote

from seg_uncertainty.comparison.changes import A_IS_RIGHT, B_IS_RIGHT, DIFFERENT, change_in
from seg_uncertainty.comparison.difference import image_gain
from seg_uncertainty.core.console import counted
from seg_uncertainty.report.templating import template
from seg_uncertainty.results.reader import Results

_SHOWN, _NAMED = 8, 3


def comparison_sentence(comparison: Mapping[str, Any]) -> str:
    miou, verdict = comparison["miou"], comparison["verdict"]
    if not comparison["trusted"]:
        reason = comparison["reason"]
        return f"The estimates cannot tell which is better. They cannot be trusted, because {reason}."
    if miou["difference"] is None:
        return "No verdict: one of the folders has no class to take an mIoU over."
    first, second = (comparison[key]["images"] for key in "ab")
    images = (
        counted(first, "paired image")
        if comparison["paired"]
        else f"{first:,} and {second:,} unpaired images"
    )
    basis = "measured against masks" if comparison["basis"] == "measured" else "estimated without masks"
    figures = f"the mIoU, {basis} on {images}, is {miou['a']:.3f} for A and {miou['b']:.3f} for B"
    if miou["low"] is None:
        return f"There are too few images to tell which is better: {figures}."
    least = comparison["least_difference"]
    opening = {
        "a": "A is better",
        "b": "B is better",
        "same": f"No difference that counts ({least:g} or more)",
        "unclear": "These images cannot tell which is better",
    }[verdict]
    return (
        f"{opening}: {figures}, a change of {miou['difference']:+z.3f} "
        f"({comparison['coverage']:.0%} interval {miou['low']:+z.3f} to {miou['high']:+z.3f})."
    )


def comparison_notes(comparison: Mapping[str, Any]) -> Iterator[str]:
    """What the figures leave out, or may mislead about."""
    for letter in "AB":
        side = comparison[letter.lower()]
        if names := side["left_out"]:
            some = ", ".join(names[:_NAMED]) + ", …" * (len(names) > _NAMED)
            cause = "not scored in both folders" if comparison["paired"] else "with no pixel to score"
            yield f"Left out of {letter}, as {cause}: {counted(len(names), 'image')} ({some})"
        if side["failed"]:
            yield f"{counted(side['failed'], 'file')} failed in {letter}'s run, and had no part in this"
    if count := comparison["different_masks"]:
        yield (
            f"The masks of {counted(count, 'image')} differ between the folders. If equal names are not the "
            "same images, add --no-paired"
        )


def comparison_page(comparison: Mapping[str, Any], folders: Sequence[Results], out: Path) -> str:
    """`out` is the folder that the page will lie in."""
    pages = [_link(each.folder.page, out) for each in folders]

    def shown(sign: int) -> tuple[list[dict[str, Any]], int]:
        rows = [row for row in comparison["images"] if sign * image_gain(row, comparison["image_figure"]) > 0]
        return [_illustrated(row, folders, pages) for row in rows[:_SHOWN]], len(rows)

    changed = {"Better in B": shown(1), "Better in A": shown(-1)}
    return template("comparison.html").render(
        comparison=comparison,
        sentence=comparison_sentence(comparison),
        notes=list(comparison_notes(comparison)),
        names=[each.path.resolve().name for each in folders],
        folders=_distinct_ends(*(each.path.resolve() for each in folders)),
        pages=pages,
        change_colors={"b": B_IS_RIGHT, "a": A_IS_RIGHT, "neither": DIFFERENT},
        colors={each.id: each.color for each in folders[0].run_record.classes},
        changed=dict(reversed(changed.items())) if comparison["verdict"] == "a" else changed,
    )


def _illustrated(
    row: Mapping[str, Any], folders: Sequence[Results], pages: Sequence[str | None]
) -> dict[str, Any]:
    """An image's row with its pictures, and with links that open it in each run's page."""
    name = row["name"]
    change = change_in(name, *folders)
    place = f"#image={quote(os.fsencode(name))}&compare=labels"
    if change and change.slice is not None:
        place += f"&slice={change.slice}"
    if change:
        pictures: Mapping[str, str | None] = change.pictures
    else:
        pictures = {key: _thumbnail(each, name) for key, each in zip("ab", folders, strict=True)}
    return {**row, "change": change, "pictures": pictures, "links": [page and page + place for page in pages]}


def _link(page: Path, out: Path) -> str | None:
    """A relative address. None where it would spell out the whole path, or the name of the user's home."""
    page, out = page.resolve(), out.resolve()
    shared = next((parent for parent in page.parents if out.is_relative_to(parent)), None)
    if not page.is_file() or shared is None or shared == shared.parent:
        return None
    if page.is_relative_to(home := Path.home().resolve()) and not shared.is_relative_to(home):
        return None
    return quote(os.fsencode(Path(os.path.relpath(page, out)).as_posix()))


def _distinct_ends(first: Path, second: Path) -> list[str]:
    """As few of each path's last names as tell the two apart, since the page may be sent to others."""
    names = 1
    while names < min(len(first.parts), len(second.parts)) - 1 and first != second:
        if first.parts[-names:] != second.parts[-names:]:
            break
        names += 1
    return ["/".join(path.parts[-names:]) for path in (first, second)]


def _thumbnail(results: Results, name: str) -> str | None:
    try:
        return base64.b64encode(results.folder.preview(name, "thumbnail").read_bytes()).decode()
    except (OSError, ValueError):
        return None
