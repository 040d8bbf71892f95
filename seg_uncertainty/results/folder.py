"""Where each file of a result folder lies, and which files in it are ours."""

import json
import os
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, suppress
from pathlib import Path
from typing import Any

from seg_uncertainty.core.atomic import PARTIAL_PREFIX, write_text
from seg_uncertainty.core.errors import InputError, check_format_version
from seg_uncertainty.core.job import locked
from seg_uncertainty.core.maps import MAPS
from seg_uncertainty.core.result_folders import BY_CLASS, FORMAT, OPTIONAL_FOLDERS, our_folders
from seg_uncertainty.data.result_formats import RESULT_FORMATS, format_of
from seg_uncertainty.results.run_record import damaged_key

FORMAT_VERSION = 1

# Release 0.1 wrote neither, so in its folders they are the user's.
LATER_SUMMARIES = ("areas.csv", "estimate.json")
SUMMARIES = (
    *LATER_SUMMARIES,
    "report.html",
    "metrics.json",
    "images.csv",
    "regions.csv",
    "label_errors.csv",
    "previews/index.jsonl",
)

_CLASS_LAYERS = ("labels", "truth", "errors", "suggestions")


class ByClassError(InputError):
    """One result folder is needed, and this holds one for each overlapping class."""


class ResultFolder:
    def __init__(self, root: str | os.PathLike[str]) -> None:
        self.root = Path(root)
        self.run = self.root / "run.json"
        self.index = self.root / "previews" / "index.jsonl"
        self.private = self.root / ".state"

    def locked(self) -> AbstractContextManager[None]:
        # With a dot, so that no folder of inputs has its name.
        return locked(self.root, f"{self.private.name}/.lock")

    def labels(self, name: str, kind: str) -> Path:
        return self.root / "labels" / (name + format_of(kind).label_suffix)

    def maps(self, name: str, kind: str, map: str = "") -> Path:
        """The format decides whether each map has a file of its own."""
        return self.root / "maps" / (name + format_of(kind).map_suffix.format(map=map))

    def optional(self, folder: str, name: str, kind: str) -> Path:
        """An input's file in one of the `OPTIONAL_FOLDERS`."""
        suffix = (
            format_of(kind).probability_suffix if folder == "probabilities" else format_of(kind).label_suffix
        )
        return self.root / folder / (name + suffix)

    def overlay(self, name: str) -> Path:
        return self.root / "overlays" / f"{name}.png"

    def shapes(self, name: str) -> Path:
        """A slide's regions."""
        return self.root / "overlays" / f"{name}.geojson"

    def preview(self, name: str, layer: str) -> Path:
        return self.root / "previews" / layer / f"{name}.{'png' if layer in _CLASS_LAYERS else 'jpg'}"

    def strip(self, name: str, number: int, layer: str) -> Path:
        """One picture of a volume's `SliceStack`."""
        return self.root / "previews" / "slices" / str(number) / layer / f"{name}.png"

    def class_grids(self, name: str) -> Path:
        return self.root / "previews" / "grids" / f"{name}.js"

    def color_bar(self, map: str) -> Path:
        return self.root / "previews" / "scales" / f"{map}.png"

    def state(self, name: str) -> Path:
        return self.private / f"{name}.npz"

    def marker(self, name: str, kind: str) -> Path:
        """An empty file that precedes an input's results, so that even those of a killed run are known."""
        return self.private / (name + format_of(kind).marker_suffix)

    def mark(self, name: str, kind: str) -> None:
        marker = self.marker(name, kind)
        marker.parent.mkdir(parents=True, exist_ok=True)
        marker.touch()

    def read_run(self) -> dict[str, Any]:
        try:
            run = json.loads(self.run.read_bytes())
        except (FileNotFoundError, NotADirectoryError):
            raise InputError(
                f"{self.root} has no run.json; give the folder that was --out of predict or evaluate"
            ) from None
        except (ValueError, RecursionError):
            run = None
        if isinstance(run, dict) and run.get("format") == BY_CLASS:
            raise ByClassError(
                f"{self.root} holds a result folder for each class (--multilabel); give one of those"
            )
        if not isinstance(run, dict) or run.get("format") != FORMAT:
            raise InputError(f"{self.run} is damaged or is not the record of a result folder")
        check_format_version(run.get("format_version"), FORMAT_VERSION, self.run)
        if key := damaged_key(run):
            raise InputError(f"{self.run} is damaged: its {key!r} is missing or is not as we wrote it")
        return run

    def write_run(self, run: Mapping[str, Any]) -> None:
        header = {"format": FORMAT, "format_version": FORMAT_VERSION}
        write_json(self.run, {**header, **run, **header})

    def read_index(self) -> Iterator[dict[str, Any]]:
        """What the report shows of each input, most uncertain first."""
        with self.index.open(encoding="utf-8") as lines:
            try:
                yield from map(json.loads, lines)
            except ValueError as error:
                raise InputError(f"{self.index} is damaged; run predict again to restore it") from error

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

    def unmarked(self) -> Iterator[dict[str, Any]]:
        """The index of a folder that has lost its hidden `.state`, as copies often do; otherwise nothing."""
        if self.index.is_file() and not self.names():
            with suppress(ValueError, KeyError, TypeError):
                for entry in self.read_index():
                    name = Path(entry["name"])
                    if entry["kind"] in RESULT_FORMATS and not name.anchor and ".." not in name.parts:
                        yield entry

    def remove(self, name: str) -> None:
        """Remove one input's results: the state first, so that it is never done with files missing."""
        _remove(self.state(name))
        for kind in RESULT_FORMATS:
            if os.path.isfile(self.marker(name, kind)):
                for folder in OPTIONAL_FOLDERS:
                    if os.path.isfile(path := self.optional(folder, name, kind)) and folder in our_folders(
                        self.root
                    ):
                        for each in (path, *self._copies(folder, name, kind)):
                            _remove(each)
                layers = ("image", "thumbnail", *_CLASS_LAYERS, *MAPS)
                strips = range(len(list(self.root.glob("previews/slices/*"))))
                for path in (
                    self.labels(name, kind),
                    *self._copies("labels", name, kind),
                    *{self.maps(name, kind, map) for map in MAPS},
                    self.overlay(name),
                    *[self.shapes(name)] * (kind == "slide"),
                    *(self.preview(name, layer) for layer in layers),
                    *(self.strip(name, number, layer) for number in strips for layer in layers),
                    self.class_grids(name),
                    self.marker(name, kind),
                ):
                    _remove(path)

    def _copies(self, folder: str, name: str, kind: str) -> list[Path]:
        return [self.root / folder / (name + suffix) for suffix in format_of(kind).copy_suffixes]

    def remove_summaries(self) -> None:
        for path in (*(self.root / name for name in SUMMARIES), *map(self.color_bar, MAPS)):
            path.unlink(missing_ok=True)

    def tidy(self) -> None:
        """Remove half-written files and emptied folders. Only for the holder of the lock."""
        for path in self.root.glob(f"{PARTIAL_PREFIX}*"):
            path.unlink()
        for top in (*our_folders(self.root), self.private.name):
            for parent, _, files in os.walk(self.root / top, topdown=False):
                for file in files:
                    if file.startswith(PARTIAL_PREFIX):
                        Path(parent, file).unlink()
                with suppress(OSError):
                    os.rmdir(parent)


def _remove(path: Path) -> None:
    # Unlike Path's, this test is simply false for a name that is too long to exist.
    if os.path.isfile(path):
        path.unlink()


def write_json(path: Path, content: Mapping[str, Any]) -> None:
    write_text(path, json.dumps(content, indent=2, default=str) + "\n")
