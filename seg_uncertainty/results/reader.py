"""The one reader of a result folder. It loads no model, and not torch."""

import csv
import json
import os
from collections.abc import Iterator, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from seg_uncertainty.core.errors import InputError
from seg_uncertainty.core.maps import map_named
from seg_uncertainty.core.windows import Window, whole
from seg_uncertainty.data.formats.source import reading
from seg_uncertainty.data.result_formats import format_of
from seg_uncertainty.drawing.flat_view import FlatView
from seg_uncertainty.drawing.scales import Scale
from seg_uncertainty.results.by_class import class_folders, listed_classes
from seg_uncertainty.results.csv_files import read_csv
from seg_uncertainty.results.fields import FieldCollector, step_for
from seg_uncertainty.results.folder import ResultFolder
from seg_uncertainty.results.previews import Look, saved_backdrop, with_color_bar
from seg_uncertainty.results.state import Record, read_record

Row = dict[str, Any]


class Results:
    """What `predict` or `evaluate` wrote. Get one from them, or from `open_results`.

    Each file is read when it is first asked for. The tables are lists of dicts, most doubtful first.

    Attributes:
        path: The folder.
        run: The contents of `run.json`: the classes, the settings, and the files that failed.
        by_class: With `multilabel`, each class's `Results` by its name, and they alone have tables and maps.
            Otherwise it is empty.

    >>> results = su.predict(checkpoint="run", images="images", out="results")
    >>> name = results.images[0]["name"]
    >>> results.labels(name).shape == results.map(name, "entropy").shape
    True
    """

    path: Path
    run: dict[str, Any]
    by_class: dict[str, "Results"]

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(path).expanduser().absolute()
        self._folder = ResultFolder(self.path)
        self.run = self._folder.read_run()
        self.by_class = {}

    def __fspath__(self) -> str:
        return str(self.path)

    def __repr__(self) -> str:
        return f"Results({str(self.path)!r})"

    @cached_property
    def metrics(self) -> dict[str, Any] | None:
        """The contents of `metrics.json`; None without masks."""
        return self._summary("metrics.json", lambda path: dict(json.loads(path.read_bytes())))

    @cached_property
    def estimate(self) -> dict[str, Any] | None:
        """The contents of `estimate.json`; None without a calibration that gives estimates."""
        return self._summary("estimate.json", lambda path: dict(json.loads(path.read_bytes())))

    @cached_property
    def images(self) -> list[Row]:
        """The rows of `images.csv`, one for each input."""
        return self._summary("images.csv", read_csv, required=True)

    @cached_property
    def regions(self) -> list[Row]:
        """The rows of `regions.csv`, one for each doubtful region."""
        return self._summary("regions.csv", read_csv, required=True)

    @cached_property
    def label_errors(self) -> list[Row]:
        """The rows of `label_errors.csv`. Empty without masks."""
        return self._summary("label_errors.csv", read_csv) or []

    @cached_property
    def areas(self) -> list[Row]:
        """A row for each input and class. Empty in a folder of release 0.1."""
        return self._summary("areas.csv", read_csv) or []

    def labels(self, name: str) -> np.ndarray:
        """An input's class ids, with `run["void"]` where it has no data."""
        record = self._record(name)
        path = self._folder.labels(record.name, record.kind)
        with reading(path), format_of(record.kind).open_labels(path) as saved:
            return saved.read()[0][..., 0].copy()

    def map(self, name: str, map: str) -> np.ndarray:
        """One of an input's maps, as float32, with NaN where it has no data."""
        record = self._record(name)
        map_named(map, record.maps)
        values = np.empty(record.shape, np.float32)
        for window, block in self._map_blocks(record, [map]):
            values[window] = block[map]
        return values

    def show(self, name: str, map: str | None = None) -> Image.Image:
        """An input under one of its maps, by default that of the overlays. A notebook displays it."""
        record, style = self._record(name), self.run["style"]
        map_named(map := map or style["map"], record.maps)
        stored = self.run.get("scales", {}).get(map)
        look = Look(map, Scale(**stored) if stored else Scale.of(map), style["colormap"])
        view, values = FlatView(**record.sheet), self._reduced_maps(record, [map])[map]
        picture = look.over(saved_backdrop(self._folder, record, view, self.run), view, values)
        return Image.fromarray(with_color_bar(view.number(picture), look))

    def _summary(self, file: str, read: Any, required: bool = False) -> Any:
        if self.run.get("status") != "finished":
            raise InputError(f"the run in {self._folder.root} has not finished; run it again to resume it")
        path = self._folder.root / file
        try:
            return read(path) if required or path.exists() else None
        except (OSError, TypeError, ValueError, RecursionError, csv.Error) as error:
            raise InputError(f"{path} is damaged or missing; repeat the run to write it afresh") from error

    def _records(self) -> Iterator[tuple[str, Record | None]]:
        """Each finished input's name and record, or None for a damaged one."""
        for name in self._folder.names(done=True):
            yield name, read_record(self._folder, name)
        yield from self._indexed.items()

    @cached_property
    def _indexed(self) -> dict[str, Record]:
        """Where `.state` is lost, the index gives enough of each record to find its files."""
        lost: dict[str, Any] = {"image": None, "mask": None, "regions": [], "label_errors": None}
        kept, maps = ("name", "kind", "shape", "sheet", "columns"), self.run.get("maps", [])
        return {
            entry["name"]: Record(**{key: entry[key] for key in kept}, **lost, file=entry["name"], maps=maps)
            for entry in self._folder.unmarked()
        }

    def _record(self, name: str) -> Record:
        if record := isinstance(name, str) and (read_record(self._folder, name) or self._indexed.get(name)):
            return record
        raise InputError(f"{self._folder.root} has no results of {name!r}; the names are in its images.csv")

    def _map_blocks(self, record: Record, maps: Sequence[str]) -> Iterator[tuple[Window, Row]]:
        try:
            paths = {map: self._folder.maps(record.name, record.kind, map) for map in maps}
            for window, block in format_of(record.kind).read_maps(paths):
                window = window or whole(record.shape)
                shape = np.broadcast_to(0, record.shape)[window].shape
                if any(values.shape != shape for values in block.values()):
                    raise ValueError("not the input's size")
                yield window, block
        except (InputError, MemoryError):
            raise
        except Exception as error:  # on damaged bytes, decoders raise nearly any type
            path = self._folder.maps(record.name, record.kind, "*")
            raise InputError(f"{path} is missing or damaged; run predict again to restore it") from error

    def _reduced_maps(self, record: Record, maps: Sequence[str]) -> dict[str, np.ndarray]:
        """At the size that they are drawn at."""
        collector = FieldCollector(record.shape, step_for(format_of(record.kind), record.shape))
        for window, block in self._map_blocks(record, maps):
            collector.add(window, block)
        return collector.fields().maps


class _ByClass(Results):
    """The folder above those of overlapping classes."""

    def __init__(self, path: Path, names: Sequence[str]) -> None:
        self.path, self.run = path, json.loads((path / "run.json").read_bytes())
        self.by_class = {name: Results(folder) for name, folder in class_folders(path, names).items()}

    def _refuse(self, *_: Any, **__: Any) -> Any:
        first = next(iter(self.by_class))
        raise InputError(
            f"{self.path} holds results for each class; take one, as in results.by_class[{first!r}]"
        )

    _summary = _record = _refuse


def open_results(path: str | os.PathLike[str]) -> Results:
    """Open the folder that was `out` of `predict` or `evaluate`, in this release or an earlier one.

    >>> _ = su.evaluate(checkpoint="run", images="images", masks="masks", out="scored")
    >>> 0 <= su.open_results("scored").metrics["miou"] <= 1
    True
    """
    root = Path(path).expanduser().absolute()
    return _ByClass(root, names) if (names := listed_classes(root)) else Results(root)
