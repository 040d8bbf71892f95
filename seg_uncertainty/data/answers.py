"""The questions of a spot check and their answers, as records and as the CSV files that people pass on."""

import math
import unicodedata
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NoReturn

from seg_uncertainty.core.class_map import place_of
from seg_uncertainty.core.classes import UNSURE, VOID, ClassTable
from seg_uncertainty.core.errors import InputError, about
from seg_uncertainty.data.classes import means_void
from seg_uncertainty.data.tables import Lines, fold, integer, read_table, rows_under_header, write_csv

Cells = dict[str, str]


@dataclass(frozen=True)
class Question:
    """One pixel that was drawn.

    Attributes:
        id: The code of its check, a hyphen, and its place in the order of asking, from 1.
        name: Its input's name in the result folder.
        index: Into that input's labels: `(y, x)` in a picture, and `(x, y, z)` in a volume.
        chance: The probability that this pixel was drawn. It stands for `1 / chance` pixels.
    """

    id: str
    name: str
    index: tuple[int, ...]
    chance: float

    def answered(self, label: int) -> "Answer":
        return Answer(self.id, self.name, self.index, self.chance, label)

    def row(self) -> dict[str, Any]:
        axes = "yx" if len(self.index) == 2 else "xyz"
        position = dict(zip(axes, self.index, strict=True))
        return {"id": self.id, "name": self.name, **position, "chance": float(f"{self.chance:.6g}")}


@dataclass(frozen=True)
class Answer(Question):
    """A question with its `label`: the channel of a class, `VOID` or `UNSURE`."""

    label: int


def read_answers(path: Path, classes: ClassTable, void: int | None = None) -> list[Answer]:
    """The answered rows of a file, in the order in which they were asked. `void` is the id of no class."""
    answers: dict[str, Answer] = {}
    with about(path):
        for where, cells in read_rows(path, ("id", "name", "x", "y", "chance", "answer")).items():
            if not cells["answer"]:
                continue
            with about(where):
                answer = _question_of(cells).answered(label_of(cells["answer"], classes, void))
                if answers.setdefault(answer.id, answer).label != answer.label:
                    raise InputError(f"it answers {answer.id[:60]} a second time, and differently; keep one")
        if not answers:
            raise InputError("its column answer is empty")
    return sorted(answers.values(), key=lambda answer: (len(answer.id), answer.id))


def with_names(answers: Sequence[Answer], names: Iterable[str]) -> list[Answer]:
    """The answers under the inputs' own `names`, where a spreadsheet has turned one such as 007 into 7."""
    find = name_finder(names)
    return [replace(answer, name=find(answer.name) or answer.name) for answer in answers]


def name_finder(names: Iterable[str]) -> Callable[[str], str | None]:
    """Gives the name that a cell holds, or else the only one that it may be another spelling of."""
    known = set(names)
    by_meaning: dict[float | str, list[str]] = defaultdict(list)
    for name in known:
        by_meaning[_meaning(name)].append(name)

    def find(cell: str) -> str | None:
        if cell in known:
            return cell
        alike = by_meaning[_meaning(cell)]
        return alike[0] if len(alike) == 1 else None

    return find


def _meaning(name: str) -> float | str:
    """A spreadsheet respells numbers, and macOS stores a file name's accents apart from their letters."""
    number = number_of(name)
    return unicodedata.normalize("NFC", name) if number is None else number


def write_questions(path: Path, questions: Sequence[Question], answers: Mapping[str, str]) -> None:
    """With any `answers`, by id, they are a further column."""
    rows = (question.row() | {"answer": answers.get(question.id)} for question in questions)
    write_csv(path, [*columns_of(questions), *(["answer"] if answers else [])], rows)


def write_answers(path: Path, answers: Sequence[Answer], classes: ClassTable) -> None:
    write_questions(path, answers, {answer.id: word_for(answer.label, classes) for answer in answers})


def columns_of(questions: Sequence[Question]) -> list[str]:
    has_volumes = any(len(question.index) == 3 for question in questions)
    return ["id", "name", "x", "y", *(["z"] if has_volumes else []), "chance"]


def word_for(label: int, classes: ClassTable) -> str:
    """How a file spells an answer. The second spellings are for where a class has taken the first."""
    if label >= 0:
        return classes.names[label]
    spellings = ("void", "-1") if label == VOID else ("unsure", "?")
    return next(word for word in spellings if place_of(word, classes.names) is None)


def label_of(word: str, classes: ClassTable, void: int | None = None) -> int:
    """The channel, `VOID` or `UNSURE` that an answer stands for. A name comes before an id."""
    word = word if word in classes.names else word.removeprefix("'")
    number = integer(word)
    place = place_of(word, classes.names)
    if place is not None and (number is None or word in classes.names):
        return place
    if number in classes.ids:
        return classes.ids.index(number)
    if means_void(word, void) or fold(word) == "noclass":
        return VOID
    if fold(word) in ("unsure", "notsure") or word == "?":
        return UNSURE
    raise InputError(
        f"the answer {word[:60]!r} is no class; give void, unsure, or the name or id of one of "
        f"{', '.join(classes):.300}"
    )


def read_rows(path: Path, columns: Sequence[str]) -> dict[str, Cells]:
    """Each row of a table that has these columns, by its place in the file."""
    needed = f"it must be a CSV file with the columns {', '.join(columns)}"

    def refuse(_: object) -> NoReturn:
        raise InputError(needed)

    def of_lines(lines: Lines) -> dict[str, Cells]:
        rows = rows_under_header(lines, set(columns).issubset)
        return refuse(lines) if rows is None else rows

    return read_table(path, refuse, of_lines)


def index_of(cells: Cells) -> tuple[int, ...]:
    """A row's pixel, as an index into its input."""
    index = []
    for axis in "xyz" if cells.get("z") else "yx":
        position = integer(cells[axis])
        if position is None or position < 0:
            raise InputError(
                f"its {axis} is {cells[axis][:60]!r}; give the pixel's position as a whole number from 0, "
                "with no separator of thousands"
            )
        index.append(position)
    return tuple(index)


def number_of(text: str) -> float | None:
    """The finite number that a cell spells, also with a decimal comma or as a percentage."""
    with suppress(ValueError):
        number = float(text.removesuffix("%").replace(",", ".").replace("−", "-"))
        if math.isfinite(number):
            return number / 100 if text.endswith("%") else number
    return None


def _question_of(cells: Cells) -> Question:
    chance = number_of(cells["chance"])
    if chance is None or not 0 < chance <= 1:
        raise InputError(
            f"its chance is {cells['chance'][:60]!r}, and must be above 0 and at most 1; if a spreadsheet "
            "has rounded that column, copy it again from questions.csv"
        )
    if not cells["id"] or not cells["name"]:
        raise InputError("it needs the id and the name that its question has in questions.csv")
    return Question(cells["id"].casefold(), cells["name"].removeprefix("'"), index_of(cells), chance)
