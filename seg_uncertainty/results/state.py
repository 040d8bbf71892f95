"""The private record of one finished input: what the summaries, a resumed run and a redraw need of it."""

import json
import zipfile
import zlib
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from seg_uncertainty.core.atomic import atomic_path
from seg_uncertainty.core.maps import ranking_map
from seg_uncertainty.data.formats import files_of
from seg_uncertainty.data.items import Item
from seg_uncertainty.results.folder import ResultFolder

# What NumPy raises for an archive that is missing, cut short or not ours.
_ARCHIVE_ERRORS = (OSError, ValueError, KeyError, TypeError, EOFError, zipfile.BadZipFile, zlib.error)

_METRIC = "metric."


@dataclass(frozen=True, kw_only=True)
class Record:
    """One finished input. `sheet` holds its `FlatView`. Regions hold channel indices, and boxes in pixels."""

    name: str
    kind: str
    file: str
    image: list[Any] | None
    mask: list[Any] | None
    shape: list[int]
    maps: list[str]
    sheet: dict[str, Any]
    columns: dict[str, Any]
    regions: list[dict[str, Any]]
    label_errors: list[dict[str, Any]] | None
    ranked_by: str | None = None  # None for the usual map
    warnings: list[str] | None = None
    saved: list[Any] | None = None
    sums: dict[str, Any] | None = None  # of `ClassSums`. Release 0.1 stored none
    disputes: Sequence[tuple[int, int, float]] | None = None  # in an audit, from `disputes_of`
    full_shape: list[int] | None = None  # of a slide

    @property
    def default_ranking(self) -> str:
        return ranking_map([column.removeprefix("mean_") for column in self.columns])


def fingerprint(path: Path | None, *more: Path) -> list[Any] | None:
    """The path, size and time of change, which tell whether a result still belongs to its input."""
    if path is None or not (files := files_of(path)):
        return None
    statuses = [file.stat() for file in files]
    # A sum changes with any of its terms.
    size, changed = sum(each.st_size for each in statuses), sum(each.st_mtime_ns for each in statuses)
    return [str(path.resolve()), size, changed, *map(fingerprint, more)]


def saved_fingerprint(item: Item) -> list[Any] | None:
    """Of its saved outputs. How they are read counts too, because other files have a say in that."""
    return [[fingerprint(file.path), file.axes, file.values] for file in item.saved] or None


def write_state(folder: ResultFolder, record: Record, metric_state: Mapping[str, np.ndarray] | None) -> None:
    arrays: dict[str, Any] = {_METRIC + key: values for key, values in (metric_state or {}).items()}
    # A field at its default is left out, so that earlier releases can read the rest.
    stated = {key: value for key, value in vars(record).items() if value != getattr(Record, key, ...)}
    arrays["sums"] = np.frombuffer(json.dumps(stated.pop("sums", None)).encode(), np.uint8)
    arrays["record"] = np.frombuffer(json.dumps(stated).encode(), np.uint8)
    with atomic_path(folder.state(record.name)) as partial, partial.open("wb") as file:
        np.savez(file, **arrays)


def read_record(folder: ResultFolder, name: str) -> Record | None:
    """None where the input is not done, or its state is damaged."""
    try:
        with folder.state(name).open("rb") as file, np.load(file) as archive:
            sums = json.loads(archive["sums"].tobytes()) if "sums" in archive else None
            return Record(**json.loads(archive["record"].tobytes()), sums=sums)
    except _ARCHIVE_ERRORS:
        return None


def read_metric_state(folder: ResultFolder, name: str) -> dict[str, np.ndarray]:
    with np.load(folder.state(name)) as archive:
        return {key.removeprefix(_METRIC): archive[key] for key in archive if key.startswith(_METRIC)}


def files_exist(folder: ResultFolder, record: Record, optional: Iterable[str] = ()) -> bool:
    """A power cut can leave a renamed file empty, so that counts as missing."""
    paths = {folder.maps(record.name, record.kind, map) for map in record.maps}
    paths |= {folder.labels(record.name, record.kind), folder.overlay(record.name)}
    paths |= {folder.preview(record.name, layer) for layer in ("image", "thumbnail", "labels", *record.maps)}
    paths |= {folder.optional(name, record.name, record.kind) for name in optional}
    return all(path.is_file() and path.stat().st_size for path in paths)
