"""One run into a result folder: starting or resuming it, handing out writers, and summing up."""

import hashlib
import json
import platform
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from seg_uncertainty.calibration.held_out import HeldOut
from seg_uncertainty.core.classes import ClassTable, LabelCode
from seg_uncertainty.core.console import counted
from seg_uncertainty.core.errors import InputError, LeftOut, warn
from seg_uncertainty.core.hardware import warn_of_other_device
from seg_uncertainty.core.job import as_identity
from seg_uncertainty.core.maps import BY_DICE, BY_SOFT_DICE
from seg_uncertainty.core.options.base import Options
from seg_uncertainty.core.options.results import ResultOptions
from seg_uncertainty.core.options.run import PredictOptions
from seg_uncertainty.core.result_folders import folders_for
from seg_uncertainty.core.version import __version__
from seg_uncertainty.data.formats.source import ImageSource
from seg_uncertainty.data.items import Item
from seg_uncertainty.data.result_formats import format_of
from seg_uncertainty.drawing.scales import color_table
from seg_uncertainty.findings.object_tables import object_metrics, write_object_tables
from seg_uncertainty.findings.order import score_of
from seg_uncertainty.findings.regions import RegionSearch, region_limit
from seg_uncertainty.findings.tables import write_tables
from seg_uncertainty.metrics.suite import MetricSuite
from seg_uncertainty.pipeline.evidence import with_new_regions
from seg_uncertainty.pipeline.image_writer import Destination, ImageWriter
from seg_uncertainty.pipeline.inspection import Inspection, write_page
from seg_uncertainty.report.gate import check_requirements
from seg_uncertainty.report.overlay_video import overlay_rates, write_overlay_videos
from seg_uncertainty.report.previews import draw_color_bars, redraw, with_style
from seg_uncertainty.results import resuming
from seg_uncertainty.results.folder import SUMMARIES, ResultFolder, write_json
from seg_uncertainty.results.quality import Quality
from seg_uncertainty.results.reader import Results
from seg_uncertainty.results.records import Failure, ImageRecord, Inputs, RunRecord
from seg_uncertainty.results.sums import counted_sums

_MOST_WARNINGS = 100
# These name the source and the folder, or suit one machine.
_NEVER_RESUMED = {"checkpoint", "probabilities", "labels", "out", "overwrite", "device", "memory_budget"}
_WITHOUT_PROBABILITIES: dict[str, Any] = {
    **dict.fromkeys(("nll", "brier", "ece", "reliability")),
    "error_detection": {},
}
_LIBRARIES = ("torch", "torchvision", "segmentation_models_pytorch", "numpy", "numba")


class ResultRun:
    """Starts or resumes a result folder, hands out a writer for each input, and sums up.

    One process holds `checked`, and calls `start` before the first image and `finish` after the last. Any
    thread or process may call `image` meanwhile, each for its own inputs.

    Args:
        options: All those of the command. The style and `rank_by` are no part of the identity, since
            finished inputs are drawn and ranked again.
        identity: Whatever else decides the results, as JSON. A folder is resumed only where it is the same.
        maps: Those that the predictor gives. Empty for labels alone, and if no input could be opened.
    """

    def __init__(
        self,
        options: Options,
        out: Path,
        *,
        identity: Mapping[str, Any],
        classes: ClassTable,
        ignore_index: int | None,
        maps: Sequence[str],
        inspection: Inspection,
        device: str = "cpu",
        code: str | None = None,
        held_out: HeldOut | None = None,
    ) -> None:
        self._options = result = options.group(ResultOptions)
        self._requirements = options.requirements if isinstance(options, PredictOptions) else []
        self._folder, self._inspection = ResultFolder(out), inspection
        self._code, self._ignore = LabelCode(classes, ignore_index), ignore_index
        self._fingerprints = resuming.InputFingerprints()
        self._earlier: RunRecord | None = None
        void = classes.ids.index(ignore_index) if ignore_index in classes.ids else None
        background = classes.background(result.background)
        self._quality = Quality(classes, background, void, held_out)
        storage = result.identity() | {"keep_maps": sorted(set(result.keep_maps))}
        if result.objects:
            storage["objects"] = {"background": None if background is None else classes.ids[background]}
        identity = as_identity({**identity, **{name: value for name, value in storage.items() if value}})
        colors = ["#" + bytes(color).hex() for color in classes.palette]
        self._run = RunRecord.model_validate(
            {
                "status": "running",
                "inspection": inspection.name,
                "subject": inspection.subject,
                "own_maps": inspection.own_maps,
                "identity": identity,
                "classes": [
                    {"id": id, "name": name, "color": color}
                    for id, name, color in zip(classes.ids, classes.names, colors, strict=True)
                ],
                "void": self._code.void,
                "void_class": None if void is None else ignore_index,
                "background": None if background is None else classes.ids[background],
                "style": {"map": "confidence", "colormap": result.colormap},
                "redraw": result.limits == "auto",
                "code": code,
                "device": device,
                "settings": options.to_json(),
                "resume_with": _resumable(options),
                "marks_key": hashlib.sha256(json.dumps(identity, sort_keys=True).encode()).hexdigest()[:16],
                "written": dict.fromkeys(SUMMARIES),
            }
        )
        self._computed = maps
        self._take_maps(maps)

    @contextmanager
    def checked(self, items: Sequence[Item]) -> Iterator[None]:
        """Hold the folder, and refuse if a run of these items would lose anything. It changes nothing."""
        folder = self._folder
        resuming.refuse_foreign(folder, self._options.overwrite)
        resuming.refuse_taken(folder, self._run.identity)
        resuming.refuse_inputs_inside(folder, (path for item in items for path in item.paths))
        with folder.locked():
            self._earlier = None if self._options.overwrite else resuming.earlier_run(folder)
            if self._earlier and resuming.has_new_answers(self._earlier, self._run):
                resuming.check_taught_again(folder, self._earlier, self._run, items)
                self._check_replaced(self._earlier, items)
                self._earlier = None
            if self._earlier:
                self._go_on_from(self._earlier)
                self._check_replaced(self._earlier, self.pending(items))
            yield

    @property
    def resumes(self) -> bool:
        """Whether it keeps the folder's results. Only inside `checked`."""
        return self._earlier is not None

    def start(self) -> None:
        """Remove what is out of date, and record the run. Only inside `checked`."""
        resuming.clear(self._folder, keep_done=self._earlier is not None)
        self._folder.write_run(self._run)
        # Workers inherit these, and would each take a fifth of a second to make them.
        color_table(self._run.style.colormap)
        ImageRecord.model_rebuild()

    def pending(self, items: Sequence[Item]) -> list[Item]:
        stale = set(self._run.stale)
        return [item for item in items if item.name in stale or not self._done(item)]

    def image(self, item: Item, source: ImageSource) -> ImageWriter:
        # Taken now, so that an input which changes meanwhile is done again next time.
        inputs = self._fingerprints.of(item)
        if inputs is None:
            raise InputError(f"one of the files of {item.image} went missing, or cannot be read")
        destination = Destination(
            self._folder, self._run, self._code, self._options, self._inspection, self._order
        )
        return ImageWriter(destination, item, inputs, source)

    def finish(
        self,
        items: Sequence[Item],
        *,
        failed: Sequence[Failure] = (),
        warnings: Mapping[str, None] | None = None,
        sampling: dict[str, Any] | None = None,
        processes: int = 1,
    ) -> None:
        """Sum up those of the items that are done. `warnings` are the run's, and may still grow."""
        folder, run = self._folder, self._run
        names, input_warnings = self._settle(items, len(failed))
        metrics = self._pooled_metrics(names)
        stale: list[str] = []
        if run.redraw:
            redrawn = redraw(Results(folder.root), run)
            run, stale = redrawn.run, redrawn.stale
        draw_color_bars(folder, run)

        estimate = self._quality.estimate_folder(map(self._scored_record, names))
        records = self._inspection.scored(lambda: map(self._scored_record, names))
        slides = write_tables(
            folder,
            map(self._with_quality, records),
            self._code.classes,
            unfamiliar_first=self._quality.estimator is not None,
        )
        if run.counts_objects:
            write_object_tables(folder, run)
            metrics = metrics and {**metrics, "objects": object_metrics(folder, run)}
        if metrics is not None:
            write_json(folder.root / "metrics.json", {**metrics, **self._quality.metrics()})
        if estimate:
            write_json(folder.root / "estimate.json", estimate)

        done = set(names)
        rates = overlay_rates(item for item in items if item.name in done)
        videos = write_overlay_videos(folder, rates, names)

        earlier_slides = {name: content for name, content in run.written.items() if name not in SUMMARIES}
        summaries = [folder.root / name for name in SUMMARIES]
        run = run.replace(
            status="finished",
            images=len(names),
            failed=list(failed),
            warnings=_first_of(list({**(warnings or {}), **input_warnings})),
            redraw=False,
            resume_with={},
            stale=stale,
            versions=_versions(),
            checkpoint_sha256=run.identity.get("checkpoint"),
            sampling=sampling,
            processes=processes,
            videos=rates,
            written=earlier_slides | folder.fingerprints([*summaries, *slides, *videos]),
        )
        folder.write_run(run)
        if self._requirements:
            checked = check_requirements(self._requirements, Results(folder.root), len(items), warnings or {})
            folder.write_run(run.replace(requirements=checked))
        folder.tidy()
        write_page(folder.root, self._inspection)

    def _take_maps(self, computed: Sequence[str], *, has_doubt: bool = True) -> None:
        """Decide what is stored, what is shown, and what gives the order.

        Args:
            has_doubt: Whether every input has the sums that soft Dice needs.
        """
        kept = [name for name in computed if name in (self._options.keep_maps or computed)]
        estimator = self._quality.estimator
        prefers_dice = estimator is not None and estimator.prefers_dice()
        by_soft_dice = has_doubt and estimator is None and self._run.background is not None
        if self._options.rank_by == BY_SOFT_DICE and not by_soft_dice:
            raise InputError(f"{BY_SOFT_DICE} needs {self._lacking_for_soft_dice()}")
        rank_by = self._options.rank_by or (BY_SOFT_DICE if by_soft_dice else None)
        self._order = self._inspection.order(rank_by, computed, prefers_dice=prefers_dice)
        run = self._run.replace(maps=list(self._inspection.own_maps) or kept, ranked_by=self._order.images)
        self._run = with_style(run, self._options, self._earlier)

    def _lacking_for_soft_dice(self) -> str:
        if self._run.background is None:
            return "a background class; name it with --background"
        if self._quality.estimator:
            return f"a run with no calibration; with one, give --rank-by {BY_DICE}"
        return "sums that this folder is too old to have; add --overwrite"

    def _go_on_from(self, earlier: RunRecord) -> None:
        resuming.check_same_run(self._folder, earlier, self._run)

        def records() -> Iterator[ImageRecord]:
            return filter(None, map(self._folder.read_record, self._folder.names(done=True)))

        computed = self._computed or next((record.columns.maps for record in records()), [])
        self._take_maps(computed, has_doubt=all(record.sums.doubt for record in records()))
        self._run = with_style(self._run, self._options, earlier)
        warn_of_other_device(self._folder.root, earlier.device, self._run.device or "cpu")
        restyled = earlier.redraw or bool(earlier.stale) or earlier.style != self._run.style
        self._run = self._run.replace(
            redraw=self._run.redraw or restyled,
            stale=earlier.stale,
            marks_key=earlier.marks_key,
            written=dict.fromkeys(earlier.written) | self._run.written,
        )

    def _check_replaced(self, earlier: RunRecord, redone: Sequence[Item]) -> None:
        """Refuse to replace the results of other pictures, or a file that was changed since we wrote it."""
        folder = self._folder
        resuming.check_unchanged(folder, earlier.written)
        replaced = {record.name: record for record in resuming.stateless_records(folder, earlier)}
        for item in redone:
            record = replaced.get(item.name) or folder.read_record(item.name)
            # An input that is out of reach fails, and keeps its results.
            if record and (now := self._fingerprints.of(item, record.inputs)):
                resuming.check_same_picture(folder, record, item, now)
                replaced[item.name] = record
        for record in replaced.values():
            resuming.check_unchanged(folder, record.outputs)
        # After a redrawing that was cut off, an overlay may be newer than its record.
        if not earlier.redraw:
            redrawn = map(folder.read_record, folder.names(done=True) if self._run.redraw else ())
            for each in (*replaced.values(), *filter(None, redrawn)):
                resuming.check_overlay_unchanged(folder, each)

    def _done(self, item: Item) -> tuple[ImageRecord, Inputs] | None:
        """Its record and its files now, if its results are all there and were made from what those hold."""
        record = self._folder.read_record(item.name)
        if record is None or record.inputs is None:
            return None
        now = self._fingerprints.of(item, record.inputs)
        if now is None or not record.inputs.same_as(now):
            return None
        can_be_ranked = self._order.regions in (record.regions_by, *record.maps)
        if can_be_ranked and resuming.files_exist(self._folder, record, folders_for(self._run.identity)):
            return record, now
        return None

    def _settle(self, items: Sequence[Item], failed: int) -> tuple[list[str], dict[str, None]]:
        """Bring the records of the finished items up to date, and return their names and their warnings."""
        folder, results = self._folder, Results(self._folder.root)
        names, incomplete, warnings = [], [], dict[str, None]()
        for item in items:
            if done := self._done(item):
                record, inputs = done
                updated = self._up_to_date(results, record.replace(file=str(item.image), inputs=inputs))
                if updated != record:
                    folder.update_record(updated)
                names.append(item.name)
                warnings.update(dict.fromkeys(record.warnings))
                if record.incomplete:
                    incomplete.append(item.name)
            elif self._fingerprints.of(item):
                self._remove_outdated(item.name)
        if incomplete:
            warn(
                LeftOut(
                    f"some pixels have no prediction in {counted(len(incomplete), 'image')}, such as "
                    f"{incomplete[0]}"
                )
            )
        if (changed := len(items) - len(names) - failed) > 0:
            warn(f"{counted(changed, 'image')} changed or went missing during the run; run it again")
        if others := sorted({*folder.names(done=True)} - {*names}):
            warn(
                f"{folder.root} also holds earlier results of {counted(len(others), 'image')} outside "
                f"this run or out of its reach (such as {others[0]}); the tables and the report leave them "
                "out, and --overwrite removes them"
            )
        return names, warnings

    def _pooled_metrics(self, names: Sequence[str]) -> dict[str, Any] | None:
        """Merged from the stored states in the names' order, so it is the same whoever did each image."""
        suite = MetricSuite(len(self._code.classes))
        for name in names:
            if state := self._folder.read_metric_state(name):
                suite.add_state(state)
        if not suite.images:
            return None
        metrics = suite.compute(self._code.classes, self._ignore)
        return metrics if self._run.maps else metrics | _WITHOUT_PROBABILITIES

    def _remove_outdated(self, name: str) -> None:
        """Unless one of its files was changed while the run went on."""
        record = self._folder.read_record(name)
        if not (record and resuming.changed_files(self._folder, record.outputs)):
            self._folder.remove(name, self._run.own_maps)

    def _up_to_date(self, results: Results, record: ImageRecord) -> ImageRecord:
        record = resuming.with_contents(self._folder, record)
        if not record.sums.pixels:
            with results.open_labels(record) as labels:
                found = counted_sums(labels, self._code)
            sums = record.sums.replace(unit=found.unit, pixels=found.pixels, area=found.area)
            record = record.replace(sums=sums)
        map = self._order.regions
        if record.regions_by == map:
            return record
        # A volume goes on showing the same slices.
        search = RegionSearch(map, self._run.map_kind(map), region_limit(format_of(record.kind)))
        return with_new_regions(results, record, search)

    def _scored_record(self, name: str) -> ImageRecord:
        record = self._folder.read_record(name)
        if record is None:
            raise InputError(f"{self._folder.state(name)} was damaged during the run; run it again")
        return self._with_score(record, self._order.regions)

    def _with_quality(self, record: ImageRecord) -> tuple[ImageRecord, list[dict[str, Any]]]:
        """The record with its estimated and measured figures, and its rows of areas.csv."""
        figures, area_rows = self._quality.add(record)
        sums = record.sums.replace(present=self._quality.present(record))
        record = record.replace(columns=record.columns.updated(figures), sums=sums)
        if self._order.images != self._order.regions:
            record = self._with_score(record, self._order.images)
        # Estimates that are not fit to be shown still give the order.
        record = record.replace(columns=record.columns.updated(self._quality.shown(figures)))
        return record, [self._quality.shown(row) for row in area_rows]

    def _with_score(self, record: ImageRecord, ranked_by: str) -> ImageRecord:
        score = score_of(record.columns, ranked_by, self._run.map_kind(self._order.regions))
        return record.replace(columns=record.columns.updated({"score": score}))


def _resumable(options: Options) -> dict[str, Any]:
    """As JSON, the options that a resumed run may take over. An object such as a network cannot be stored."""

    def is_plain(value: object) -> bool:
        if isinstance(value, tuple):
            return all(map(is_plain, value))
        return value is None or isinstance(value, str | int | float | Path)

    names = {name for name, value in options if is_plain(value)} - _NEVER_RESUMED
    return {name: value for name, value in options.to_json().items() if name in names}


def _first_of(warnings: list[str]) -> list[str]:
    rest = len(warnings) - _MOST_WARNINGS
    return [*warnings[:_MOST_WARNINGS], f"and {counted(rest, 'more warning')}"] if rest > 0 else warnings


def _versions() -> dict[str, str]:
    versions = {"seg-uncertainty": __version__, "python": platform.python_version()}
    return versions | {name: str(sys.modules[name].__version__) for name in _LIBRARIES if name in sys.modules}
