"""The copy of an assessment that a result folder keeps, while it holds the labels that were checked."""

import hashlib
import json
from contextlib import suppress
from typing import Any

from seg_uncertainty.core.job import Fingerprint
from seg_uncertainty.results.reader import Results

FORMAT, FORMAT_VERSION = "seg-uncertainty assessment", 1
SPOT_CHECK = "spot_check.json"


def labels_checksum(results: Results) -> str:
    """It depends on the files of labels alone, and not on the maps or the order of the inputs."""
    digests = {}
    for record in results.records():
        digests[record.name] = Fingerprint.of(results.folder.labels(record.name, record.kind)).sha256
    return hashlib.sha256(json.dumps([results.classes.ids, sorted(digests.items())]).encode()).hexdigest()


def stored_spot_check(results: Results) -> dict[str, Any] | None:
    """None if the file is missing, or is no assessment that this release can read."""
    with suppress(OSError, ValueError, LookupError, TypeError, RecursionError):
        stored = json.loads((results.path / SPOT_CHECK).read_bytes())
        if (stored["format"], stored["format_version"]) == (FORMAT, FORMAT_VERSION):
            return dict(stored)
    return None


def remove_outdated_spot_check(results: Results) -> None:
    """The assessment itself stays with its check."""
    stored = stored_spot_check(results)
    with suppress(OSError, LookupError, TypeError):
        if stored is None or stored["results"]["labels_sha256"] == labels_checksum(results):
            return
    (results.path / SPOT_CHECK).unlink()
