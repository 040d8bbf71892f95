"""What to run next, spelt out with the run's own options."""

import os
import re
import shlex
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import PurePath
from typing import Any

from seg_uncertainty.core.options.adaptation import AdaptOptions
from seg_uncertainty.core.options.base import Options, flag_of
from seg_uncertainty.core.options.data import ImageOptions, MaskOptions, OpinionOptions
from seg_uncertainty.core.options.run import PredictOptions
from seg_uncertainty.core.options.sources import SourceOptions
from seg_uncertainty.report.by_class import overlapping_class
from seg_uncertainty.report.scorecard import Scorecard
from seg_uncertainty.results.reader import Results
from seg_uncertainty.results.spot_check import stored_spot_check

# Stands for the folders of an absolute path, which a page never holds.
UNKNOWN_FOLDER = "PATH/TO"
_QUESTIONS, _TO_CORRECT = 300, 20
_ANSWERS = "answers.csv"
# How run.json spells a network, a class table or a calibration that was given from Python.
_PYTHON_OBJECT = re.compile(r"<\w+[ .].*>$|\w+\(.*\)$|\w+ [0-9a-f]{16}$", re.DOTALL)


@dataclass(frozen=True)
class NextStep:
    """A question that is still open, how to answer it, and the commands, quoted for a POSIX shell."""

    question: str
    how: str
    commands: Sequence[str]

    @property
    def hides_folders(self) -> bool:
        return any(UNKNOWN_FOLDER in command for command in self.commands)


def next_step(results: Results, scorecard: Scorecard | None) -> NextStep:
    """First find where the labels are wrong, then learn how good they are, and then make them better."""
    run, first = results.run_record, next(results.records(), None)
    is_calibrated = bool(run.identity.get("calibration"))
    if scorecard and scorecard.basis == "checked":
        return _improve(results)
    if results.metrics:
        return _new_images(run.settings) if is_calibrated else _calibrate(run.settings)
    if is_calibrated or (first and first.has_second_opinion):
        return _spot_check(results)
    return _second_opinion(run.settings)


def _spot_check(results: Results) -> NextStep:
    folder = _own_folder(results)
    check = f"{_out(results.run_record.settings)}-check"
    if overlapping_class(results) is not None:
        check += f"-{results.path.name}"
    return NextStep(
        "How good is it, for certain?",
        f"Name the class at {_QUESTIONS} points, on a page that ask writes. Give its download to assess.",
        [
            _command("ask", folder, "--count", _QUESTIONS, "--out", check),
            _command("assess", check, "--answers", _ANSWERS),
        ],
    )


def _improve(results: Results) -> NextStep:
    """With the answers of a spot check: the network if it can be trained, or else its labels."""
    run, question = results.run_record, "Can it be made better?"
    settings, out = run.settings, _out(run.settings)
    answers, where = _ANSWERS, ""
    if (stored_spot_check(results) or {}).get("source") == "masks":
        answers, where = f"{UNKNOWN_FOLDER}/{_ANSWERS}", f" {_ANSWERS} is in the spot check's folder."
    is_one_problem = overlapping_class(results) is None
    if is_one_problem and _is_trainable(settings):
        flags = _flags(settings, AdaptOptions, without=("out", "overwrite", "answers", "calibration", "seed"))
        return NextStep(
            question,
            f"Fine-tune the network on a second opinion that has learnt from your answers.{where}",
            [_command("adapt", *flags, "--answers", answers, "--out", f"{out}-adapted")],
        )
    if is_one_problem and not (settings.get("answers") or run.identity.get("calibration")):
        flags = _flags(settings, PredictOptions, without=("out", "overwrite", "second_opinion", "require"))
        return NextStep(
            question,
            f"Let your answers teach a second opinion, which then suggests better labels.{where}",
            [_command("predict", *flags, "--second-opinion", "--answers", answers, "--out", f"{out}-taught")],
        )
    how = "Choose the images that are most worth correcting. Add --to for your annotation tool."
    return NextStep(question, how, [select_command(results)])


def _is_trainable(settings: Mapping[str, Any]) -> bool:
    """Whether it is one network, and not an exported one. Those are ONNX files, or need --trust-code."""
    files = settings.get("checkpoint") or []
    return len(files) == 1 and not (files[0].lower().endswith(".onnx") or settings.get("trust_code"))


def _new_images(settings: Mapping[str, Any]) -> NextStep:
    inputs = [name for name in ("images", "probabilities", "labels") if settings.get(name)]
    new = {name: f"{UNKNOWN_FOLDER}/new-{name}" for name in inputs}
    flags = _flags({**settings, **new}, PredictOptions, without=("out", "overwrite", "require"))
    return NextStep(
        "How good is it on new images?",
        "With this calibration, predict needs no masks to estimate that, and to show where it is wrong.",
        [_command("predict", *flags, "--out", f"{_out(settings)}-new")],
    )


def select_command(results: Results, *flags: str) -> str:
    out = f"{_out(results.run_record.settings)}-to-fix"
    return _command("select", _own_folder(results), *flags, "--count", _TO_CORRECT, "--out", out)


def _second_opinion(settings: Mapping[str, Any]) -> NextStep:
    flags = _flags(settings, PredictOptions, without=("out", "overwrite"))
    return NextStep(
        "Where is it wrong?",
        "A second opinion finds many errors that the network is sure of. It needs no masks.",
        [_command("predict", *flags, "--second-opinion", "--out", f"{_out(settings)}-second-opinion")],
    )


def _calibrate(settings: Mapping[str, Any]) -> NextStep:
    flags = _flags(settings, SourceOptions, ImageOptions, MaskOptions, OpinionOptions)
    return NextStep(
        "Where will it be wrong on new images?",
        "Calibrate on these masks. Then give predict that file as --calibration, for the best maps and for "
        "an estimate of the quality.",
        [_command("calibrate", *flags, "--second-opinion", "--out", "calibration.safetensors")],
    )


def _own_folder(results: Results) -> str:
    out = _out(results.run_record.settings)
    return out if overlapping_class(results) is None else f"{out}/{results.path.name}"


def _out(settings: Mapping[str, Any]) -> str:
    """The result folder as it was given, in a form that can have an ending added and is never a flag."""
    path = PurePath(settings.get("out") or f"{UNKNOWN_FOLDER}/results")
    if path.name in ("", ".."):
        return f"{UNKNOWN_FOLDER}/results"
    return f"./{path}" if str(path).startswith("-") else _word(path)


def _flags(settings: Mapping[str, Any], *groups: type[Options], without: Sequence[str] = ()) -> list[str]:
    """The options of these groups that the run did not leave at their defaults."""
    fields = {name: field for group in groups for name, field in group.model_fields.items()}
    words = []
    for name, value in settings.items():
        if name not in fields or name in without or value is None:
            continue
        if (tuple(value) if isinstance(value, list) else value) != fields[name].default:
            words += _flag(name, value)
    return words


def _flag(name: str, value: Any) -> list[str]:
    if isinstance(value, bool):
        return [flag_of(name if value else f"no_{name}")]
    values = [_word(each) for each in (value if isinstance(value, list) else [value])]
    if any(map(_PYTHON_OBJECT.match, values)):
        return [flag_of(name), f"{UNKNOWN_FOLDER}/{name}"]
    if any(each.startswith("-") for each in values):
        return [f"{flag_of(name)}={each}" for each in values]
    return [flag_of(name), *values]


def _word(value: Any) -> str:
    text = str(value)
    return f"{UNKNOWN_FOLDER}/{PurePath(text).name}" if os.path.isabs(text) else text


def _command(*words: Any) -> str:
    return shlex.join(["seg-uncertainty", *map(_word, words)])
