"""Making a stored result folder portable, and at home again.

These are not in `examples.py`, since the stored folders hold a checksum of that file's code.
"""

import os
import shutil
from pathlib import Path

import seg_uncertainty as su
from seg_uncertainty.data.formats import files_of
from tests.promises.examples import edit_records

STORED_AT = 10**18


def move_inputs(record, to):
    """Change the paths in a record that knows its inputs by their content."""
    for files in record["inputs"].values():
        for file in files:
            file["path"] = to(file["path"])


def make_portable(results):
    """Take this machine's paths out of the records."""
    edit_records(results, lambda record: move_inputs(record, os.path.relpath))
    listing = results / "records.jsonl"
    listing.write_text(listing.read_text("utf-8").replace(f"{Path.cwd()}/", ""), "utf-8")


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
