"""One input's way from blocks of predictions to all that a result folder holds of it."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
from torch import Tensor

from seg_uncertainty.calibration.calibration import Calibration, image_score
from seg_uncertainty.calibration.familiarity import ImageSummary
from seg_uncertainty.core.classes import VOID, LabelCode
from seg_uncertainty.core.errors import LeftOut
from seg_uncertainty.core.options.results import ResultOptions
from seg_uncertainty.core.prediction import Block, BlockConsumer
from seg_uncertainty.core.result_folders import folders_for
from seg_uncertainty.core.windows import Window
from seg_uncertainty.data.formats.source import ImageSource
from seg_uncertainty.data.items import Item
from seg_uncertainty.data.result_formats import format_of
from seg_uncertainty.drawing.flat_view import FlatView
from seg_uncertainty.findings.objects import object_layers
from seg_uncertainty.findings.order import Order
from seg_uncertainty.findings.regions import RegionSearch, region_limit
from seg_uncertainty.metrics.overlap import hd95
from seg_uncertainty.metrics.suite import MetricSuite
from seg_uncertainty.pipeline.evidence import with_evidence
from seg_uncertainty.pipeline.inspection import Inspection
from seg_uncertainty.pipeline.objects import with_objects
from seg_uncertainty.report.previews import draw_input
from seg_uncertainty.results.csv_files import plain
from seg_uncertainty.results.fields import FieldCollector, Fields, step_for
from seg_uncertainty.results.folder import ResultFolder
from seg_uncertainty.results.full_fields import LayerStore
from seg_uncertainty.results.outputs import OutputFiles, Step, rounded
from seg_uncertainty.results.records import ClassSums, Columns, Figure, ImageRecord, Inputs, RunRecord
from seg_uncertainty.results.resuming import picture_key, refuse_existing
from seg_uncertainty.results.sums import DoubtCollector, SumCollector


@dataclass(frozen=True)
class Destination:
    """What the writers of one run share."""

    folder: ResultFolder
    run: RunRecord
    code: LabelCode
    options: ResultOptions
    inspection: Inspection
    order: Order


class ImageWriter:
    """Takes one input's results block by block: `start`, `add`, `finish`, and in any case `close`.

    Unless `finish` succeeds, the input is left with no results, old or new.
    """

    def __init__(self, to: Destination, item: Item, inputs: Inputs, source: ImageSource) -> None:
        self.warnings: dict[str, None] = {}
        self._to, self._item, self._inputs, self._source = to, item, inputs, source
        self._format, self._classes = format_of(source.kind), len(to.code.classes)
        self._files = OutputFiles(to.folder, item.name, source, to.run.maps, to.code, to.options)
        self._outputs = to.folder.outputs(item.name, source.kind, to.run.maps, folders_for(to.run.identity))
        step = step_for(self._format, source.shape)
        self._collector, self._is_reduced = FieldCollector(source.shape, step), step > 1
        self._full = LayerStore(source.shape, to.folder.private if self._is_reduced else None)
        self._map_sums: dict[str, float] = defaultdict(float)
        self._doubt = DoubtCollector(self._classes) if to.run.maps and to.run.subject == "labels" else None
        self._covered = self._pixels = self._labelled = self._wrong = 0
        self._finished = False

    @contextmanager
    def writing(
        self,
        calibration: Calibration | None,
        later: Callable[[Step], None],
        seen: Callable[[Window], Tensor],
    ) -> Iterator[BlockConsumer]:
        """Score each block where it was computed, and leave the work on files to `later`."""
        suite, summary = MetricSuite(self._classes), ImageSummary()
        sums = SumCollector(self._source, self._classes)
        estimates = calibration is not None and calibration.held_out is not None

        def take(block: Block) -> None:
            window, prediction, target = block
            if target is not None:
                suite.update(prediction, target, prediction.single_pass_probs, images=int(not suite.images))
            if calibration is not None:
                summary.update(prediction, seen(window) if estimates else None)
            sums.add(window, prediction.labels, target, prediction if estimates else None)
            stored = self._to.inspection.extended(block).prediction
            maps = {name: _array(values) for name, values in stored.maps.items()}
            truth = None if target is None else _array(target)
            suggested = None if stored.suggested_labels is None else _array(stored.suggested_labels)
            later(partial(self.add, window, _array(stored.labels), maps, truth, suggested))
            if self._to.run.counts_objects:
                later(partial(self._full.add, window, object_layers(prediction)))
            if self._to.options.save_probabilities:
                later(partial(self._files.add_probabilities, window, _array(stored.probs)))

        later(self.start)
        yield take
        columns: dict[str, Figure] = {}
        if calibration is not None:
            columns["image_score"], columns["unfamiliar"] = image_score(calibration, summary)
        later(
            partial(self.finish, suite.state() if suite.images else None, columns, sums.sums(), calibration)
        )

    def start(self) -> None:
        folder, name = self._to.folder, self._item.name
        folder.remove(name, self._to.run.own_maps)
        if not self._to.options.overwrite:
            refuse_existing([*self._outputs, folder.overlay(name)])
        folder.mark(name, self._source.kind)

    def add(
        self,
        window: Window,
        labels: np.ndarray,
        maps: Mapping[str, np.ndarray],
        target: np.ndarray | None = None,
        suggested: np.ndarray | None = None,
    ) -> None:
        """One of the disjoint blocks that cover the input. At no-data, labels are VOID and maps NaN."""
        # Pictures and regions are made of the stored values, so that `heatmaps` can make the same ones.
        stored = maps
        if self._to.options.map_precision == "rounded":
            stored = {name: rounded(values) for name, values in maps.items()}
        self._files.add(window, labels, stored, suggested)
        self._collector.add(window, stored, labels, target, suggested)
        if self._is_reduced:
            self._full.add(window, self._searched_layers(labels, stored, target, suggested))
        if self._doubt:
            self._doubt.add(labels, maps)
        valid = labels != VOID
        pixels = int(np.count_nonzero(valid))
        self._covered += labels.size
        self._pixels += pixels
        for name, values in maps.items():
            known = values if pixels == labels.size else values[valid]
            self._map_sums[name] += float(known.sum(dtype=float))
        if target is not None:
            labelled = target != VOID
            self._labelled += int(np.count_nonzero(labelled))
            self._wrong += int(np.count_nonzero(labelled & (labels != target)))

    def finish(
        self,
        metric_state: Mapping[str, np.ndarray] | None = None,
        more_columns: Mapping[str, Figure] | None = None,
        sums: ClassSums | None = None,
        calibration: Calibration | None = None,
    ) -> None:
        folder, run, name, source = self._to.folder, self._to.run, self._item.name, self._source
        assert self._covered == np.prod(source.shape), "the blocks must cover the input once"
        fields = self._collector.fields()
        self._files.finish(fields)
        if not self._is_reduced:
            self._full.layers |= self._searched_layers(
                fields.labels, fields.maps, fields.target, fields.suggested
            )
        if run.subject == "masks":
            fields = replace(fields, suggested=None)  # they are only the mask again
        sums = sums or ClassSums()
        if sums.true and fields.target is not None and len(source.shape) == 3:
            labelled = np.where(fields.target == VOID, VOID, fields.labels)
            sums = sums.replace(hd95=hd95(labelled, fields.target, self._classes, source.spacing))

        map = self._to.order.regions
        opinion = calibration.second_opinion if calibration else None
        unknown_above = opinion.unknown_above if opinion else None
        search = RegionSearch(map, run.map_kind(map), region_limit(self._format), unknown_above)
        interest = search.kind.doubt(fields.maps[map]) if run.maps else _errors_or_objects(fields)
        view = FlatView.of(interest, source.aspect, source.axis_codes, source.ct_window())
        overlay = draw_input(folder, name, view, source, fields, run)
        full = self._full.fields()
        found = self._to.inspection.find(full, search)
        columns = {"pixels": self._pixels, **(more_columns or {}), **found.columns}
        if run.maps:
            columns |= {f"mean_{map}": _share(total, self._pixels) for map, total in self._map_sums.items()}
        if fields.target is not None:
            columns["error_rate"] = _share(self._wrong, self._labelled)
        record = ImageRecord(
            name=name,
            kind=source.kind,
            file=str(self._item.image),
            picture=picture_key(name, self._inputs),
            inputs=self._inputs,
            outputs=folder.fingerprints(self._outputs),
            overlay=overlay,
            shape=source.shape,
            full_shape=source.full_shape,
            view=view,
            maps=run.maps,
            columns=Columns.model_validate({key: plain(value) for key, value in columns.items()}),
            sums=self._doubt.added_to(sums) if self._doubt else sums,
            regions_by=map,
            warnings=list(self.warnings),
            incomplete=any(isinstance(text, LeftOut) for text in self.warnings),
        )
        record, objects = found.added_to(record), None
        if run.counts_objects:
            record, objects = with_objects(
                record, run, source, full, calibration.objects if calibration else None
            )
        folder.write_record(with_evidence(record, folder, run, source, full), metric_state, objects)
        self._finished = True

    def close(self) -> None:
        self._full.close()
        if not self._finished:
            self._files.abandon()
            with suppress(OSError):
                self._to.folder.remove(self._item.name, self._to.run.own_maps)

    def _searched_layers(
        self,
        labels: np.ndarray,
        maps: Mapping[str, np.ndarray],
        target: np.ndarray | None,
        suggested: np.ndarray | None,
    ) -> dict[str, np.ndarray]:
        """Those in which findings are sought."""
        layers = {name: maps[name] for name in {self._to.order.regions, "novelty"} & maps.keys()}
        layers["labels"] = labels
        if target is not None:
            layers |= {"target": target, "confidence": maps["confidence"]}
        if suggested is not None and self._to.run.subject == "labels":
            layers["suggested"] = suggested
        return layers


def _errors_or_objects(fields: Fields) -> np.ndarray:
    """Where no map says which slices of a volume are worth showing."""
    if fields.target is None:
        return fields.labels > 0
    return (fields.labels != fields.target) & (fields.target != VOID)


def _array(batch_of_one: Tensor) -> np.ndarray:
    return batch_of_one[0].cpu().numpy()


def _share(total: float, count: int) -> float | None:
    return total / count if count else None
