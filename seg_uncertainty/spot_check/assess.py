"""The `assess` command: answers in, figures and a page out. It loads no model."""

import json
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Protocol

from seg_uncertainty.core.atomic import write_text
from seg_uncertainty.core.classes import UNSURE
from seg_uncertainty.core.console import counted, explain, note, say
from seg_uncertainty.core.errors import InputError, RequirementError, check_format_version, warn
from seg_uncertainty.core.job import Fingerprint, check_replaceable, locked
from seg_uncertainty.core.requirements import Requirement
from seg_uncertainty.pipeline.inspection import Inspection, write_page
from seg_uncertainty.report.gate import at_cautious_end, print_requirements
from seg_uncertainty.results.folder import PAGE as REVIEW_PAGE
from seg_uncertainty.results.folder import content_of, write_json
from seg_uncertainty.results.reader import Results
from seg_uncertainty.results.records import RequirementRecord
from seg_uncertainty.results.resuming import check_unchanged
from seg_uncertainty.results.spot_check import FORMAT, FORMAT_VERSION, SPOT_CHECK, stored_spot_check
from seg_uncertainty.spot_check.assessment import assessment_of
from seg_uncertainty.spot_check.assessment_page import assessment_page, summary_lines
from seg_uncertainty.spot_check.check import AnsweredCheck, Check
from seg_uncertainty.spot_check.figures import Json

RECORD, PAGE = "assessment.json", "assessment.html"


class AnswerSource(Protocol):
    def answer(self, root: Path) -> dict[str, AnsweredCheck]:
        """The checks in `root` with their answers, by their folders in it."""


@dataclass(frozen=True)
class Request:
    coverage: float
    requirements: Sequence[Requirement]
    overwrite: bool


def assess_folder(root: Path, out: Path, source: AnswerSource, request: Request) -> Json:
    by_class, unmet = {}, []
    for folder, answered in source.answer(root).items():
        name = answered.check.overlapping
        if name is not None:
            say(f"{name}:")
        with locked(out / folder):
            by_class[name], checked = _assess(answered, out / folder, request)
        unmet += [f"{each}{f' for {name}' if name else ''}" for each in print_requirements(checked)]
    if unmet:
        raise RequirementError(f"the assessment in {out} does not meet {' or '.join(unmet)}")
    return by_class.get(None, {"by_class": by_class})


def _assess(answered: AnsweredCheck, out: Path, request: Request) -> tuple[Json, list[RequirementRecord]]:
    if set(answered.labels) == {UNSURE}:
        raise InputError("every answer is unsure, so there is nothing to estimate from; give your best guess")
    if not request.overwrite:
        _check_destination(out)
    check, assessment = answered.check, assessment_of(answered, request.coverage)
    results, has_changed = _described_results(check)
    if has_changed:
        warn(
            f"the labels in {check.results} have changed since the points were drawn, and these figures "
            "describe the earlier ones; run ask with a new --out to check those of today"
        )
        assessment["notes"].append(
            "The folder's labels have since changed. The figures are of the earlier ones."
        )
    checked = [_held_to(each, assessment, check, has_changed) for each in request.requirements]
    assessment["requirements"] = [each.model_dump() for each in checked]

    # An earlier page must never stand beside the new figures.
    (out / PAGE).unlink(missing_ok=True)
    write_json(out / RECORD, assessment | {"page": None})
    write_text(out / PAGE, assessment_page(assessment, check))
    assessment["page"] = asdict(content_of(out / PAGE))
    write_json(out / RECORD, assessment)

    if results is not None:
        _show_on_review_page(results, assessment)
    for line in assessment["notes"]:
        note(line)
    for line in summary_lines(assessment):
        say(line)
    say(f"See all the figures in {out / PAGE}")
    return assessment, checked


def _described_results(check: Check) -> tuple[Results | None, bool]:
    """The result folder if it still holds the check's labels, and whether it holds others."""
    with suppress(InputError, OSError):
        results = Results(check.results)
        return (results, False) if check.describes(results) else (None, True)
    note(f"{check.results} has moved or cannot be read, so the figures are of its labels when ask ran")
    return None, False


def _show_on_review_page(results: Results, assessment: Json) -> None:
    """The assessment stands even if the result folder cannot be written to."""
    folder, run = results.folder, results.run_record
    if run.inspection != Inspection.name:
        return
    try:
        with folder.locked():
            if stored_spot_check(results) is None:
                check_replaceable(folder.root / SPOT_CHECK, None, "move it elsewhere")
            write_json(folder.root / SPOT_CHECK, assessment)
            if not (folder.listing.is_file() and REVIEW_PAGE in run.written):
                raise InputError(f"run heatmaps on {folder.root} to draw it again")
            check_unchanged(folder, {REVIEW_PAGE: run.written[REVIEW_PAGE]})
            write_page(folder.root, Inspection())
    except (InputError, OSError) as error:
        note(f"the review page does not show these figures: {explain(error)}")


def _held_to(
    requirement: Requirement, assessment: Json, check: Check, has_changed: bool
) -> RequirementRecord:
    if check.failed:
        met, grounds = False, f"the figures lack {counted(check.failed, 'image')}"
    elif has_changed:
        met, grounds = False, "the labels have changed since the points were drawn"
    else:
        met, grounds = at_cautious_end(requirement, assessment)
    return RequirementRecord(**asdict(requirement), met=met, grounds=grounds)


def _check_destination(out: Path) -> None:
    """Only an earlier assessment may be replaced, and its page only as it was written."""
    remedy = "choose another --out, or add --overwrite"
    try:
        earlier = json.loads((out / RECORD).read_bytes())
    except (OSError, ValueError, RecursionError):
        earlier = None
    if not isinstance(earlier, dict) or earlier.get("format") != FORMAT:
        check_replaceable(out / RECORD, None, remedy)
        check_replaceable(out / PAGE, None, remedy)
        return
    check_format_version(earlier.get("format_version"), FORMAT_VERSION, out / RECORD)
    # Without a fingerprint, the run was cut off, and the page is ours whatever it holds.
    with suppress(KeyError, TypeError):
        check_replaceable(out / PAGE, Fingerprint(**earlier["page"]), remedy)
