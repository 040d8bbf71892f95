"""The `ask` command: a result folder in, questions and their page out. It loads no model."""

import os
import shlex
import shutil
from contextlib import suppress
from itertools import count as numbers
from pathlib import Path
from typing import Any

import numpy as np

from seg_uncertainty.core.atomic import atomic_path, write_text
from seg_uncertainty.core.classes import UNSURE, VOID
from seg_uncertainty.core.console import counted, note, say
from seg_uncertainty.core.errors import InputError
from seg_uncertainty.core.job import check_replaceable, locked
from seg_uncertainty.data.answers import Question, columns_of, word_for, write_questions
from seg_uncertainty.report.templating import template
from seg_uncertainty.results.folder import content_of
from seg_uncertainty.results.reader import Results
from seg_uncertainty.spot_check.check import RECORD, Check, read_check, results_by_class
from seg_uncertainty.spot_check.design import DesignName
from seg_uncertainty.spot_check.draw import draw_check
from seg_uncertainty.spot_check.figures import Figures
from seg_uncertainty.spot_check.from_answers import answered_rows
from seg_uncertainty.spot_check.pictures import QuestionPictures
from seg_uncertainty.spot_check.point_layers import questions_geojson

TABLE, LAYER, PAGE = "questions.csv", "questions.geojson", "questions.html"
_NEW_CHECK = "choose another --out for a new check"
_REHEARSALS = 9


def ask_about(
    root: Path, out: Path, count: int, seed: int | None, design: DesignName | None
) -> list[dict[str, Any]]:
    rows = []
    for name, results in results_by_class(root).items():
        folder = out if name is None else out / results.path.name
        with locked(folder):
            if (folder / RECORD).exists():
                check = _extended(read_check(folder), folder, results, count, seed, design)
            else:
                for file in (TABLE, LAYER, PAGE):
                    check_replaceable(folder / file, None, "choose another --out")
                check = draw_check(results, count, seed or 0, design).replace(overlapping=name)
            _write(check.linked(folder, results), folder, results)
        _report(check, folder, count)
        rows += [question.row() | ({"class": name} if name else {}) for question in check.questions()]
    command = shlex.join(["seg-uncertainty", "assess", str(out), "--answers", "answers.csv"])
    say(f"Then download your answers, and run: {command}")
    return rows


def _extended(
    check: Check, folder: Path, results: Results, count: int, seed: int | None, design: DesignName | None
) -> Check:
    if not check.describes(results):
        raise InputError(f"{folder} holds a check of other labels than those in {results.path}; {_NEW_CHECK}")
    for flag, given, kept in (("--seed", seed, check.seed), ("--design", design, check.design)):
        if given not in (None, kept):
            raise InputError(f"{folder} holds a check that was drawn with {flag} {kept}; {_NEW_CHECK}")
    if count < check.count:
        raise InputError(
            f"{folder} already holds {counted(check.count, 'question')}; answer only the first {count:,}, or "
            f"{_NEW_CHECK}"
        )
    return check.replace(count=min(count, len(check.points)))


def _write(check: Check, folder: Path, results: Results) -> None:
    questions = check.questions()
    answers = {file: _keep_changes(folder / file, check) for file in (TABLE, LAYER)}
    # If the run is cut off, the record still knows every question that a file may hold.
    check.write(folder)
    write_questions(folder / TABLE, questions, answers[TABLE])
    files = [TABLE, PAGE]
    if layer := questions_geojson(results, questions, answers[LAYER]):
        write_text(folder / LAYER, layer)
        files.append(LAYER)
    _write_page(folder / PAGE, check, results, questions)
    # A file that holds answers stays the user's, so that they are carried over the next time too.
    ours = {file: content_of(folder / file) for file in files if not answers.get(file)}
    check.replace(written=check.written | ours).write(folder)


def _keep_changes(path: Path, check: Check) -> dict[str, str]:
    """Copy a file that the user has changed, and return any answers in it by their ids."""
    written = check.written.get(path.name)
    if not path.is_file() or (written and written.matches(path)):
        return {}
    copies = (path.with_name(f"{path.stem}-earlier-{number}{path.suffix}") for number in numbers(1))
    copy = next(each for each in copies if not os.path.lexists(each))
    shutil.copyfile(path, copy)
    note(f"{path} has been edited, so a copy is kept as {copy.name}")
    with suppress(InputError):
        return {row["id"].casefold(): row["answer"].removeprefix("'") for row in answered_rows(path).values()}
    return {}


def _write_page(path: Path, check: Check, results: Results, questions: list[Question]) -> None:
    """It holds nothing of the labels, because people agree with what they are shown."""
    classes = check.class_table
    page = template("questions.html").stream(
        title=results.path.name,
        code=check.code,
        classes=[each for each in check.classes if each.id != check.void_class],
        void=word_for(VOID, classes),
        unsure=word_for(UNSURE, classes),
        columns=columns_of(questions),
        questions=[question.row() for question in questions],
        pictures=QuestionPictures(results, questions),
    )
    with atomic_path(path) as partial:
        page.dump(str(partial), "utf-8", errors="backslashreplace")


def _report(check: Check, folder: Path, count: int) -> None:
    if check.count < count:
        note(f"the results have only {counted(check.count, 'pixel')} with data, so all are asked about")
    how = "at random within each predicted class"
    if check.design == "guided":
        how = f"guided by {check.map.replace('_', ' ') if check.map else 'the outlines between the classes'}"
    about = f" about {check.overlapping}" if check.overlapping else ""
    say(f"Drew {counted(check.count, 'question')}{about}, {how}.")
    accuracy, miou = expected_margins(check)
    say(
        f"As a rough guess from the {'maps' if check.map else 'outlines'}, the 90% intervals will be about "
        f"±{accuracy:.1%} for the pixel accuracy and ±{miou:.3f} for the mIoU. They will be wider if "
        "the network is sure of its errors."
    )
    say(f"Answer them in {folder / PAGE}")


def expected_margins(check: Check) -> np.ndarray:
    """Half the intervals of the accuracy and the mIoU, from answers that are made up by the guide's guess."""
    generator, margins = np.random.default_rng(0), []
    mapped = np.array([check.strata[point.stratum].mapped for point in check.asked])
    risks = np.array([check.strata[point.stratum].risk for point in check.asked])
    pixels = np.bincount([each.mapped for each in check.strata], [each.pixels for each in check.strata])
    for _ in range(_REHEARSALS):
        labels = mapped.copy()
        for point in np.flatnonzero(generator.random(len(mapped)) < risks):
            others = pixels * (np.arange(len(pixels)) != mapped[point])
            if others.any():
                labels[point] = generator.choice(len(others), p=others / others.sum())
        figures = Figures.of(check, labels.tolist(), 0.9)
        margins.append(
            [(each.high - each.low) / 2 if each else 0.5 for each in (figures.accuracy(), figures.miou())]
        )
    return np.median(margins, axis=0)
