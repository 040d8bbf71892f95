"""The `compare` command: two result folders in, a verdict and a page out. It loads no model."""

from pathlib import Path
from typing import Any

from seg_uncertainty.core.atomic import write_text
from seg_uncertainty.core.console import note, say
from seg_uncertainty.report.comparison import comparison_notes, comparison_page, comparison_sentence
from seg_uncertainty.results.comparison import PAGE, RECORD, check_destination, compare_results
from seg_uncertainty.results.folder import write_json
from seg_uncertainty.results.reader import Results


def compare_folders(first: Path, second: Path, out: Path, paired: bool | None) -> dict[str, Any]:
    check_destination(out)
    a, b = Results(first), Results(second)
    comparison = compare_results(a, b, paired)
    page = comparison_page(comparison, (a, b))
    # An earlier page must never stand beside the new figures.
    (out / PAGE).unlink(missing_ok=True)
    write_json(out / RECORD, comparison)
    write_text(out / PAGE, page)
    note(f"A is {first}, and B is {second}")
    for line in comparison_notes(comparison):
        note(line)
    say(comparison_sentence(comparison))
    say(f"See what changed most in {out / PAGE}")
    return comparison
