"""`predict` and `evaluate`: images in, a result folder out. With masks, the results are also scored."""

import io
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, nullcontext, redirect_stderr
from dataclasses import replace
from functools import partial

from seg_uncertainty.calibration.calibration import Calibration
from seg_uncertainty.calibration.held_out import HeldOut
from seg_uncertainty.core.console import counted, note
from seg_uncertainty.core.errors import FilesFailedError, InputError, RequirementError, recording_warnings
from seg_uncertainty.core.maps import BY_DICE, map_named
from seg_uncertainty.core.prediction import Block
from seg_uncertainty.core.settings.run import PredictSettings
from seg_uncertainty.core.settings.values import MapName
from seg_uncertainty.data.formats.sidecars import warn_of_lost_position
from seg_uncertainty.data.formats.source import held_whole
from seg_uncertainty.data.inputs import OpenItem
from seg_uncertainty.data.masks import MaskDecoder
from seg_uncertainty.data.pairing import Item, find_items
from seg_uncertainty.inference.predictor import Predictor
from seg_uncertainty.report.gate import print_requirements
from seg_uncertainty.report.page import write_report
from seg_uncertainty.report.summary import print_summary
from seg_uncertainty.results.background import Background
from seg_uncertainty.results.reader import Results
from seg_uncertainty.results.run import ResultRun, provenance
from seg_uncertainty.workflows.pipeline import Pipeline
from seg_uncertainty.workflows.progress import Progress
from seg_uncertainty.workflows.ranks import Ranks, join_ranks

# A GPU samples an image in less time than one thread takes to compress its maps.
_WRITER_THREADS = {"cpu": 1, "cuda": 4}


def predict(settings: PredictSettings, given: Predictor | None = None, *, alone: bool = False) -> None:
    """Do the images that the result folder lacks.

    Under torchrun, unless `alone`, every process samples and writes its share. The first also decides what
    there is to do, holds the folder's lock, and sums up; so only it reports the files that failed.
    """
    with (
        nullcontext(Ranks()) if alone else join_ranks() as ranks,
        recording_warnings({}) as warnings,
        ExitStack() as lock,
    ):
        items = find_items(settings) if ranks.first else []
        with nullcontext() if ranks.first else redirect_stderr(io.StringIO()):
            pipeline = Pipeline(settings, ranks.device(settings.device), given, settings.calibration)
        items = pipeline.inputs(items)
        items, decoder = ranks.from_first((items, pipeline.decide_masks(items)))
        if description := pipeline.try_out(items):
            for name in filter(None, (*description.maps, settings.rank_map, *settings.keep_maps)):
                map_named(name, description.maps)
            if pipeline.source.labels_only and not settings.keep_maps:
                told = tuple(
                    MapName(name) for name in description.maps if name not in ("entropy", "confidence")
                )
                settings = replace(settings, keep_maps=told)
            settings = settings.among(settings.keep_maps or description.maps)
        run = _result_run(settings, pipeline, decoder, ranks)
        if ranks.first:
            lock.enter_context(run.running(items))
        try:
            pending = ranks.from_first(run.pending(items) if ranks.first else None)
            if not (settings.out / "run.json").exists():
                raise InputError(f"process {ranks.index} cannot see {settings.out}; all nodes must share it")
            shares = ranks.gather(_map_images(ranks.share(pending), pipeline, decoder, run, ranks))
            if not ranks.first:
                return
            failed = {name: reason for share in shares for name, reason in share.items()}
            run.finish(
                items,
                metrics=run.pooled_metrics(items),
                record=provenance(settings)
                | {
                    "checkpoint_sha256": pipeline.identity.get("checkpoint"),
                    "sampling": description and pipeline.source.predictor.record(),
                    "processes": ranks.count,
                },
                failed=[{"file": str(i.image), "error": failed[i.name]} for i in items if i.name in failed],
                warnings=warnings,
            )
            write_report(results := Results(settings.out))
        except BaseException as error:
            again = "again without --overwrite" if settings.overwrite else "again"
            error.add_note(f"finished images are kept in {settings.out}: run the command {again} to resume")
            raise
    print_summary(results, settings.out)
    unmet = print_requirements(settings.requirements, results, len(items), warnings, masks=settings.has_masks)
    if failed:
        share = f"{len(failed):,} of {counted(len(items), 'image')}"
        raise FilesFailedError(f"{share} failed; {settings.out / 'run.json'} lists them")
    if unmet:
        raise RequirementError(f"the results in {settings.out} do not meet {' or '.join(map(str, unmet))}")


def _result_run(
    settings: PredictSettings, pipeline: Pipeline, decoder: MaskDecoder | None, ranks: Ranks
) -> ResultRun:
    identity = pipeline.identity | {"masks": decoder and decoder.to_json()}
    for other in ranks.gather(identity):
        if differing := [name for name in identity if other[name] != identity[name]]:
            raise InputError(f"the processes differ in {', '.join(differing)}; give all the same command")
    labels = decoder or pipeline.source
    background = labels.classes.background(settings.background)
    if background is None and any(each.figure == "foreground_dice" for each in settings.requirements):
        raise InputError("--require foreground_dice needs a background class; name it with --background")
    return ResultRun(
        settings.out,
        identity=identity,
        classes=labels.classes,
        ignore_index=labels.ignore,
        overwrite=settings.overwrite,
        style=settings,
        storage=settings,
        device=pipeline.runs_on.type,
        code=pipeline.source.code,
        background=background,
        held_out=_held_out(settings, pipeline.calibration),
    )


def _held_out(settings: PredictSettings, calibration: Calibration | None) -> HeldOut | None:
    if calibration and not calibration._held_out:
        if settings.require and not settings.has_masks:
            raise InputError(
                f"{settings.calibration} gives no estimate for --require, being from release 0.1; "
                "calibrate again"
            )
        if settings.rank_by == BY_DICE:
            raise InputError(
                f"{settings.calibration} gives no {BY_DICE}, being from release 0.1; calibrate again"
            )
        note(
            "this calibration is from release 0.1; calibrating again brings estimates of Dice, IoU and areas"
        )
    return calibration._held_out if calibration else None


def _map_images(
    items: Sequence[Item], pipeline: Pipeline, decoder: MaskDecoder | None, run: ResultRun, ranks: Ranks
) -> dict[str, str]:
    """Sample in this thread while others read the next images and write the last. Returns the failures."""

    def write(image: OpenItem, blocks: Iterator[Block]) -> None:
        in_memory = partial(held_whole, image.item.image, unless=image.source.windowed)
        with in_memory():
            writer = run.image(image.item, image.source)
        writer.warnings |= image.warnings
        with (
            background.steps(image.item, last=(writer.close, image.close)) as later,
            recording_warnings(writer.warnings),
        ):
            warn_of_lost_position(image.source)
            writer.write(blocks, pipeline.calibration, lambda step: later(in_memory()(step)), image.seen)

    label = "sampling" if ranks.count == 1 else f"sampling (process 0 of {ranks.count})"
    with (
        closing(Progress(label, len(items), shown=ranks.first)) as progress,
        closing(Background(_WRITER_THREADS[pipeline.device.type], progress.guard)) as background,
    ):
        pipeline.run(items, decoder, write, progress, single_pass=decoder is not None)
        background.wait()
    return progress.failed
