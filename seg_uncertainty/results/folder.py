"""Where each file of a result folder lies, which files in it are ours, and how its records are stored."""

import json
import os
import zipfile
import zlib
from collections.abc import Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from pydantic import ValidationError

from seg_uncertainty.core.archives import write_arrays
from seg_uncertainty.core.atomic import PARTIAL_PREFIX, atomic_path, write_text
from seg_uncertainty.core.errors import InputError, check_format_version
from seg_uncertainty.core.job import Fingerprint, locked
from seg_uncertainty.core.maps import MAPS
from seg_uncertainty.core.result_folders import BY_CLASS, FORMAT, OPTIONAL_FOLDERS, our_folders
from seg_uncertainty.data.result_formats import RESULT_FORMATS, format_of
from seg_uncertainty.results import migrations
from seg_uncertainty.results.records import FORMAT_VERSION, ImageRecord, ObjectColumns, RunRecord

PAGE, LISTING = "report.html", "records.jsonl"
SUMMARIES = (
    PAGE,
    LISTING,
    "images.csv",
    "regions.csv",
    "label_errors.csv",
    "areas.csv",
    "objects.csv",
    "counts.csv",
    "metrics.json",
    "estimate.json",
)

_CLASS_LAYERS = ("labels", "truth", "errors", "suggestions")
_METRIC, _OBJECTS = "metric.", "objects."
# What NumPy raises for an archive that is missing, cut short or not ours.
_ARCHIVE_ERRORS = (OSError, ValueError, LookupError, TypeError, EOFError, zipfile.BadZipFile, zlib.error)


class ByClassError(InputError):
    """One result folder is needed, and this holds one for each overlapping class."""


class ResultFolder:
    """Each input's record is stored twice.

    Its state in the hidden `.state` is written as soon as the input is done, and lets a run resume. The
    listing is written with the tables. It has all records in their order, with the figures that depend on
    the whole run, and it lets a copy without the hidden folder be read.
    """

    def __init__(self, root: str | os.PathLike[str]) -> None:
        self.root = Path(root)
        self.run = self.root / "run.json"
        self.page = self.root / PAGE
        self.listing = self.root / LISTING
        self.private = self.root / ".state"

    def locked(self) -> AbstractContextManager[None]:
        # With a dot, so that no folder of inputs has its name.
        return locked(self.root, f"{self.private.name}/.lock")

    # Paths

    def labels(self, name: str, kind: str) -> Path:
        return self.root / "labels" / (name + format_of(kind).label_suffix)

    def maps(self, name: str, kind: str, map: str = "") -> Path:
        """The format decides whether each map has a file of its own."""
        return self.root / "maps" / (name + format_of(kind).map_suffix.format(map=map))

    def optional(self, folder: str, name: str, kind: str) -> Path:
        """An input's file in one of the `OPTIONAL_FOLDERS`."""
        format = format_of(kind)
        suffix = format.probability_suffix if folder == "probabilities" else format.label_suffix
        return self.root / folder / (name + suffix)

    def outputs(self, name: str, kind: str, maps: Iterable[str], optional: Iterable[str]) -> list[Path]:
        """Every file of data that an input may have, with these maps and in these `OPTIONAL_FOLDERS`."""
        optional = [folder for folder in optional if folder in OPTIONAL_FOLDERS]
        paths = [self.labels(name, kind)]
        paths += [self.maps(name, kind, map) for map in maps]
        paths += [self.optional(folder, name, kind) for folder in optional]
        for folder in ("labels", *optional):
            paths += [self.root / folder / (name + suffix) for suffix in format_of(kind).copy_suffixes]
        return list(dict.fromkeys(paths))

    def overlay(self, name: str) -> Path:
        return self.root / "overlays" / f"{name}.png"

    def overlay_video(self, video: str) -> Path:
        """`video` is the folder in the names of its frames."""
        return self.root / "overlays" / f"{video}.mp4"

    def shapes(self, name: str) -> Path:
        """A slide's regions."""
        return self.root / "overlays" / f"{name}.geojson"

    def preview(self, name: str, layer: str) -> Path:
        return self.root / "previews" / layer / f"{name}.{'png' if layer in _CLASS_LAYERS else 'jpg'}"

    def strip(self, name: str, number: int, layer: str) -> Path:
        """One picture of a volume's `SliceStack`."""
        return self.root / "previews" / "slices" / str(number) / layer / f"{name}.png"

    def strip_units(self, name: str, number: int) -> Path:
        """The Hounsfield units of one of a CT's strips."""
        return self.root / "previews" / "slices" / str(number) / "units" / f"{name}.js"

    def class_grids(self, name: str) -> Path:
        return self.root / "previews" / "grids" / f"{name}.js"

    def crop_picture(self, name: str, number: int) -> Path:
        """The input around one of its findings."""
        return self.root / "previews" / "crops" / str(number) / f"{name}.jpg"

    def crop_grids(self, name: str, number: int) -> Path:
        return self.root / "previews" / "crops" / str(number) / f"{name}.js"

    def crops(self, name: str) -> dict[int, tuple[Path, Path]]:
        """By number, the two files of each crop that an input may have."""
        numbers = [int(each.name) for each in self.root.glob("previews/crops/*") if each.name.isdecimal()]
        return {each: (self.crop_picture(name, each), self.crop_grids(name, each)) for each in numbers}

    def color_bar(self, map: str) -> Path:
        return self.root / "previews" / "scales" / f"{map}.png"

    def state(self, name: str) -> Path:
        return self.private / f"{name}.npz"

    def marker(self, name: str, kind: str) -> Path:
        """An empty file that precedes an input's results, so that even those of a killed run are known."""
        return self.private / (name + format_of(kind).marker_suffix)

    def fingerprints(self, paths: Iterable[Path]) -> dict[str, Fingerprint]:
        """Of those that exist, by their paths in the folder."""
        return {path.relative_to(self.root).as_posix(): content_of(path) for path in paths if path.is_file()}

    # Records

    def read_run(self) -> RunRecord:
        stored = self.read_run_json()
        try:
            return RunRecord.model_validate(migrations.upgraded_run(stored, self))
        except ValidationError as error:
            key = error.errors()[0]["loc"][0]
            raise InputError(
                f"{self.run} is damaged: its {key!r} is missing or is not as we wrote it"
            ) from None
        except (LookupError, TypeError, AttributeError, ValueError) as error:
            raise InputError(f"{self.run} is damaged: it is not as we wrote it") from error

    def read_run_json(self) -> dict[str, Any]:
        try:
            run = json.loads(self.run.read_bytes())
        except (FileNotFoundError, NotADirectoryError):
            raise InputError(
                f"{self.root} has no run.json; give the folder that was --out of predict or evaluate"
            ) from None
        except (ValueError, RecursionError):
            run = None
        if isinstance(run, dict) and run.get("format") == BY_CLASS:
            raise ByClassError(f"{self.root} holds a result folder for each class; give one of those")
        if not isinstance(run, dict) or run.get("format") != FORMAT:
            raise InputError(f"{self.run} is damaged or is not the record of a result folder")
        check_format_version(run.get("format_version"), FORMAT_VERSION, self.run)
        return run

    def write_run(self, run: RunRecord) -> None:
        write_json(self.run, run.to_json())

    def read_record(self, name: str) -> ImageRecord | None:
        """From the input's state. None where it is not done, or that is damaged."""
        try:
            with self.state(name).open("rb") as file, np.load(file) as archive:
                stored = json.loads(archive["record"].tobytes())
                return ImageRecord.model_validate(migrations.upgraded_state(stored, archive, self))
        except _ARCHIVE_ERRORS:
            return None

    def read_metric_state(self, name: str) -> dict[str, np.ndarray]:
        return self._arrays(name, _METRIC)

    def read_objects(self, name: str) -> ObjectColumns:
        return self._arrays(name, _OBJECTS)

    def _arrays(self, name: str, prefix: str) -> dict[str, np.ndarray]:
        with np.load(self.state(name)) as archive:
            return {key.removeprefix(prefix): archive[key] for key in archive if key.startswith(prefix)}

    def write_record(
        self,
        record: ImageRecord,
        metric_state: Mapping[str, np.ndarray] | None,
        objects: ObjectColumns | None = None,
    ) -> None:
        arrays: dict[str, Any] = {_METRIC + key: values for key, values in (metric_state or {}).items()}
        arrays |= {_OBJECTS + key: values for key, values in (objects or {}).items()}
        arrays["record"] = np.frombuffer(json.dumps(record.to_json()).encode(), np.uint8)
        write_arrays(self.state(record.name), arrays)

    def update_record(self, record: ImageRecord) -> None:
        self.write_record(record, self.read_metric_state(record.name), self.read_objects(record.name))

    def read_listing(self, run: RunRecord) -> Iterator[ImageRecord]:
        """The records of a finished run, most doubtful first."""
        try:
            for stored in migrations.upgraded_listing(self, run) or _json_lines(self.listing):
                record = ImageRecord.model_validate(stored)
                _check_name(record.name)
                yield record
        except InputError:
            raise
        except (OSError, ValueError, LookupError, TypeError, RecursionError) as error:
            raise InputError(
                f"the list of records in {self.root} is damaged or missing; delete any {LISTING} there, "
                "and repeat the run to write it afresh"
            ) from error

    def write_listing(self, records: Iterable[Mapping[str, Any]]) -> None:
        """Each is the JSON of an `ImageRecord`."""
        with atomic_path(self.listing) as partial, partial.open("w", encoding="utf-8") as file:
            file.writelines(json.dumps(record) + "\n" for record in records)
        migrations.index_of(self).unlink(missing_ok=True)

    # What is ours

    def names(self, *, done: bool = False) -> list[str]:
        """The inputs that have files here; with `done`, those that have a state."""
        endings = (".npz",) if done else tuple(each.marker_suffix for each in RESULT_FORMATS.values())
        found = set()
        for parent, _, files in os.walk(self.private):
            prefix = Path(parent).relative_to(self.private)
            for file in files:
                if file.endswith(endings) and not file.startswith(PARTIAL_PREFIX):
                    found.add((prefix / file).as_posix().rpartition(".")[0])
        return sorted(found)

    def mark(self, name: str, kind: str) -> None:
        marker = self.marker(name, kind)
        marker.parent.mkdir(parents=True, exist_ok=True)
        marker.touch()

    def listed_kinds(self) -> dict[str, str]:
        """The kind of each listed input by its name, as far as the listing can be read."""
        kinds = {}
        for path in (self.listing, migrations.index_of(self)):
            with suppress(OSError, ValueError, LookupError, TypeError):
                for entry in _json_lines(path):
                    _check_name(entry["name"])
                    format_of(entry["kind"])
                    kinds[entry["name"]] = entry["kind"]
        return kinds

    def remove(self, name: str, own_maps: Iterable[str] = ()) -> None:
        """Remove one input's results: the state first, so that it is never done with files missing."""
        _remove(self.state(name))
        maps = [*MAPS, *own_maps]
        layers = ["image", "thumbnail", *_CLASS_LAYERS, *maps]
        for kind in RESULT_FORMATS:
            if not os.path.isfile(self.marker(name, kind)):
                continue
            paths = self.outputs(name, kind, maps, our_folders(self.root))
            paths += [self.overlay(name), self.class_grids(name)]
            paths += [self.preview(name, layer) for layer in layers]
            for number in range(len(list(self.root.glob("previews/slices/*")))):
                paths += [self.strip(name, number, layer) for layer in layers]
                paths.append(self.strip_units(name, number))
            paths += [path for files in self.crops(name).values() for path in files]
            if kind == "slide":
                paths.append(self.shapes(name))
            for path in (*paths, self.marker(name, kind)):
                _remove(path)

    def remove_summaries(self) -> None:
        paths = [self.root / name for name in SUMMARIES]
        paths += [migrations.index_of(self), *self.color_bar("*").parent.glob("*.png")]
        for path in paths:
            path.unlink(missing_ok=True)

    def tidy(self) -> None:
        """Remove half-written files and emptied folders. Only for the holder of the lock."""
        for top in (*our_folders(self.root), self.private.name):
            for parent, _, files in os.walk(self.root / top, topdown=False):
                for file in files:
                    if file.startswith(PARTIAL_PREFIX):
                        Path(parent, file).unlink()
                with suppress(OSError):
                    os.rmdir(parent)


def content_of(output: Path) -> Fingerprint:
    """Without its time, so that the same results give the same records."""
    return replace(Fingerprint.of(output), mtime_ns=0, stamp=None)


def write_json(path: Path, content: Mapping[str, Any]) -> None:
    write_text(path, json.dumps(content, indent=2, default=str) + "\n")


def _json_lines(path: Path) -> Iterator[dict[str, Any]]:
    with path.open(encoding="utf-8") as lines:
        yield from map(json.loads, lines)


def _check_name(name: str) -> None:
    if Path(name).anchor or ".." in Path(name).parts:
        raise ValueError("the name leads out of the folder")


def _remove(path: Path) -> None:
    # Unlike Path's, this test is simply false for a name that is too long to exist.
    if os.path.isfile(path):
        path.unlink()
