"""The `select` command: a result folder in, a list of what to label out. It loads no model."""

from pathlib import Path
from typing import Any

from seg_uncertainty.core.console import counted, say
from seg_uncertainty.core.errors import InputError, warn
from seg_uncertainty.handoff.candidates import candidates
from seg_uncertainty.handoff.choice import choose
from seg_uncertainty.handoff.folder import LIST, check_destination, fitting, write_export, write_selection
from seg_uncertainty.handoff.review import read_reviews
from seg_uncertainty.handoff.targets import TARGETS
from seg_uncertainty.results.reader import Results


def select_for_labelling(
    folder: Path, out: Path, count: int, to: str | None, marks: Path | None, tile: int
) -> list[dict[str, Any]]:
    check_destination(out, to)
    results = Results(folder)
    records = list(results.records())
    if not records:
        raise InputError(f"{folder} holds no finished image; run predict again")
    with results.checking():
        reviews = read_reviews(marks, results.path, records) if marks else {}
        found = candidates(results, records, reviews, tile, count)
    if not found:
        raise InputError("there is nothing to choose: every image is marked fine, or has no data or no doubt")
    found = fitting(found, to) if to else found
    if len(found) < count:
        warn(f"--count is {count:,}, and the folder has only {len(found):,} to choose from")
    if (asked := sum(bool(each.asked) for each in found)) > count:
        warn(f"{asked:,} are marked for correction; raise --count to take them all")
    chosen = choose(results, found, count)
    if to:
        write_export(out, results, chosen, to)
    rows = write_selection(out, chosen)
    tiles = sum(bool(each.tile) for each in chosen)
    kinds = [counted(n, kind) for kind, n in (("image", len(chosen) - tiles), ("tile", tiles)) if n]
    say(f"Chose {' and '.join(kinds)} from {counted(len(records), 'input')}: {out / LIST}")
    if to:
        say(f"Their labels and marks for {to} are in {out / TARGETS[to].files[0]}")
    return rows
