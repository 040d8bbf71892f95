"""The folder that `select` writes. People correct an export in place, so none is ever replaced."""

import os
import tempfile
from collections.abc import Sequence
from pathlib import Path

from seg_uncertainty.core.console import progress_bar
from seg_uncertainty.core.errors import InputError, warn
from seg_uncertainty.handoff.candidates import Candidate
from seg_uncertainty.handoff.targets import TARGETS
from seg_uncertainty.handoff.task import Task, classes_of
from seg_uncertainty.results.csv_files import write_csv
from seg_uncertainty.results.reader import Results, Row

LIST = "selected.csv"


def check_destination(out: Path, to: str | None) -> None:
    """An earlier list may be replaced, unless it is the list of an export."""
    if out.exists() and not out.is_dir():
        raise InputError(f"{out} is a file; give a folder as --out")
    names = [*TARGETS[to].files] if to else []
    names += [target.files[0] for target in TARGETS.values() if (out / LIST).exists()]
    if taken := [name for name in names if os.path.lexists(out / name)]:
        raise InputError(
            f"{out / taken[0]} exists, and may hold corrections; move it, or choose another --out"
        )


def fitting(found: Sequence[Candidate], to: str) -> list[Candidate]:
    """Those that the target takes, since one folder may hold both pictures and volumes."""
    axes = TARGETS[to].axes
    taken = [each for each in found if _axes(each) == axes]
    if other := next((each for each in found if _axes(each) != axes), None):
        *first, last = (name for name, target in TARGETS.items() if target.axes != axes)
        names = f"{', '.join(first)} or {last}" if first else last
        cause = f"--to {to} takes no {'volumes' if axes == 2 else '2D images'}, such as {other.name}"
        if not taken:
            raise InputError(f"{cause}; give --to {names}")
        warn(f"{cause}, so they are left out; for those, give --to {names}")
    return taken


def _axes(candidate: Candidate) -> int:
    return len(candidate.record.shape)


def write_export(out: Path, results: Results, chosen: Sequence[Candidate], to: str) -> None:
    """The files appear only once all are written."""
    target, ranks = TARGETS[to], dict[str, int]()
    for each in chosen:
        ranks.setdefault(each.name, len(ranks))
    if "output_index" in results.run_record.identity:
        warn(
            f"of the overlapping classes this export has only {classes_of(results)[1]!r}; add the others to "
            "it before you train with --multilabel, which would take them as absent"
        )
    ordered = progress_bar(sorted(chosen, key=lambda each: ranks[each.name]), desc="exporting")
    out.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".unfinished-", dir=out) as partial:
        target.write((Task.of(results, each) for each in ordered), classes_of(results), Path(partial))
        for name in os.listdir(partial):
            Path(partial, name).rename(out / name)


def write_selection(out: Path, chosen: Sequence[Candidate]) -> list[Row]:
    rows = [_row(rank, each) for rank, each in enumerate(chosen, 1)]
    columns = list({column: None for row in rows for column in row})
    write_csv(out / LIST, columns, rows)
    return [{column: row.get(column) for column in columns} for row in rows]


def _row(rank: int, chosen: Candidate) -> Row:
    row = {"rank": rank, "name": chosen.name, "file": chosen.record.file, "reason": chosen.reason}
    if chosen.tile:
        down, across = chosen.tile
        row |= {"x": across.start, "y": down.start}
        row |= {"width": across.stop - across.start, "height": down.stop - down.start}
    return row
