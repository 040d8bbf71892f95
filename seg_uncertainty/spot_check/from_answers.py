"""Answers from the files of one or more people."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from seg_uncertainty.core.classes import UNSURE
from seg_uncertainty.core.console import note
from seg_uncertainty.core.errors import InputError, about
from seg_uncertainty.data.answers import Cells, Question, index_of, label_of, read_rows
from seg_uncertainty.spot_check.check import AnsweredCheck, Check, read_checks
from seg_uncertainty.spot_check.point_layers import is_point_layer, read_point_layer


@dataclass(frozen=True)
class AnswerFiles:
    paths: Sequence[Path]

    def answer(self, root: Path) -> dict[str, AnsweredCheck]:
        checks = read_checks(root)
        paths = list({path.resolve(): path for path in self.paths}.values())
        people = {title: _read(path, checks) for title, path in zip(_titles(paths), paths, strict=True)}
        answered = {}
        for folder, check in checks.items():
            own = {title: labels[folder] for title, labels in people.items() if labels[folder]}
            if own:
                answered[folder] = _joined(check, own)
            else:
                note(f"no file answers the questions about {check.overlapping}, so it is not assessed")
        return answered


def answered_rows(path: Path) -> dict[str, Cells]:
    """Of a table or a layer of points, by their places in it."""
    needed = ("id", "answer")
    if is_point_layer(path):
        rows = read_point_layer(path, needed).rows
    else:
        with about(path):
            rows = read_rows(path, needed)
    return {where: cells for where, cells in rows.items() if cells["answer"]}


def _read(path: Path, checks: dict[str, Check]) -> dict[str, dict[Question, int]]:
    """One file's labels for each check."""
    questions = {each.id: (folder, each) for folder, check in checks.items() for each in check.questions()}
    classes = {folder: check.class_table for folder, check in checks.items()}
    labels: dict[str, dict[Question, int]] = {folder: {} for folder in checks}
    rows = answered_rows(path)
    if not rows:
        raise InputError(f"{path} holds no answer; fill in its column answer, or use the questions page")
    for where, cells in rows.items():
        with about(f"{path}: {where}"):
            if cells["id"].casefold() not in questions:
                raise InputError(
                    f"its id {cells['id'][:60]!r} is from other questions than this check's; give the folder "
                    "that they came from"
                )
            folder, question = questions[cells["id"].casefold()]
            if cells.get("x") and cells.get("y") and index_of(cells)[:2] != question.index[:2]:
                raise InputError(
                    f"{question.id} is at another pixel in the check; was one column sorted alone?"
                )
            label = label_of(cells["answer"], classes[folder], checks[folder].void)
            if labels[folder].setdefault(question, label) != label:
                raise InputError(f"it answers {question.id} again, and differently; give each person a file")
    return labels


def _joined(check: Check, people: dict[str, dict[Question, int]]) -> AnsweredCheck:
    """The majority decides, and a tie is unsure. So is a question that was skipped for a later one."""
    questions = check.questions()
    given = [{title: own[each] for title, own in people.items() if each in own} for each in questions]
    while not given[-1]:
        given.pop()
    labels, compared, differences = [], 0, {}
    for question, answers in zip(questions, given, strict=False):
        votes = Counter(label for label in answers.values() if label != UNSURE)
        leaders = [label for label, count in votes.items() if count == max(votes.values())]
        labels.append(leaders[0] if len(leaders) == 1 else UNSURE)
        compared += votes.total() > 1
        if len(votes) > 1:
            differences[question] = answers
    return AnsweredCheck(check, labels, "answers", given.count({}), list(people), compared, differences)


def _titles(paths: Sequence[Path]) -> list[str]:
    """The files' names, with a number where several share one. A page must not show their folders."""
    shared = Counter(path.name for path in paths)
    return [f"{path.name} ({at})" if shared[path.name] > 1 else path.name for at, path in enumerate(paths, 1)]
