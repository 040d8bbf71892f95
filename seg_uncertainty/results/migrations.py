"""Upgrades the records of a result folder of version 1, which releases 0.1 and 0.2 wrote, in memory.

Version 1 knew its inputs by size and time, and its outputs not at all. It had no listing of records, only an
index for the page, so a folder that has lost its hidden `.state` gets its regions and counts from its tables.
Release 0.1 also lacked `background`, `areas.csv`, `estimate.json` and each input's sums.
"""

import csv
import hashlib
import json
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from seg_uncertainty.core.errors import InputError
from seg_uncertainty.core.result_folders import OPTIONAL_FOLDERS, our_folders
from seg_uncertainty.data.formats import open_image
from seg_uncertainty.results.csv_files import csv_rows
from seg_uncertainty.results.records import FORMAT_VERSION, RunRecord

if TYPE_CHECKING:
    from seg_uncertainty.results.folder import ResultFolder

Json = dict[str, Any]

_SUMMARIES = ("report.html", "metrics.json", "images.csv", "regions.csv", "label_errors.csv")
_SUMMARIES_OF_0_2 = ("areas.csv", "estimate.json")
_AUDIT_MAPS = {
    "label_doubt": {
        "title": "doubt of the mask, nats",
        "meaning": "The logarithm of how much more probable another class is than the one in the mask.",
        "limits": (0.0, 6.0),
        "floor": 1.0,
    }
}
# An unfinished folder stored no settings, but its identity holds these as the options took them.
_OPTIONS_IN_IDENTITY = (
    *("samples", "draws", "flips", "seed", "precision", "output", "output_key", "size_multiple", "one_pass"),
    *("tile", "overlap", "add_dropout", "dropout_at", "dropout_kind", "axes", "no_data"),
    *("keep_maps", "compact", "save_probabilities"),
)
_AUTOMATIC_SIZE_MULTIPLE = 32
# Of all overlays, before it became an option.
_OPACITY = 0.9
# Copying or unpacking a folder gives its files new times, in any order.
_COPYING_NS = 5 * 10**9
# The fingerprint of no file.
_CHANGED = {"size": -1, "mtime_ns": 0}


def upgraded_run(run: Json, folder: "ResultFolder") -> Json:
    """The contents of run.json."""
    if run["format_version"] == FORMAT_VERSION:
        return run
    summaries = _SUMMARIES + _SUMMARIES_OF_0_2 if "background" in run else _SUMMARIES
    upgraded: Json = run | {
        "format_version": FORMAT_VERSION,
        "inspection": "uncertainty",
        "style": run["style"] | {"opacity": _OPACITY},
        "identity": _identity(run["identity"]),
        "device": run.get("device") or (run.get("sampling") or {}).get("device"),
        "resume_with": {} if run["status"] == "finished" else _options(run),
        "marks_key": _digest({key: value for key, value in run["identity"].items() if value is not None}),
        "written": {name: _CHANGED if _was_edited(folder, name) else None for name in summaries},
    }
    if run["status"] != "finished" and _has_scaled_rasters(folder):
        upgraded["identity"]["stored_values"] = upgraded["resume_with"]["stored_values"] = True
    if upgraded["identity"].pop("audit", None):
        del upgraded["identity"]["keep_maps"]
        upgraded |= {"inspection": "audit", "subject": "masks", "own_maps": _AUDIT_MAPS}
    return upgraded


def _was_edited(folder: "ResultFolder", summary: str) -> bool:
    """A run wrote its tables, then run.json, and then the page."""
    path = folder.root / summary
    if path == folder.page or not path.is_file():
        return False
    return path.stat().st_mtime_ns > folder.run.stat().st_mtime_ns + _COPYING_NS


def _has_scaled_rasters(folder: "ResultFolder") -> bool:
    """Version 1 applied no GeoTIFF's scale and offset, so the rest of such a run must not either."""
    for name in folder.names(done=True):
        record = folder.read_record(name) if folder.marker(name, "raster").exists() else None
        if record and record.inputs:
            with suppress(InputError), open_image(Path(record.inputs.images[0].path)) as source:
                if source.scaling:
                    return True
    return False


def _identity(identity: Json) -> Json:
    """As a run of this release with the same results would state it."""
    identity = dict(identity)
    if identity.get("size_multiple") == _AUTOMATIC_SIZE_MULTIPLE:
        identity["size_multiple"] = None
    if "samples" in identity:  # only a PyTorch network has these two
        identity["one_pass"] = bool(identity.get("one_pass"))
    return identity


def _options(run: Json) -> Json:
    identity, style = _identity(run["identity"]), run["style"]
    settings = {name: identity[name] for name in _OPTIONS_IN_IDENTITY if identity.get(name) is not None}
    settings |= {"colormap": style["colormap"], "limits": style["limits"], "opacity": _OPACITY}
    if identity.get("model_factory") and not identity.get("resize"):
        settings["resize"] = [0]  # the size that a Hugging Face folder states was not applied
    if run.get("chosen", style["map"] != "variance"):
        settings["map"] = style["map"]
    return settings


def upgraded_state(record: Json, archive: Mapping[str, np.ndarray], folder: "ResultFolder") -> Json:
    """An input's record, from the `archive` of its state."""
    if "format_version" in record:
        return record
    sums = json.loads(archive["sums"].tobytes()) if "sums" in archive else None
    if sums is None and "metric.overlap.true" in archive:
        sums = {"true": [archive[f"metric.overlap.{key}"].tolist() for key in ("predicted", "hits", "true")]}
    image = record["image"]
    inputs = {
        "images": [_input_file(each) for each in (image, *image[3:]) if each] if image else [],
        "masks": [_input_file(record["mask"])] if record["mask"] else [],
        "saved": [_input_file(file, f"{axes} {values}") for file, axes, values in record.get("saved") or ()],
    }
    return record | {
        **_shared(record, folder, written=folder.state(record["name"])),
        "picture": _picture(record["name"], image and image[1:3]),
        "inputs": inputs if image else None,
        "sums": sums or {},
        "regions_by": record.get("ranked_by") or _usual_ranking(record["columns"]),
        "notes": {"disputes": record["disputes"]} if record.get("disputes") is not None else {},
        "warnings": record.get("warnings") or [],
    }


def index_of(folder: "ResultFolder") -> Path:
    return folder.root / "previews" / "index.jsonl"


def upgraded_listing(folder: "ResultFolder", run: RunRecord) -> Iterator[Json] | None:
    """The records in their order, with the figures of the whole run. None if the folder has its listing."""
    return _listing(folder, run) if index_of(folder).is_file() else None


def _listing(folder: "ResultFolder", run: RunRecord) -> Iterator[Json]:
    channels = {each.id: channel for channel, each in enumerate(run.classes)}
    images, regions, errors = (_table(folder, name) for name in ("images", "regions", "label_errors"))
    areas = _table(folder, "areas") if "areas.csv" in run.written else {}
    with index_of(folder).open(encoding="utf-8") as lines:
        for entry in map(json.loads, lines):
            name = entry["name"]
            sums = _sums(areas.get(name, []))
            if state := folder.read_record(name):
                sums = state.sums.model_dump() | {"present": sums.get("present")}
                yield state.to_json() | {"columns": entry["columns"], "sums": sums}
                continue
            [row] = images.get(name) or [{"file": name}]
            label_errors = [_region(each, channels) for each in _numbered(errors.get(name, []))]
            yield entry | {
                **_shared(entry | {"maps": run.maps}, folder, written=index_of(folder)),
                "file": entry.get("file") or row["file"],
                "picture": _picture(name, entry["columns"]),
                "inputs": None,
                "maps": run.maps,
                "sums": sums,
                "regions_by": run.ranked_by
                if run.ranked_by in run.maps
                else _usual_ranking(entry["columns"]),
                "regions": [_region(each, channels) for each in _numbered(regions.get(name, []))],
                "label_errors": label_errors if entry["masked"] else None,
            }


def _shared(record: Json, folder: "ResultFolder", written: Path) -> Json:
    """What a state and an entry of the index give alike. An output younger than `written` was changed."""
    name, kind = record["name"], record["kind"]
    latest = written.stat().st_mtime_ns + _COPYING_NS
    optional = [each for each in OPTIONAL_FOLDERS if (folder.root / each).is_dir()]
    optional = [each for each in optional if each in our_folders(folder.root)]
    outputs = {}
    for path in folder.outputs(name, kind, record["maps"], optional):
        with suppress(OSError):
            status = path.stat()
            as_it_is = {"size": status.st_size, "mtime_ns": status.st_mtime_ns}
            key = path.relative_to(folder.root).as_posix()
            outputs[key] = as_it_is if status.st_mtime_ns <= latest else _CHANGED
    return {"view": record["sheet"], "outputs": outputs}


def _input_file(known: Sequence[Any], reading: str = "") -> Json:
    path, size, mtime_ns = known[:3]
    return {"path": path, "content": {"size": size, "mtime_ns": mtime_ns}, "reading": reading}


def _usual_ranking(columns: Json) -> str:
    return next(map for map in ("error_probability", "variance", "entropy") if f"mean_{map}" in columns)


def _picture(name: str, known: object) -> str:
    return "p" + _digest([name, known])


def _digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:16]


def _table(folder: "ResultFolder", name: str) -> dict[str, list[Json]]:
    """The rows of each input. A table that cannot be read has none."""
    rows = defaultdict(list)
    try:
        for row in csv_rows(folder.root / f"{name}.csv"):
            rows[row["name"]].append(row)
    except (OSError, ValueError, KeyError, csv.Error):
        return {}
    return rows


def _numbered(regions: list[Json]) -> list[Json]:
    return sorted(regions, key=lambda row: row.get("region", 0))


def _region(row: Json, channels: Mapping[int, int]) -> Json:
    x, y, z = ("x", "width"), ("y", "height"), ("z", "depth")
    axes = (y, x) if row.get("z") is None else (x, y, z)
    return {
        "score": row["score"],
        "pixels": row["pixels"],
        "start": [row[corner] for corner, _ in axes],
        "stop": [row[corner] + row[extent] for corner, extent in axes],
        "predicted": channels[row["class_id"]],
        "labelled": channels.get(row.get("labelled_id", -1)),
        "suggested": channels.get(row.get("suggested_id", -1)),
        "kind": row.get("kind") or "doubtful",
    }


def _sums(rows: list[Json]) -> Json:
    """From an input's rows in areas.csv, which are rounded to seven digits."""
    if not rows:
        return {}

    def column(name: str) -> np.ndarray:
        return np.array([row[name] for row in rows], float)

    def counts(predicted: np.ndarray, dice: np.ndarray, true: np.ndarray) -> np.ndarray:
        return np.stack([predicted, np.nan_to_num(dice) * (predicted + true) / 2, true])

    pixels, area = column("pixels"), column("area")
    sums = {"unit": rows[0]["unit"], "pixels": pixels.tolist(), "area": area.tolist()}
    if "true_pixels" in rows[0]:
        sums["true"] = counts(column("scored_pixels"), column("dice"), column("true_pixels")).round().tolist()
    if "estimate" in rows[0]:
        # Where pixels differ in size this is near enough, since a comparison keeps to the stated figures.
        true = column("estimate") * pixels.sum() / (area.sum() or 1)
        sums["expected"] = counts(pixels, column("predicted_dice"), true).tolist()
        sums["present"] = [row["predicted_dice"] is not None for row in rows]
    return sums
