"""The one reader of a result folder. It loads no model, and not torch."""

import csv
import json
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from seg_uncertainty.core.classes import ClassTable, LabelCode
from seg_uncertainty.core.errors import InputError
from seg_uncertainty.core.maps import LABELS, map_named
from seg_uncertainty.core.result_folders import folders_for
from seg_uncertainty.core.windows import Window, whole
from seg_uncertainty.data.formats import files_of
from seg_uncertainty.data.formats.source import ImageSource, reading
from seg_uncertainty.data.items import Item
from seg_uncertainty.data.result_formats import format_of
from seg_uncertainty.drawing.flat_view import resize
from seg_uncertainty.drawing.scales import Scale
from seg_uncertainty.results.by_class import class_folders, listed_classes
from seg_uncertainty.results.csv_files import read_csv
from seg_uncertainty.results.fields import FieldCollector, Fields, flat_backdrop, step_for
from seg_uncertainty.results.folder import ResultFolder
from seg_uncertainty.results.full_fields import FullFields, LayerStore
from seg_uncertainty.results.records import ImageRecord, InputFile, RunRecord

Row = dict[str, Any]


class Results:
    """What `predict` or `evaluate` wrote. Get one from them, or from `open_results`.

    Each file is read when it is first asked for. The tables are lists of dicts, most doubtful first.

    Attributes:
        path: The folder.
        run: The contents of `run.json`: the classes, the settings, and the files that failed.
        by_class: Where classes overlap, each class's `Results` by its name, and they alone have tables and
            maps. Otherwise it is empty.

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
        self.folder = ResultFolder(self.path)
        self.run = self.folder.read_run_json()
        self.run_record: RunRecord = self.folder.read_run()
        self.by_class = {}

    def __fspath__(self) -> str:
        return str(self.path)

    def __repr__(self) -> str:
        return f"Results({str(self.path)!r})"

    @cached_property
    def metrics(self) -> dict[str, Any] | None:
        """The contents of `metrics.json`; None without masks."""
        return self._summary("metrics.json", _read_json)

    @cached_property
    def estimate(self) -> dict[str, Any] | None:
        """The contents of `estimate.json`; None without a calibration that gives estimates."""
        return self._summary("estimate.json", _read_json)

    @cached_property
    def images(self) -> list[Row]:
        """The rows of `images.csv`, one for each image."""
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
        """The rows of `areas.csv`, one for each image and class. Empty if the folder has no such table."""
        return self._summary("areas.csv", read_csv) or []

    @cached_property
    def objects(self) -> list[Row]:
        """The rows of `objects.csv`, one for each object. Empty without `objects=True`."""
        return self._summary("objects.csv", read_csv) or []

    @cached_property
    def counts(self) -> list[Row]:
        """The rows of `counts.csv`, one for each image and class. Empty without `objects=True`."""
        return self._summary("counts.csv", read_csv) or []

    def labels(self, name: str) -> np.ndarray:
        """An image's labels, as class ids, with `run["void"]` where it has no data."""
        with self.open_labels(self.record(name)) as saved:
            return saved.read()[0][..., 0].copy()

    def map(self, name: str, map: str) -> np.ndarray:
        """One of an image's maps, as float32, with NaN where it has no data."""
        record = self.record(name)
        _check_has_map(record, map)
        values = np.empty(record.shape, np.float32)
        for window, block in self.map_blocks(record, [map]):
            values[window] = block[map]
        return values

    def show(self, name: str, map: str | None = None) -> Image.Image:
        """An image under one of its maps, by default that of the overlays. A notebook displays it."""
        record, run = self.record(name), self.run_record
        map = map or run.style.map
        style = replace(run.overlay_style(), map=map)
        if map == LABELS:
            values = self.fields(record, [], labels=True).labels
        else:
            _check_has_map(record, map)
            scale = run.scales.get(map) or Scale.of_kind(run.map_kind(map), len(run.classes))
            style, values = replace(style, scales={map: scale}), self.fields(record, [map]).maps[map]
        blended = style.blend(self.backdrop(record), record.view, values)
        return Image.fromarray(style.above_color_bar(record.view.number(blended)))

    # The members below are for the package's own features. They may change between releases.

    @cached_property
    def classes(self) -> ClassTable:
        """The run's classes, in the order of the network's channels."""
        return self.run_record.class_table

    @property
    def has_suggestions(self) -> bool:
        """Whether the folder has `suggestions/`."""
        return "suggestions" in folders_for(self.run_record.identity)

    def records(self) -> Iterator[ImageRecord]:
        """Each input's record with all its figures, in the order of `images.csv`."""
        self._check_finished()
        return self.folder.read_listing(self.run_record)

    def record(self, name: str) -> ImageRecord:
        """One input's record, also in an unfinished folder. It may lack the figures of the whole run."""
        if isinstance(name, str) and (record := self.folder.read_record(name) or self._listed.get(name)):
            return record
        raise InputError(f"{self.path} has no results of {name!r}; the names are in its images.csv")

    def stored_names(self) -> list[str]:
        """Every input that has results here, whether or not the latest run included it."""
        return sorted({*self.folder.names(done=True), *self.folder.listed_kinds()})

    @contextmanager
    def open_labels(self, record: ImageRecord, *, suggested: bool = False) -> Iterator[ImageSource]:
        """The file of an input's labels or suggestions. It holds class ids, in the input's geometry."""
        path = self.folder.labels(record.name, record.kind)
        if suggested:
            path = self.folder.optional("suggestions", record.name, record.kind)
        with reading(path), format_of(record.kind).open_labels(path) as saved:
            if saved.shape != record.shape:
                raise ValueError("not the input's size")
            yield saved

    def map_blocks(
        self, record: ImageRecord, maps: Sequence[str]
    ) -> Iterator[tuple[Window, dict[str, np.ndarray]]]:
        """Windows that cover an input, each with its part of these maps."""
        try:
            paths = {map: self.folder.maps(record.name, record.kind, map) for map in maps}
            for window, block in format_of(record.kind).read_maps(paths):
                window = window or whole(record.shape)
                shape = np.broadcast_to(0, record.shape)[window].shape
                if any(values.shape != shape for values in block.values()):
                    raise ValueError("not the input's size")
                yield window, block
        except (InputError, MemoryError):
            raise
        except Exception as error:  # on damaged bytes, decoders raise nearly any type
            path = self.folder.maps(record.name, record.kind, "*")
            raise InputError(
                f"{path} is missing or damaged; delete what is left of it, and run predict again"
            ) from error

    def fields(self, record: ImageRecord, maps: Sequence[str], *, labels: bool = False) -> Fields:
        """These maps at the size that they are drawn at. `labels` adds those and any suggestions."""
        collector = FieldCollector(record.shape, step_for(format_of(record.kind), record.shape))
        for window, block, layers in self._blocks(record, maps, labels):
            collector.add(window, block, **layers)
        return collector.fields()

    @contextmanager
    def full_fields(self, record: ImageRecord, maps: Sequence[str]) -> Iterator[FullFields]:
        """These maps, the labels and any suggestions, at full resolution."""
        is_large = step_for(format_of(record.kind), record.shape) > 1
        with closing(LayerStore(record.shape, self.folder.private if is_large else None)) as store:
            for window, block, layers in self._blocks(record, maps, labels=True):
                store.add(window, block | layers)
            yield store.fields()

    def find_input(self, record: ImageRecord, *, trusting: bool = False) -> Item | None:
        """The input as the run read it. None if it has changed, or is neither where it lay nor at `file`.

        Args:
            trusting: Where its content is not known, take a file of its size, or failing that of its path.
        """
        images = record.inputs.images if record.inputs else []
        places = [Path(image.path) for image in images]
        # A project that was moved as a whole still has its files at the paths that were given.
        given = [Path(record.file), *(Path(record.file).with_name(place.name) for place in places[1:])]
        if images:
            candidates = [paths for paths in (places, given) if _hold(paths, images, trusting)]
        else:
            candidates = [given] if trusting and files_of(given[0]) else []
        if not candidates:
            return None
        identity = self.run_record.identity
        return Item(
            record.name,
            candidates[0][0],
            channel_files=tuple(candidates[0][1:]),
            no_data=identity.get("no_data"),
            mpp=identity.get("mpp"),
            bands=tuple(identity.get("bands") or ()),
            stored_values=identity.get("stored_values"),
            keep_fill_values=identity.get("keep_fill_values"),
            keep_glass=identity.get("keep_glass"),
        )

    def backdrop(self, record: ImageRecord) -> np.ndarray:
        """The picture under an input's maps: from the input if it is unchanged, or else from its preview."""
        with suppress(InputError, OSError):
            if item := self.find_input(record):
                with item.open() as source:
                    if source.shape == record.shape:
                        return flat_backdrop(source, record.view)
        path = self.folder.preview(record.name, "image")
        try:
            with Image.open(path) as preview:
                return resize(np.asarray(preview.convert("RGB")), record.view.flat_size)
        except OSError as error:
            raise InputError(f"neither {record.file} nor {path} can be read; run predict again") from error

    @contextmanager
    def checking(self) -> Iterator[None]:
        """Around work on the folder's figures: where they contradict one another, say so."""
        try:
            yield
        except InputError:
            raise
        except (LookupError, TypeError, ValueError, OverflowError) as error:
            raise InputError(
                f"the records and figures in {self.path} are damaged or do not agree; delete any that were "
                "edited, and repeat the run to write them afresh"
            ) from error

    def _blocks(
        self, record: ImageRecord, maps: Sequence[str], labels: bool
    ) -> Iterator[tuple[Window, dict[str, np.ndarray], dict[str, np.ndarray]]]:
        """As `map_blocks`, and with `labels` also each window's labels and any suggestions."""
        with ExitStack() as stack:
            files = {}
            if labels:
                files["labels"] = stack.enter_context(self.open_labels(record))
            if labels and record.has_second_opinion:
                files["suggested"] = stack.enter_context(self.open_labels(record, suggested=True))
            code = LabelCode(self.classes, None)
            blocks = self.map_blocks(record, maps) if maps else ((at, {}) for at in files["labels"].blocks())
            for window, block in blocks:
                yield (
                    window,
                    block,
                    {name: code.decode(file.read(window)[0][..., 0]) for name, file in files.items()},
                )

    @cached_property
    def _listed(self) -> dict[str, ImageRecord]:
        return {record.name: record for record in self.records()} if self.run_record.finished else {}

    def _check_finished(self) -> None:
        if not self.run_record.finished:
            raise InputError(f"the run in {self.path} has not finished; run it again to resume it")

    def _summary(self, file: str, read: Callable[[Path], Any], required: bool = False) -> Any:
        self._check_finished()
        path = self.path / file
        if not required and not (file in self.run_record.written and path.exists()):
            return None
        try:
            return read(path)
        except (OSError, TypeError, ValueError, RecursionError, csv.Error) as error:
            raise InputError(
                f"{path} is damaged or missing; delete it, and repeat the run to write it afresh"
            ) from error


def _read_json(path: Path) -> dict[str, Any]:
    return dict(json.loads(path.read_bytes()))


def _hold(paths: Sequence[Path], images: Sequence[InputFile], trusting: bool) -> bool:
    for path, image in zip(paths, images, strict=True):
        files = files_of(path)
        if trusting and image.content.sha256 is None:
            same = sum(file.stat().st_size for file in files) == image.content.size
        else:
            same = image.content.matches(*files)
        if not same:
            return False
    return True


def _check_has_map(record: ImageRecord, map: str) -> None:
    if map not in record.maps:
        map_named(map, record.maps)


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

    _check_finished = record = _refuse


def open_results(path: str | os.PathLike[str]) -> Results:
    """Open the folder that was `out` of `predict` or `evaluate`, in this release or an earlier one.

    >>> _ = su.evaluate(checkpoint="run", images="images", masks="masks", out="scored")
    >>> 0 <= su.open_results("scored").metrics["miou"] <= 1
    True
    """
    root = Path(path).expanduser().absolute()
    names = listed_classes(root)
    return _ByClass(root, names) if names else Results(root)
