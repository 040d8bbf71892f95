"""`predict` and `evaluate`: images in, a result folder out. With masks, the results are also scored."""

import io
import json
import platform
import sys
from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing, nullcontext, redirect_stderr
from dataclasses import asdict
from typing import Any

from seg_uncertainty.calibration.calibration import ImageSummary, image_score
from seg_uncertainty.core.console import ExitStatus, counted, note
from seg_uncertainty.core.errors import InputError
from seg_uncertainty.core.prediction import maps_of
from seg_uncertainty.core.settings.run import EvaluateSettings, PredictSettings
from seg_uncertainty.core.version import __version__
from seg_uncertainty.data.inputs import OpenItem, read_ahead
from seg_uncertainty.data.masks import MaskDecoder, decide_masks
from seg_uncertainty.data.pairing import Item, find_items
from seg_uncertainty.metrics.suite import MetricSuite
from seg_uncertainty.report.summary import print_summary
from seg_uncertainty.results.background import Writers
from seg_uncertainty.results.redraw import check_map
from seg_uncertainty.results.run import ResultRun
from seg_uncertainty.workflows.progress import Progress
from seg_uncertainty.workflows.ranks import Ranks, join_ranks
from seg_uncertainty.workflows.segmenter import Segmenter

# A GPU samples an image in less time than one thread takes to compress its maps.
_WRITER_THREADS = {"cpu": 1, "cuda": 4}
_LIBRARIES = ("torch", "torchvision", "segmentation_models_pytorch", "numpy", "numba")


def predict(settings: PredictSettings) -> int:
    """Do the images that the result folder lacks, and return the exit status.

    Under torchrun every process samples and writes its share. The first also decides what there is to do,
    holds the folder's lock, and sums up; so it alone prints the summary and has failed files in its status.
    """
    with join_ranks() as ranks, ExitStack() as claim:
        items = find_items(settings) if ranks.first else []
        with nullcontext() if ranks.first else redirect_stderr(io.StringIO()):
            segmenter = Segmenter(settings, ranks.device(settings.device))
        items, decoder = ranks.from_first((items, _decide_masks(settings, items, segmenter)))
        rehearsed = segmenter.rehearse(items)
        # Whether these two exist depends on the network and the calibration, not only on the flags.
        if settings.map in ("aleatoric", "set_size") and (maps := segmenter.maps(items)):
            check_map(settings.map, maps)
        run = _result_run(settings, segmenter, decoder, ranks)
        if ranks.first:
            claim.enter_context(run.claimed(items))
        try:
            pending = ranks.from_first(_pending(run, items) if ranks.first else None)
            if not (settings.out / "run.json").exists():
                raise InputError(f"process {ranks.index} cannot see {settings.out}; all nodes must share it")
            shares = ranks.gather(_map_images(ranks.share(pending), segmenter, decoder, run, ranks))
            if not ranks.first:
                return ExitStatus.DONE
            failed = {name: reason for share in shares for name, reason in share.items()}
            done = [item for item in items if item.name not in failed]
            metrics = _pooled_metrics(run, done, decoder) if decoder and done else None
            run.finish(
                items,
                metrics=metrics,
                record=_record(settings, segmenter, rehearsed, ranks),
                failed=[{"file": str(i.image), "error": failed[i.name]} for i in items if i.name in failed],
            )
        except BaseException as error:
            again = "again without --overwrite" if settings.overwrite else "again"
            error.add_note(f"finished images are kept in {settings.out}: run the command {again} to resume")
            raise
    print_summary(settings.out, len(done), len(failed), metrics)
    return ExitStatus.FILES_FAILED if failed else ExitStatus.DONE


def _decide_masks(settings: PredictSettings, items: list[Item], segmenter: Segmenter) -> MaskDecoder | None:
    if not (items and isinstance(settings, EvaluateSettings) and settings.masks):
        return None
    decoder = decide_masks(items, settings, segmenter.checkpoint.classes, segmenter.checkpoint.ignore_index)
    note(decoder.description)
    return decoder


def _result_run(
    settings: PredictSettings, segmenter: Segmenter, decoder: MaskDecoder | None, ranks: Ranks
) -> ResultRun:
    checkpoint = segmenter.checkpoint
    classes, ignore = (
        (decoder.classes, decoder.ignore) if decoder else (checkpoint.classes, checkpoint.ignore_index)
    )
    identity = segmenter.identity | {"masks": decoder and decoder.to_json()}
    for other in ranks.gather(identity):
        if differing := [name for name in identity if other[name] != identity[name]]:
            raise InputError(f"the processes differ in {', '.join(differing)}; give all the same command")
    return ResultRun(
        settings.out,
        identity=identity,
        classes=classes,
        ignore_index=ignore,
        overwrite=settings.overwrite,
        style=settings,
    )


def _pending(run: ResultRun, items: list[Item]) -> list[Item]:
    pending = [item for item in items if not run.is_done(item)]
    if len(pending) < len(items):
        note(f"resuming: {len(items) - len(pending):,} of {counted(len(items), 'image')} already done")
    return pending


def _map_images(
    items: Sequence[Item], segmenter: Segmenter, decoder: MaskDecoder | None, run: ResultRun, ranks: Ranks
) -> dict[str, str]:
    """Sample in this thread while others read the next image and write the last. Returns the failures."""
    label = "sampling" if ranks.count == 1 else f"sampling (process 0 of {ranks.count})"
    with (
        closing(Progress(label, len(items), shown=ranks.first)) as progress,
        closing(Writers(run, progress, _WRITER_THREADS[segmenter.predictor.device.type])) as writers,
        closing(read_ahead(items, lambda item: segmenter.open(item, decoder))) as openings,
    ):
        for item, opening in openings:
            progress.start_image()
            with progress.guard(item), writers.image(opening.result()) as send:
                _map_image(opening.result(), segmenter, send, progress)
        writers.wait()
    return progress.failed


def _map_image(opened: OpenItem, segmenter: Segmenter, send: Callable[..., None], progress: Progress) -> None:
    suite = MetricSuite(len(segmenter.checkpoint.classes)) if opened.has_mask else None
    summary = ImageSummary()
    for number, block in enumerate(segmenter.blocks(opened, single_pass=opened.has_mask)):
        prediction, target = block.prediction, opened.target(block)
        if suite is not None and target is not None:
            suite.update(prediction, target, block.single_pass, images=0 if number else 1)
        if segmenter.calibration is not None:
            summary.update(prediction, block.valid)
        maps = {name: values[0].cpu().numpy() for name, values in maps_of(prediction).items()}
        truth = None if target is None else target[0].cpu().numpy()
        send("add", block.window, prediction.labels[0].cpu().numpy(), maps, truth)
        progress.advance(block.window, opened.source.shape)
        if opened.item.name in progress.failed:
            return
        # Otherwise the fields of every class would stay alive while the next tile is sampled.
        del block, prediction
    columns: dict[str, Any] = {}
    if segmenter.calibration is not None:
        columns["image_score"], columns["unfamiliar"] = image_score(segmenter.calibration, summary)
    send("finish", None if suite is None else suite.state(), columns)


def _pooled_metrics(run: ResultRun, done: list[Item], decoder: MaskDecoder) -> dict[str, Any]:
    """Merged from the stored states in the order of the names, so it is the same whoever did each image."""
    suite = MetricSuite(len(decoder.classes))
    for state in run.metric_states(done):
        suite.merge(MetricSuite.from_state(state))
    return suite.compute(decoder.classes, decoder.ignore)


def _record(settings: PredictSettings, segmenter: Segmenter, rehearsed: bool, ranks: Ranks) -> dict[str, Any]:
    plain = json.loads(json.dumps(asdict(settings), default=str))
    versions = {"seg-uncertainty": __version__, "python": platform.python_version()}
    versions |= {name: str(sys.modules[name].__version__) for name in _LIBRARIES if name in sys.modules}
    return {
        "settings": plain,
        "versions": versions,
        "checkpoint_sha256": segmenter.identity["checkpoint"],
        "sampling": segmenter.predictor.record() if rehearsed else None,
        "processes": ranks.count,
    }
