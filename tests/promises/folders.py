"""Making a stored result folder portable, and at home again.

These are not in `examples.py`, since the stored folders hold a checksum of that file's code.
"""

import json
import os
import shutil
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path
from unittest import mock

import seg_uncertainty as su
from seg_uncertainty.data.formats import files_of
from seg_uncertainty.results.folder import ResultFolder, content_of, write_json
from tests.promises.examples import edit_records

STORED_AT = 10**18


@contextmanager
def without_bf16():
    """The encoder and training then run in float32, as on a CPU that has no bf16."""
    with (
        mock.patch("seg_uncertainty.second_opinion.encoder.computes_natively", return_value=False),
        mock.patch("seg_uncertainty.core.hardware._cpu_has", return_value=False),
    ):
        yield


def move_inputs(record, to):
    """Change the paths in a record that knows its inputs by their content."""
    for files in record["inputs"].values():
        for file in files:
            file["path"] = to(file["path"])


def make_portable(results):
    """Take this machine's paths out of the records."""
    edit_records(results, lambda record: move_inputs(record, os.path.relpath))
    if (listing := results / "records.jsonl").exists():
        listing.write_text(listing.read_text("utf-8").replace(f"{Path.cwd()}/", ""), "utf-8")
        own_listing(results)


def own_listing(results):
    """Make run.json know `records.jsonl` as it is now, so that it does not count as edited."""
    folder = ResultFolder(results)
    run = json.loads(folder.run.read_bytes())
    run["written"][folder.listing.name] = asdict(content_of(folder.listing))
    write_json(folder.run, run)


def remove_drawings(results):
    """What `heatmaps` draws again, which would be most of the bytes."""
    (results / "report.html").unlink()
    maps = su.open_results(results).run["maps"]
    for drawn in ("overlays", *(f"previews/{layer}" for layer in ("scales", "thumbnail", *maps))):
        shutil.rmtree(results / drawn, ignore_errors=True)


def as_if_made_here(results):
    """Make the records name the inputs in the current folder, which have lost their times of change."""

    def known_here(fingerprint):
        path = Path(fingerprint[0]).resolve()
        files = files_of(path)
        for file in files:
            os.utime(file, ns=(STORED_AT, STORED_AT))
        fingerprint[:3] = str(path), sum(file.stat().st_size for file in files), STORED_AT * len(files)

    def change(record):
        if "inputs" in record:
            move_inputs(record, os.path.realpath)
            return
        saved = [file for file, *_ in record.get("saved") or ()]
        for fingerprint in filter(None, (record["image"], record["mask"], *saved)):
            known_here(fingerprint)

    edit_records(results, change)
