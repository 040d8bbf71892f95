"""The `compare` command: two result folders in, a verdict and a page out. It loads no model."""

import hashlib
import json
from pathlib import Path
from typing import Any

from seg_uncertainty.comparison.difference import FORMAT, FORMAT_VERSION, compare_results
from seg_uncertainty.comparison.page import comparison_notes, comparison_page, comparison_sentence
from seg_uncertainty.core.atomic import write_bytes
from seg_uncertainty.core.console import note, say
from seg_uncertainty.core.errors import InputError, check_format_version
from seg_uncertainty.results.folder import write_json
from seg_uncertainty.results.reader import Results

RECORD, PAGE = "comparison.json", "comparison.html"


def compare_folders(
    first: Path, second: Path, out: Path, paired: bool | None, overwrite: bool
) -> dict[str, Any]:
    _check_destination(out, overwrite)
    a, b = Results(first), Results(second)
    comparison = compare_results(a, b, paired)
    page = comparison_page(comparison, (a, b), out).encode("utf-8", errors="backslashreplace")
    comparison["checksums"] = {RECORD: _figures_checksum(comparison), PAGE: _checksum(page)}
    # An earlier page must never stand beside the new figures.
    (out / PAGE).unlink(missing_ok=True)
    write_json(out / RECORD, comparison)
    write_bytes(out / PAGE, page)
    note(f"A is {first}, and B is {second}")
    for line in comparison_notes(comparison):
        note(line)
    say(comparison_sentence(comparison))
    say(f"See what changed most in {out / PAGE}")
    return comparison


def _check_destination(out: Path, overwrite: bool) -> None:
    """Without `overwrite`, only an earlier comparison may be replaced, and only as it was written."""
    if out.exists() and not out.is_dir():
        raise InputError(f"{out} is a file; give a folder as --out")
    if overwrite:
        return
    remedy = "choose another --out, or add --overwrite"
    try:
        earlier = json.loads((out / RECORD).read_bytes())
    except (OSError, ValueError, RecursionError):
        earlier = None
    if not isinstance(earlier, dict) or earlier.get("format") != FORMAT:
        if taken := [name for name in (RECORD, PAGE) if (out / name).exists()]:
            raise InputError(f"{out / taken[0]} is not of an earlier comparison; {remedy}")
        return
    check_format_version(earlier.get("format_version"), FORMAT_VERSION, out / RECORD)
    written = earlier.pop("checksums", None)
    found = {RECORD: _figures_checksum(earlier)}
    if (out / PAGE).is_file():
        found[PAGE] = _checksum((out / PAGE).read_bytes())
    for name, checksum in found.items():
        if isinstance(written, dict) and written.get(name) != checksum:
            raise InputError(
                f"{out / name} has changed since it was written, and would be replaced; {remedy}"
            )


def _figures_checksum(comparison: dict[str, Any]) -> str:
    return _checksum(json.dumps(comparison, sort_keys=True).encode())


def _checksum(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()
