"""Scoring one input, and writing everything that a result folder holds of it."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from torch import Tensor

from seg_uncertainty.calibration.calibration import Calibration, image_score
from seg_uncertainty.calibration.familiarity import ImageSummary
from seg_uncertainty.core.classes import VOID
from seg_uncertainty.core.label_code import LabelCode
from seg_uncertainty.core.maps import LABEL_DOUBT, MAPS, ranking_map
from seg_uncertainty.core.options.results import StorageOptions
from seg_uncertainty.core.prediction import Block, Take
from seg_uncertainty.core.windows import Window
from seg_uncertainty.data.formats.source import ImageSource
from seg_uncertainty.data.items import Item
from seg_uncertainty.data.result_formats import Maps, ResultFiles, WriteBands, WriteWindow, format_of
from seg_uncertainty.drawing.flat_view import FlatView
from seg_uncertainty.metrics.suite import MetricSuite
from seg_uncertainty.metrics.surfaces import hd95
from seg_uncertainty.results.background import Step
from seg_uncertainty.results.csv_files import plain
from seg_uncertainty.results.disputes import disputes_of
from seg_uncertainty.results.fields import FieldCollector, step_for
from seg_uncertainty.results.folder import ResultFolder
from seg_uncertainty.results.previews import Look, draw_heatmaps, draw_layers, draw_slices, flat_backdrop
from seg_uncertainty.results.ranking import score_of
from seg_uncertainty.results.regions import doubtful_regions, label_errors, region_limit, unknown_objects
from seg_uncertainty.results.shift import shift_of
from seg_uncertainty.results.state import Record, fingerprint, saved_fingerprint, write_state
from seg_uncertainty.results.sums import ClassSums


class ImageWriter:
    """Takes one input's results block by block: `start`, `add`, `finish`, and in any case `close`.

    Unless `finish` succeeds, the input is left with no results, old or new.
    """

    def __init__(
        self,
        folder: ResultFolder,
        item: Item,
        source: ImageSource,
        code: LabelCode,
        look: Look,
        storage: StorageOptions,
    ) -> None:
        self._storage, self.warnings = storage, dict[str, None]()
        self._folder, self._item, self._source, self._code, self._look = folder, item, source, code, look
        # Taken now, so that an input which changes meanwhile is done again next time.
        self._inputs = fingerprint(*item.files), fingerprint(item.mask), saved_fingerprint(item)
        self._format = format_of(source.kind)
        self._collector = FieldCollector(source.shape, step_for(self._format, source.shape))
        self._open_files = ExitStack()
        self._write_window: WriteWindow | None = None
        self._write_suggestions: WriteWindow | None = None
        self._write_probabilities: WriteBands | None = None
        self._sums: dict[str, float] = defaultdict(float)
        self._covered = self._pixels = self._labelled = self._wrong = 0
        self._finished = False

    @contextmanager
    def writing(
        self,
        calibration: Calibration | None,
        later: Callable[[Step], None],
        seen: Callable[[Window], Tensor],
    ) -> Iterator[Take]:
        """Score each block where it was computed, and leave the work on files to `later`."""
        suite, summary = MetricSuite(len(self._code.classes)), ImageSummary()
        sums, estimates = (
            ClassSums(self._source, len(self._code.classes)),
            calibration and calibration.held_out,
        )

        def take(block: Block) -> None:
            window, prediction, target = block
            if target is not None:
                suite.update(prediction, target, prediction.single_pass_probs, images=int(not suite.images))
            if calibration is not None:
                summary.update(prediction, seen(window) if estimates else None)
            sums.add(window, prediction.labels, target, prediction if estimates else None)
            maps = {name: values[0].cpu().numpy() for name, values in prediction.maps.items()}
            truth, suggested = (
                None if each is None else each[0].cpu().numpy()
                for each in (target, prediction.suggested_labels)
            )
            later(partial(self.add, window, prediction.labels[0].cpu().numpy(), maps, truth, suggested))
            if self._storage.save_probabilities:
                later(partial(self._add_probabilities, window, prediction.probs[0].cpu().numpy()))

        later(self.start)
        yield take
        columns: dict[str, Any] = {}
        if calibration is not None:
            columns["image_score"], columns["unfamiliar"] = image_score(calibration, summary)
        unknown_above = (
            calibration.second_opinion.unknown_above if calibration and calibration.second_opinion else None
        )
        later(
            partial(
                self.finish, suite.state() if suite.images else None, columns, sums.to_json(), unknown_above
            )
        )

    def start(self) -> None:
        self._folder.remove(self._item.name)
        self._folder.mark(self._item.name, self._source.kind)

    def add(
        self,
        window: Window,
        labels: np.ndarray,
        maps: Mapping[str, np.ndarray],
        target: np.ndarray | None = None,
        suggested: np.ndarray | None = None,
    ) -> None:
        """One of the disjoint blocks that cover the input. At no-data, labels are VOID and maps NaN."""
        if self._format.windowed:
            kept = self._kept(maps)
            if self._write_window is None:
                self._write_window = self._format.write_windows(
                    self._source, self._files(kept), self._open_files
                )
            self._write_window(window, labels, self._stored(kept))
            if suggested is not None:
                if self._write_suggestions is None:
                    self._write_suggestions = self._format.write_windows(
                        self._source, self._suggestions(), self._open_files
                    )
                self._write_suggestions(window, suggested, {})
        self._collector.add(window, maps, labels, target, suggested)
        valid = labels != VOID
        pixels = int(np.count_nonzero(valid))
        self._covered += labels.size
        self._pixels += pixels
        for name, values in maps.items():
            self._sums[name] += float((values if pixels == labels.size else values[valid]).sum(dtype=float))
        if target is not None:
            valid &= target != VOID
            self._labelled += int(np.count_nonzero(valid))
            self._wrong += int(np.count_nonzero(valid & (labels != target)))

    def finish(
        self,
        metric_state: Mapping[str, np.ndarray] | None = None,
        extra_columns: Mapping[str, Any] | None = None,
        sums: dict[str, Any] | None = None,
        unknown_above: float | None = None,
    ) -> None:
        folder, name, source = self._folder, self._item.name, self._source
        assert self._covered == np.prod(source.shape), "the blocks must cover the input once"
        self._open_files.close()
        fields = self._collector.fields()
        kept, masked = self._kept(fields.maps), fields.target is not None
        if not self._format.windowed:
            self._format.write_results(source, self._files(kept), fields.labels, self._stored(kept))
            if fields.suggested is not None:
                self._format.write_results(source, self._suggestions(), fields.suggested, {})
        if audited := LABEL_DOUBT in fields.maps:
            fields = replace(fields, suggested=None)  # they are only the mask again
        if sums and fields.target is not None and len(source.shape) == 3:
            labelled = np.where(fields.target == VOID, VOID, fields.labels)
            sums["hd95"] = hd95(labelled, fields.target, len(self._code.classes), source.spacing)

        ranked_by = self._storage.rank_map or ranking_map(fields.maps)
        view = FlatView.of(MAPS[ranked_by].doubt(fields.maps[ranked_by]), source.aspect, source.axis_codes)
        picture = flat_backdrop(source, view)
        draw_layers(folder, name, view, picture, fields, self._code.classes)
        draw_heatmaps(folder, name, view, picture, kept, self._look)
        if view.slices:
            draw_slices(folder, name, view, source)

        regions = doubtful_regions(fields, ranked_by, limit := region_limit(self._format))
        if unknown_above is not None:
            regions += unknown_objects(fields, unknown_above, limit)
        means = {f"mean_{map}": _share(total, self._pixels) for map, total in self._sums.items()}
        columns = {"score": score_of(ranked_by, means), "pixels": self._pixels, **means}
        columns["regions"] = len(regions)
        if masked:
            columns["error_rate"] = _share(self._wrong, self._labelled)
        disputes, errors = None, label_errors(fields, limit) if masked and not audited else None
        if audited:
            columns |= shift_of(fields)
            disputes, errors = disputes_of(fields, limit)
        record = Record(
            name=name,
            kind=source.kind,
            file=str(self._item.image),
            image=self._inputs[0],
            mask=self._inputs[1],
            saved=self._inputs[2],
            shape=list(source.shape),
            maps=list(kept),
            sheet=view.to_json(),
            columns=columns | {key: plain(value) for key, value in (extra_columns or {}).items()},
            regions=regions,
            label_errors=errors,
            disputes=disputes,
            ranked_by=self._storage.rank_map,
            warnings=list(self.warnings) or None,
            sums=sums,
            full_shape=list(source.full_shape or ()) or None,
        )
        write_state(folder, record, metric_state)
        self._finished = True

    def close(self) -> None:
        if not self._finished:
            with suppress(OSError):
                # An error tells the files that are still open not to move into place.
                self._open_files.__exit__(GeneratorExit, GeneratorExit(), None)
                self._folder.remove(self._item.name)

    def _add_probabilities(self, window: Window, probs: np.ndarray) -> None:
        dtype = np.dtype(np.float16 if self._storage.compact else np.float32)
        if self._write_probabilities is None:
            path = self._folder.optional("probabilities", self._item.name, self._source.kind)
            self._write_probabilities = self._format.write_probabilities(
                self._source, path, len(probs), dtype, self._open_files
            )
        self._write_probabilities(window, probs.astype(dtype, copy=False))

    def _kept(self, maps: Maps) -> Maps:
        return {name: maps[name] for name in maps if name in (self._storage.keep_maps or maps)}

    def _stored(self, maps: Maps) -> Maps:
        if not self._storage.compact:
            return maps
        most = float(np.finfo(np.float16).max)
        return {name: values.clip(-most, most).astype(np.float16) for name, values in maps.items()}

    def _suggestions(self) -> ResultFiles:
        return ResultFiles(
            self._folder.optional("suggestions", self._item.name, self._source.kind), {}, self._code
        )

    def _files(self, maps: Iterable[str]) -> ResultFiles:
        folder, name, kind = self._folder, self._item.name, self._source.kind
        paths = {map: folder.maps(name, kind, map) for map in maps}
        return ResultFiles(folder.labels(name, kind), paths, self._code, self._storage.compact)


def _share(total: float, count: int) -> float | None:
    return plain(total / count) if count else None
