"""`predict` and `evaluate`: images in, a result folder out. With masks, the results are also scored."""

import io
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, closing, nullcontext, redirect_stderr
from functools import partial
from pathlib import Path

from seg_uncertainty.calibration.calibration import Calibration
from seg_uncertainty.calibration.held_out import HeldOut
from seg_uncertainty.core.console import counted, note
from seg_uncertainty.core.errors import FilesFailedError, InputError, RequirementError, recording_warnings
from seg_uncertainty.core.maps import BY_DICE, map_named
from seg_uncertainty.core.options.run import PredictOptions
from seg_uncertainty.core.prediction import Block
from seg_uncertainty.data.formats.sidecars import warn_of_lost_position
from seg_uncertainty.data.formats.source import held_whole
from seg_uncertainty.data.inputs import OpenItem
from seg_uncertainty.data.items import Item
from seg_uncertainty.data.masks import MaskDecoder
from seg_uncertainty.data.pairing import find_items
from seg_uncertainty.inference.loop import share_blocks
from seg_uncertainty.pipeline.pipeline import Pipeline
from seg_uncertainty.pipeline.progress import Progress
from seg_uncertainty.pipeline.ranks import Ranks, join_ranks
from seg_uncertainty.report.by_class import print_index, write_index
from seg_uncertainty.report.gate import print_requirements
from seg_uncertainty.report.page import write_report
from seg_uncertainty.report.summary import print_summary
from seg_uncertainty.results.background import Background
from seg_uncertainty.results.by_class import class_folders, list_classes
from seg_uncertainty.results.reader import Results, open_results
from seg_uncertainty.results.run import ResultRun, provenance

# A GPU samples an image in less time than one thread takes to compress its maps.
_WRITER_THREADS = {"cpu": 1, "cuda": 4}


def predict_folder(settings: PredictOptions, *, kind: type[Pipeline] = Pipeline) -> Results:
    """Do the images that the result folder lacks.

    Under torchrun every process samples and writes its share. The first also decides what
    there is to do, holds the folder's lock, and sums up; so only it reports the files that failed.
    """
    with (
        join_ranks() as ranks,
        recording_warnings({}) as warnings,
        ExitStack() as lock,
    ):
        items = find_items(settings) if ranks.first else []
        with nullcontext() if ranks.first else redirect_stderr(io.StringIO()):
            pipeline = kind(settings, ranks.device(settings.device), None, settings.calibration)
        if not pipeline.calibration:
            settings.check_uncalibrated()
        items = pipeline.inputs(items)
        items, decoder = ranks.from_first((items, pipeline.decide_masks(items)))
        if description := pipeline.try_out(items):
            for name in filter(None, (*description.maps, settings.rank_map, *settings.keep_maps)):
                map_named(name, description.maps)
            if pipeline.source.labels_only and not settings.keep_maps:
                told = tuple(name for name in description.maps if name not in ("entropy", "confidence"))
                settings = settings.replace(keep_maps=told)
            settings = settings.among(settings.keep_maps or description.maps)
        classes = pipeline.source.classes
        folders = class_folders(settings.out, classes) if classes.multilabel else {"": settings.out}
        runs = _result_runs(settings, folders.values(), pipeline, decoder, ranks)
        if ranks.first:
            if classes.multilabel:
                list_classes(settings.out, classes, settings.overwrite)
            for run in runs:
                lock.enter_context(run.running(items))
                (settings.out / "report.html").unlink(missing_ok=True)
        try:
            pending = ranks.from_first(_pending(items, runs) if ranks.first else None)
            if not (settings.out / "run.json").exists():
                raise InputError(f"process {ranks.index} cannot see {settings.out}; all nodes must share it")
            shares = ranks.gather(_map_images(ranks.share(pending), pipeline, decoder, runs, ranks))
            if not ranks.first:
                return open_results(settings.out)
            failed = {name: reason for share in shares for name, reason in share.items()}
            record = provenance(settings) | {
                "checkpoint_sha256": pipeline.identity.get("checkpoint"),
                "sampling": description and pipeline.source.predictor.record(),
                "processes": ranks.count,
            }
            faults = [{"file": str(i.image), "error": failed[i.name]} for i in items if i.name in failed]
            for run, folder in zip(runs, folders.values(), strict=True):
                metrics = run.pooled_metrics(items)
                run.finish(items, metrics=metrics, record=record, failed=faults, warnings=warnings)
                write_report(Results(folder))
            if (results := open_results(settings.out)).by_class:
                write_index(results)
        except BaseException as error:
            again = "again without --overwrite" if settings.overwrite else "again"
            error.add_note(f"finished images are kept in {settings.out}: run the command {again} to resume")
            raise
    (print_index if results.by_class else print_summary)(results, settings.out)
    check = partial(print_requirements, settings.requirements, masks=settings.has_masks)
    unmet = [
        f"{requirement}{name and f' for {name}'}"
        for name, own in (results.by_class or {"": results}).items()
        for requirement in check(own, len(items), warnings, of=name)
    ]
    if failed:
        share = f"{len(failed):,} of {counted(len(items), 'image')}"
        raise FilesFailedError(f"{share} failed; {settings.out / 'run.json'} lists them")
    if unmet:
        raise RequirementError(f"the results in {settings.out} do not meet {' or '.join(unmet)}")
    return results


def _result_runs(
    settings: PredictOptions,
    folders: Iterable[Path],
    pipeline: Pipeline,
    decoder: MaskDecoder | None,
    ranks: Ranks,
) -> list[ResultRun]:
    """One for each of the predictor's parts."""
    identity = pipeline.identity | {"masks": decoder and decoder.to_json()}
    for other in ranks.gather(identity):
        if differing := [name for name in identity if other[name] != identity[name]]:
            raise InputError(f"the processes differ in {', '.join(differing)}; give all the same command")
    labels = decoder or pipeline.source
    background = labels.classes.part(0).background(settings.background)
    if background is None and any(each.figure == "foreground_dice" for each in settings.requirements):
        raise InputError("--require foreground_dice needs a background class; name it with --background")
    return [
        ResultRun(
            folder,
            identity=identity | ({"output_index": index} if labels.classes.multilabel else {}),
            classes=labels.classes.part(index),
            ignore_index=None if labels.classes.multilabel else labels.ignore,
            overwrite=settings.overwrite,
            style=settings,
            storage=settings,
            device=pipeline.runs_on.type,
            code=pipeline.source.code,
            background=background,
            held_out=_held_out(settings, calibration),
        )
        for index, (folder, calibration) in enumerate(zip(folders, pipeline.calibrations, strict=True))
    ]


def _pending(items: Sequence[Item], runs: Sequence[ResultRun]) -> list[Item]:
    names = {item.name for run in runs for item in run.pending(items)}
    if len(names) < len(items):
        note(f"resuming: {len(items) - len(names):,} of {counted(len(items), 'image')} already done")
    return [item for item in items if item.name in names]


def _held_out(settings: PredictOptions, calibration: Calibration | None) -> HeldOut | None:
    if calibration and not calibration.held_out:
        if settings.require and not settings.has_masks:
            raise InputError(f"{settings.calibration} gives no estimate for --require; calibrate again")
        if settings.rank_by == BY_DICE:
            raise InputError(f"{settings.calibration} gives no {BY_DICE}; calibrate again")
        note("this calibration holds no estimates of Dice, IoU and areas; calibrating again brings them")
    return calibration.held_out if calibration else None


def _map_images(
    items: Sequence[Item],
    pipeline: Pipeline,
    decoder: MaskDecoder | None,
    runs: Sequence[ResultRun],
    ranks: Ranks,
) -> dict[str, str]:
    """Sample in this thread while others read the next images and write the last. Returns the failures."""

    def write(image: OpenItem, blocks: Iterator[Block]) -> None:
        in_memory = partial(held_whole, image.item.image, unless=image.source.windowed)
        with in_memory():
            writers = [run.image(image.item, image.source) for run in runs]
        for writer in writers:
            writer.warnings = image.warnings
        with (
            background.steps(image.item, last=(*(each.close for each in writers), image.close)) as later,
            recording_warnings(image.warnings),
        ):
            warn_of_lost_position(image.source)
            takers = [
                writer.writing(calibration, lambda step: later(in_memory()(step)), image.seen)
                for writer, calibration in zip(writers, pipeline.calibrations, strict=True)
            ]
            share_blocks(blocks, takers)

    label = "sampling" if ranks.count == 1 else f"sampling (process 0 of {ranks.count})"
    with (
        closing(Progress(label, len(items), shown=ranks.first)) as progress,
        closing(Background(_WRITER_THREADS[pipeline.device.type], progress.guard)) as background,
    ):
        pipeline.run(items, decoder, write, progress, single_pass=decoder is not None)
        background.wait()
    return progress.failed
