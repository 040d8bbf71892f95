"""The `adapt` command: `predict` with a second opinion, `train` on its suggestions, and score the result."""

import shlex
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from seg_uncertainty.adaptation.folder import AdaptFolder, AdaptRecord
from seg_uncertainty.adaptation.inputs import AdaptInputs, read_inputs
from seg_uncertainty.adaptation.predictions import NO_ADDED_DROPOUT, ONE_PASS, labels_only, predict_quietly
from seg_uncertainty.adaptation.renewal import Renewal
from seg_uncertainty.adaptation.suggestions import Teacher, training_set
from seg_uncertainty.adaptation.verification import Outcome, on_answers, on_masks
from seg_uncertainty.calibration.calibration import AnyCalibration, as_calibration
from seg_uncertainty.checkpoints.checkpoint import Checkpoint, write_checkpoint
from seg_uncertainty.checkpoints.foreign import weights_file
from seg_uncertainty.checkpoints.hub import on_disk
from seg_uncertainty.checkpoints.networks import load_trained
from seg_uncertainty.checkpoints.original_form import write_in_original_form
from seg_uncertainty.core.console import counted, note, say, without_setup_notes
from seg_uncertainty.core.errors import InputError, RequirementError
from seg_uncertainty.core.hardware import resolve_device
from seg_uncertainty.core.job import as_identity, resumed_options
from seg_uncertainty.core.options.adaptation import AdaptOptions
from seg_uncertainty.core.options.run import EvaluateOptions, PredictOptions
from seg_uncertainty.core.options.training import TrainOptions
from seg_uncertainty.data.answers import write_answers
from seg_uncertainty.data.pairing import find_items
from seg_uncertainty.models.dropout import added_dropout
from seg_uncertainty.pipeline.mapping import check_none_failed
from seg_uncertainty.pipeline.pipeline import Pipeline
from seg_uncertainty.pipeline.sources.onnx import is_finished_model
from seg_uncertainty.results.reader import Results
from seg_uncertainty.training.train import train_network

_SAVE_EVERY = 25
_QUESTIONS = 300


def adapt_network(options: AdaptOptions) -> None:
    folder = AdaptFolder(options.out)
    folder.check_apart_from(_files_read(options), options.images)
    with folder.locked():
        earlier = folder.read_record()
        resumed = None if options.overwrite else earlier
        if resumed is not None:
            options = resumed_options(
                options, resumed.identity, finished=resumed.finished, given=resumed.given
            )
        pipeline = _load(options)
        items = pipeline.inputs(find_items(options))
        pipeline.try_out(items)
        inputs = read_inputs(options, pipeline, items, resumed.identity if resumed else None)
        record = _new_record(options, pipeline, inputs)
        folder.begin(record, earlier, overwrite=options.overwrite)
        try:
            note("step 1 of 3: the second opinion labels the images")
            start, teacher = _start_and_teacher(options, pipeline, inputs, folder)
            note("step 2 of 3: the network learns from the suggestions")
            _train(options, pipeline, inputs, Teacher(teacher), start)
            weights = _write_weights(options, folder)
            note("step 3 of 3: scoring both networks")
            outcome, scored = _score(options, inputs, folder)
        except (KeyboardInterrupt, OSError) as error:
            again = "again without --overwrite" if options.overwrite else "again"
            error.__notes__ = [f"the work so far is kept in {options.out}: run the command {again} to resume"]
            raise
        ending = {
            "finished": True,
            "renewed_batch_norm": start == folder.renewed,
            "weights": weights and weights.relative_to(folder.path).as_posix(),
        }
        folder.write_record(record.model_copy(update=dict(outcome) | ending))
    _report(outcome, folder, weights)
    for results in (teacher, *scored):
        check_none_failed(results, len(results.images) + len(results.run_record.failed), results.path)


def _files_read(options: AdaptOptions) -> Iterator[Path]:
    yield from (value for name, value in options if isinstance(value, Path) and name != "out")
    yield from (weights_file(on_disk(path)) for path in options.checkpoint)


def _load(options: AdaptOptions) -> Pipeline:
    """The user's network, fed as `predict` would feed it. Refuses what cannot be adapted."""
    for path in filter(is_finished_model, options.checkpoint):
        raise InputError(f"{path} is an exported model, which cannot be trained; give its PyTorch weights")
    calibration = as_calibration(options.calibration) if options.calibration else None
    if calibration and not calibration.by_class[0].second_opinion:
        raise InputError(
            "the calibration has no second opinion to learn from; calibrate with --second-opinion, or leave "
            "out --calibration"
        )
    if calibration and calibration.binding.spec.class_map and not options.class_map:
        raise InputError(
            "the calibration was fitted with a class map; give its --class-map and --classes here"
        )
    run = options.group(PredictOptions).replace(**_sampling(calibration))
    pipeline = Pipeline(run, resolve_device(options.device), None, options.calibration)
    if pipeline.source.classes.overlap:
        raise InputError(
            "adapt does not take a network whose classes overlap; fine-tune it with train --init"
        )
    return pipeline


def _sampling(calibration: AnyCalibration | None) -> dict[str, Any]:
    """One pass, unless a calibration holds only for other sampling."""
    if calibration is None:
        return ONE_PASS
    fitted = calibration.binding
    if not fitted.dropout:
        return {"one_pass": True, "flips": fitted.flips}
    return {"samples": fitted.samples, "draws": fitted.draws, "flips": fitted.flips}


def _new_record(options: AdaptOptions, pipeline: Pipeline, inputs: AdaptInputs) -> AdaptRecord:
    network = pipeline.source.members[0]
    identity = options.identity() | inputs.identity()
    identity |= {
        "checkpoint_checksum": network.sha256,
        "calibration_checksum": pipeline.calibration and pipeline.calibration.sha256,
        "class_map_checksum": pipeline.identity.get("class_map_checksum"),
        "class_names": pipeline.source.classes.names,
        "class_ids": pipeline.source.classes.ids,
        "feeding": network.spec.to_json(),
    }
    return AdaptRecord(
        teacher="calibration" if options.calibration else "answers" if options.answers else "network",
        images=len(inputs.images),
        identity=as_identity(identity),
        given=sorted(options.model_fields_set & identity.keys()),
    )


def _start_and_teacher(
    options: AdaptOptions, pipeline: Pipeline, inputs: AdaptInputs, folder: AdaptFolder
) -> tuple[Path, Results]:
    """The file that training starts from, and the teacher's results."""
    network = pipeline.source.members[0]
    network = replace(network, spec=replace(network.spec, class_map=None))
    if not folder.original.exists():
        write_checkpoint(network, folder.original)
    run = options.group(PredictOptions).replace(**_sampling(pipeline.calibration), compact=True)
    # A calibration holds for no other weights, so its teacher comes first, and can judge new statistics.
    taught = predict_quietly(run, folder.original, folder.teacher) if pipeline.calibration else None
    if _may_renew(options, folder):
        judge = None if taught is None else Teacher(taught)
        Renewal(options, pipeline, inputs, folder, judge).try_on(network)
    start = folder.renewed if folder.renewed.exists() else folder.original
    if taught is not None:
        return start, taught
    if options.answers:
        write_answers(folder.answers, inputs.teaching_answers, pipeline.source.classes)
        run = run.replace(answers=folder.answers)
    return start, predict_quietly(run.replace(second_opinion=True), start, folder.teacher)


def _may_renew(options: AdaptOptions, folder: AdaptFolder) -> bool:
    """Not once a run has done work that rests on the choice."""
    later_work = folder.training.files if options.calibration else (folder.teacher,)
    is_chosen = any(path.exists() for path in (folder.renewed, *later_work))
    return not (is_chosen or options.freeze_batch_norm)


def _train(
    options: AdaptOptions, pipeline: Pipeline, inputs: AdaptInputs, teacher: Teacher, start: Path
) -> None:
    names = {item.name for item in inputs.images}
    source = pipeline.source
    given = training_set(teacher, names, source.ignore, inputs.references, source.spec.class_map)
    recipe = training_options(options, source.members[0], start)
    with without_setup_notes():
        train_network(recipe.replace(keep_init=teacher.share_to_keep()), given)


def training_options(options: AdaptOptions, network: Checkpoint, start: Path) -> TrainOptions:
    """The network keeps its layers and its classes, which `start` holds."""
    return options.group(TrainOptions).replace(
        init=start,
        masks=options.out,
        dropout=None if added_dropout(network.model) else 0.0,
        overwrite=False,
        save_every=_SAVE_EVERY,
        **dict.fromkeys(("classes", "class_map", "ignore", "val_images", "val_masks")),
        **NO_ADDED_DROPOUT,
    )


def _write_weights(options: AdaptOptions, folder: AdaptFolder) -> Path | None:
    source = on_disk(options.checkpoint[0]) if options.checkpoint else None
    trained = load_trained(folder.path, options)
    return write_in_original_form(trained.model, source, options.weights_key, folder.weights)


def _score(options: AdaptOptions, inputs: AdaptInputs, folder: AdaptFolder) -> tuple[Outcome, list[Results]]:
    run: PredictOptions
    if options.val_images:
        run = options.group(EvaluateOptions).replace(images=options.val_images, masks=options.val_masks)
        scores = folder.scores / "masks"
    elif inputs.scoring_answers:
        run = options.group(PredictOptions)
        scores = folder.scores / "answers"
    else:
        return Outcome(), []
    run = labels_only(run)
    before = predict_quietly(run, folder.original, scores / "before")
    after = predict_quietly(run, folder.training.model, scores / "after")
    outcome = (
        on_masks(before, after) if options.val_images else on_answers(before, after, inputs.scoring_answers)
    )
    return outcome, [before, after]


def _report(outcome: Outcome, folder: AdaptFolder, weights: Path | None) -> None:
    if outcome.verdict == "worse":
        advice = f"Keep your own network; {folder.record} has the figures"
        if folder.renewed.exists():
            advice += ". New batch-norm statistics may be the cause: try --freeze-batch-norm with --overwrite"
        raise RequirementError(f"{outcome.sentence()} {advice}")
    say(outcome.sentence())
    say(
        f"The new network is {folder.training.model}"
        + (f". Its weights, in the form that you gave them in, are {weights}" if weights else "")
    )
    if outcome.verdict not in ("unverified", "unclear") or outcome.basis == "masks":
        return
    check = folder.path / "check"
    # With the seed of the user's own check, the same points could be drawn again.
    ask = ["ask", str(folder.teacher), "--count", str(_QUESTIONS), "--seed", "1", "--out", str(check)]
    if outcome.scored < _QUESTIONS / 2:
        say(f"To settle it, answer {counted(_QUESTIONS, 'question')}: seg-uncertainty {shlex.join(ask)}")
        say("Then run this command again, with the saved answers as --val-answers and no --overwrite")
    else:
        say("More answers in --val-answers, or --val-images with masks, would narrow the interval")
