"""The `select` command: a result folder in, a list of what to label out. It loads no model."""

from collections.abc import Sequence
from pathlib import Path

from seg_uncertainty.core.console import counted, progress_bar, say
from seg_uncertainty.core.errors import InputError, warn
from seg_uncertainty.handoff.annotation_tools import ANNOTATION_TOOLS
from seg_uncertainty.handoff.choice import Candidate, candidates, choose
from seg_uncertainty.handoff.folder import LIST, SelectionFolder
from seg_uncertainty.handoff.review_marks import read_reviews
from seg_uncertainty.handoff.task import TaskMaker, input_path
from seg_uncertainty.handoff.variety import choose_varied
from seg_uncertainty.results.csv_files import write_csv
from seg_uncertainty.results.reader import Results, Row


def select_for_labelling(
    folder: Path,
    out: Path,
    *,
    count: int,
    to: str | None,
    marks: Path | None,
    tile: int,
    varied: bool,
    overwrite: bool,
) -> list[Row]:
    results = Results(folder)
    records = list(results.records())
    if not records:
        raise InputError(f"{folder} holds no finished image; run predict again")
    if not results.run_record.maps:
        raise InputError(
            f"{folder} holds labels alone, which show no doubt to choose by; run predict again with "
            "--second-opinion, into another --out"
        )
    destination = SelectionFolder(out, to, overwrite)
    with destination.held():
        with results.checking():
            reviews = read_reviews(marks, results.path, records) if marks else {}
            found = candidates(results, records, reviews, tile, count)
        if not found:
            raise InputError(
                "there is nothing to choose: every image is marked fine, or has no data or no doubt"
            )
        if to:
            found = _taken_by(to, found)
        _warn_of_count(found, count)
        chosen = (choose_varied if varied else choose)(results, found, count)
        if to:
            _export(results, chosen, to, destination.staging)
        rows = _write_list(chosen, destination.staging / LIST)
        destination.publish(map(input_path, records))
    tiles = sum(each.tile is not None for each in chosen)
    kinds = [counted(n, kind) for kind, n in (("image", len(chosen) - tiles), ("tile", tiles)) if n]
    say(f"Chose {' and '.join(kinds)} from {counted(len(records), 'input')}: {out / LIST}")
    if to:
        say(f"Their labels for {to} are in {out / ANNOTATION_TOOLS[to].files[0]}")
    return rows


def _taken_by(to: str, found: Sequence[Candidate]) -> list[Candidate]:
    """One folder may hold both pictures and volumes, and no program takes both."""
    axes = ANNOTATION_TOOLS[to].axes
    taken = [each for each in found if len(each.record.shape) == axes]
    others = [each for each in found if len(each.record.shape) != axes]
    if others:
        *first, last = (name for name, tool in ANNOTATION_TOOLS.items() if tool.axes != axes)
        names = f"{', '.join(first)} or {last}" if first else last
        cause = f"--to {to} takes no {'volumes' if axes == 2 else '2D images'}, such as {others[0].name}"
        if not taken:
            raise InputError(f"{cause}; give --to {names}")
        warn(f"{cause}, so they are left out; for those, give --to {names}")
    return taken


def _warn_of_count(found: Sequence[Candidate], count: int) -> None:
    if len(found) < count:
        warn(f"--count is {count:,}, and the folder has only {len(found):,} to choose from")
    asked = sum(each.asked is not None for each in found)
    if asked > count:
        warn(f"{asked:,} are marked for correction; raise --count to take them all")


def _export(results: Results, chosen: Sequence[Candidate], to: str, out: Path) -> None:
    """The tiles of one input come together, where its first one ranks."""
    ranks: dict[str, int] = {}
    for each in chosen:
        ranks.setdefault(each.name, len(ranks))
    ordered = sorted(chosen, key=lambda each: ranks[each.name])
    maker = TaskMaker(results)
    ANNOTATION_TOOLS[to].write(map(maker.task, progress_bar(ordered, desc="exporting")), maker.classes, out)


def _write_list(chosen: Sequence[Candidate], path: Path) -> list[Row]:
    rows = [_row(rank, each) for rank, each in enumerate(chosen, 1)]
    columns = list(dict.fromkeys(column for row in rows for column in row))
    write_csv(path, columns, rows)
    return [{column: row.get(column) for column in columns} for row in rows]


def _row(rank: int, chosen: Candidate) -> Row:
    row = {"rank": rank, "name": chosen.name, "file": chosen.record.file, "reason": chosen.reason}
    if chosen.tile:
        down, across = chosen.tile
        row |= {"x": across.start, "y": down.start}
        row |= {"width": across.stop - across.start, "height": down.stop - down.start}
    return row
