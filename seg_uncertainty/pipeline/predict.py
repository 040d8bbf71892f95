"""`predict` and `evaluate`: images in, a result folder out. With masks, the results are also scored."""

import io
from contextlib import nullcontext, redirect_stderr

from seg_uncertainty.core.classes import ClassTable
from seg_uncertainty.core.console import note
from seg_uncertainty.core.errors import InputError, RequirementError, recording_warnings
from seg_uncertainty.core.maps import BY_DICE, map_named
from seg_uncertainty.core.options.run import PredictOptions
from seg_uncertainty.data.pairing import find_items
from seg_uncertainty.inference.predictor import Description
from seg_uncertainty.pipeline.inspection import Inspection
from seg_uncertainty.pipeline.mapping import FolderJob, as_resumed, check_none_failed, map_folder
from seg_uncertainty.pipeline.pipeline import Pipeline
from seg_uncertainty.pipeline.ranks import join_ranks
from seg_uncertainty.pipeline.self_teaching import SelfTeaching
from seg_uncertainty.report.gate import print_requirements
from seg_uncertainty.results.reader import Results


def predict_folder(options: PredictOptions) -> Results:
    """Under torchrun only the first process reports the files that failed, and the requirements."""
    with join_ranks() as ranks, recording_warnings({}) as warnings:
        options = as_resumed(options)
        items = find_items(options) if ranks.first else []
        with nullcontext() if ranks.first else redirect_stderr(io.StringIO()):
            pipeline = Pipeline(options, ranks.device(options.device), None, options.calibration)
        if not pipeline.calibration:
            options.check_uncalibrated()
        elif options.answers:
            raise InputError(
                "--answers and a calibration each give error_probability; leave out one of the two"
            )
        items = pipeline.inputs(items)
        items, decoder = ranks.from_first((items, pipeline.decide_masks(items)))
        description = pipeline.try_out(items)
        # A calibration's own second opinion has learnt from masks, and is the better one.
        is_self_taught = options.second_opinion and not pipeline.opinion_models
        teaching = SelfTeaching(options, pipeline) if is_self_taught else None
        if description:
            if teaching:
                description = description.with_maps(*teaching.maps)
            options, description = _with_maps(options, description, pipeline)
        _check_figures(options, pipeline, (decoder or pipeline.source).classes)
        job = FolderJob(
            options, pipeline, items, decoder, description, Inspection(), warnings, ranks, teaching
        )
        results = map_folder(job)
    if not ranks.first:
        return results
    unmet = []
    for name, own in (results.by_class or {"": results}).items():
        missed = print_requirements(own.run_record.requirements, of=name)
        unmet += [f"{requirement} for {name}" if name else str(requirement) for requirement in missed]
    check_none_failed(results, len(items), options.out)
    if unmet:
        raise RequirementError(f"the results in {options.out} do not meet {' or '.join(unmet)}")
    return results


def _with_maps(
    options: PredictOptions, description: Description, pipeline: Pipeline
) -> tuple[PredictOptions, Description]:
    """Refuse a map that the run does not give, and leave out those that say nothing."""
    telling = description.maps
    if pipeline.source.labels_only:
        telling = tuple(name for name in telling if name not in ("entropy", "confidence"))
    if not telling:
        description = description._replace(maps=())
    for name in filter(None, (*description.maps, options.map, options.rank_map, *options.keep_maps)):
        map_named(name, description.maps)
    if pipeline.source.labels_only and not options.keep_maps:
        options = options.replace(keep_maps=telling)
    return options, description


def _check_figures(options: PredictOptions, pipeline: Pipeline, classes: ClassTable) -> None:
    """Refuse, before any sampling, a requirement or an order that needs a figure which the run lacks."""
    needs_background = any(each.figure == "foreground_dice" for each in options.requirements)
    if options.background and len(classes.problems) > 1:
        raise InputError("--background cannot be used with overlapping classes, since each has its own")
    if needs_background and classes.problems[0].classes.background(options.background) is None:
        raise InputError("--require foreground_dice needs a background class; name it with --background")
    if any(calibration and not calibration.held_out for calibration in pipeline.calibrations):
        if options.require and not options.has_masks:
            raise InputError(f"{options.calibration} gives no estimate for --require; calibrate again")
        if options.rank_by == BY_DICE:
            raise InputError(f"{options.calibration} gives no {BY_DICE}; calibrate again")
        note("this calibration holds no estimates of Dice, IoU and areas; calibrating again brings them")
