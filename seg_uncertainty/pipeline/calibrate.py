"""`calibrate`: held-out images and their masks in, one calibration file out."""

import shlex
from collections.abc import Iterator
from contextlib import closing
from dataclasses import replace

from seg_uncertainty.calibration.calibration import AnyCalibration, Calibration, check_destination, combine
from seg_uncertainty.calibration.estimates import Estimator
from seg_uncertainty.calibration.fitting import CalibrationFitter, check_risk
from seg_uncertainty.core.binding import Binding
from seg_uncertainty.core.classes import Problem
from seg_uncertainty.core.console import counted, note, say, waiting
from seg_uncertainty.core.errors import FilesFailedError, InputError
from seg_uncertainty.core.hardware import resolve_device
from seg_uncertainty.core.options.base import flag_of
from seg_uncertainty.core.options.run import CalibrateOptions
from seg_uncertainty.core.options.sources import OverlapOptions
from seg_uncertainty.core.prediction import Block
from seg_uncertainty.data.content import are_among, content_ids
from seg_uncertainty.data.inputs import OpenItem
from seg_uncertainty.data.items import Item
from seg_uncertainty.data.pairing import find_items
from seg_uncertainty.inference.overlapping import share_blocks
from seg_uncertainty.pipeline.objects import ObjectFitter
from seg_uncertainty.pipeline.pipeline import Pipeline
from seg_uncertainty.pipeline.progress import Progress
from seg_uncertainty.pipeline.second_opinion import OpinionFit


def calibrate_folder(options: CalibrateOptions) -> AnyCalibration:
    items = find_items(options)
    check_risk(options.risk, len(items))
    check_destination(options.out)
    pipeline = Pipeline(options, resolve_device(options.device))
    items = _held_out(pipeline.inputs(items), pipeline.source.trained_on, options)
    decoder, problems = pipeline.decide_masks(items), pipeline.problems
    fitters = [CalibrationFitter(options.risk, options.seed) for _ in problems]
    object_fitters = [
        ObjectFitter(fitter, len(problem.classes), options.out.parent)
        for fitter, problem in zip(fitters, problems, strict=True)
    ]
    pipeline.try_out(items)

    def add(image: OpenItem, blocks: Iterator[Block]) -> None:
        with closing(image):
            share_blocks(blocks, [each.adding(image) for each in object_fitters])

    second = OpinionFit(options, pipeline, items, decoder) if options.second_opinion and decoder else None
    with closing(Progress("sampling", len(items))) as progress:
        if second is None:
            pipeline.run(items, decoder, add, progress, as_stored=False)
        else:
            for models, fold in second.folds():
                pipeline.opinion_models = models
                pipeline.run(fold, decoder, add, progress, as_stored=False)
    used = len(items) - len(progress.failed)
    if not used:
        raise InputError(f"no image in {options.images} could be used, so nothing was written")
    with waiting("fitting the calibration"):
        by_class = _fitted(fitters, pipeline.binding(), second)
        by_class = [objects.added_to(each) for objects, each in zip(object_fitters, by_class, strict=True)]
    if second:
        fitted_on = content_ids([*items, *second.reference_items])
        by_class = [replace(each, fitted_on=fitted_on) for each in by_class]
    calibration = combine(by_class)
    calibration.save(options.out)
    sets = "" if options.risk is None else f", with label sets at a risk of {options.risk:g}"
    found = ", ".join(
        problem.about(f"{each.temperature:.3f}") for each, problem in zip(by_class, problems, strict=True)
    )
    say(f"Calibrated on {counted(used, 'image')}{sets}")
    say(f"The confidence is corrected with a temperature of {found} (above 1 lowers it, below 1 raises it)")
    distinct = max(fitter.distinct for fitter in fitters)
    if any(fitter.copies for fitter in fitters):
        say(f"Some are near copies of others, so they count as {counted(distinct, 'image')}")
    for each, problem in zip(by_class, problems, strict=True):
        if each.held_out and (reason := Estimator(each.held_out).reason_to_distrust()):
            say(f"It will give {problem.about('no estimates of quality')}, because {reason}")
    if second:
        for fitter, each, problem in zip(fitters, by_class, problems, strict=True):
            say(_verdict(problem, *fitter.comparison, kept=each.second_opinion is not None))
    if saved := pipeline.source.saved:
        folders = counted(len(saved.items[0].saved), "folder")
        say(
            "Saved outputs do not show which network made them, so later runs check only that there are "
            f"{len(saved.classes)} classes and {folders}"
        )
    same = "saved outputs of the same network" if saved else "the same network"
    say(
        f"To use it, run predict or evaluate with {same}, and these flags: "
        f"{_bound_flags(options, pipeline.source.sampled)}"
    )
    if progress.failed:
        failed = f"{len(progress.failed):,} of {counted(len(items), 'image')} failed"
        raise FilesFailedError(f"{failed} and were left out of {options.out}")
    return calibration


def _fitted(
    fitters: list[CalibrationFitter], binding: Binding, second: OpinionFit | None
) -> list[Calibration]:
    """Overlapping classes give the same maps, so a second opinion that helps one is kept for all."""
    if second is None:
        return [fitter.finish(binding) for fitter in fitters]
    pairs = list(zip(fitters, second.opinions, strict=True))
    fitted = [fitter.finish(binding, opinion, second.novelties) for fitter, opinion in pairs]
    if any(each.second_opinion for each in fitted):
        for index, (fitter, opinion) in enumerate(pairs):
            if not fitted[index].second_opinion:
                fitted[index] = fitter.finish(binding, opinion, second.novelties, keep=True)
    return fitted


def _held_out(items: list[Item], trained_on: frozenset[str], options: CalibrateOptions) -> list[Item]:
    """Those that did not train the network. On the others it errs less than it will on new images."""
    if not trained_on:
        return items
    copies = are_among(items, trained_on)
    held_out = [item for item, is_copy in zip(items, copies, strict=True) if not is_copy]
    if not held_out:
        raise InputError(
            f"the network was trained on every image in {options.images}, and errs less on those than on "
            "new ones; give --images and --masks that were kept out of training"
        )
    if len(held_out) < len(items):
        note(
            f"left out, since the network was trained on them: {counted(len(items) - len(held_out), 'image')}"
        )
        check_risk(options.risk, len(held_out))
    return held_out


def _verdict(problem: Problem, alone: float | None, together: float | None, *, kept: bool) -> str:
    subject = problem.about("The second opinion")
    if alone is None or together is None:
        return f"{subject} is kept, untested: that takes two images, and some errors"
    outcome = "is kept" if kept else "does not help, and is left out"
    if kept and together > alone:
        outcome = "helps, and is kept"
    return f"{subject} {outcome}: held-out AP {together:.3f} with it, and {alone:.3f} without"


def _bound_flags(options: CalibrateOptions, sampled: bool) -> str:
    """The flags without which the calibration would be refused, ready to paste into a shell."""
    words = ["--calibration", str(options.out)]
    words += map(flag_of, filter(options.changed, OverlapOptions.model_fields))
    if sampled:
        words += ["--one-pass"] if options.one_pass else ["--samples", str(options.samples)]
    if options.probabilities or options.labels:
        words += ["--probabilities", "DIR"] * len(options.probabilities) or ["--labels", "DIR"]
        if options.changed("output"):
            words += ["--output", options.output]
        if options.changed("axes"):
            words += ["--axes", options.axes]
    if options.changed("draws"):
        words += ["--draws", options.draws]
    if options.flips != "none":
        words += ["--flips", options.flips]
    return shlex.join(words)
