"""A check's own record, check.json. It holds all that `assess` needs, so no later run changes a figure."""

import hashlib
import json
import os
from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any, Literal, Self

import numpy as np
from pydantic import BaseModel, ConfigDict, Field, model_validator

from seg_uncertainty.core.atomic import write_text
from seg_uncertainty.core.classes import ClassTable
from seg_uncertainty.core.errors import InputError, check_format_version
from seg_uncertainty.core.job import Fingerprint
from seg_uncertainty.data.answers import Question
from seg_uncertainty.results.reader import Results, open_results
from seg_uncertainty.results.records import ClassRecord
from seg_uncertainty.results.spot_check import labels_checksum

FORMAT, FORMAT_VERSION = "seg-uncertainty spot check", 1
RECORD = "check.json"

Index = Annotated[int, Field(ge=0)]
Size = Annotated[float, Field(gt=0, allow_inf_nan=False)]


class _Record(BaseModel):
    model_config = ConfigDict(frozen=True, defer_build=True)


class Stratum(_Record):
    """`mapped` is a channel, and `risk` the guess of the error rate that was made before any answer."""

    mapped: Index
    pixels: Annotated[int, Field(gt=0)]
    area: Size
    risk: float = 0.0


class Point(_Record):
    """`input` and `stratum` count into the check's lists. `size` is the pixel's area."""

    input: Index
    index: tuple[Index, ...]
    stratum: Index
    size: Size


class Check(_Record):
    """The strata of a result folder's labels, and the points that were drawn in them.

    Attributes:
        results: The folder. `relative_results` leads there from the check, also after both have moved.
        overlapping: Where classes overlap, the one that this check is for.
        labels_sha256: Of all its labels at that time.
        images: The number of its inputs, and `failed` of those without results. `names` has those that hold a
            point.
        void, void_class, background: As in the folder's run.json.
        map: The map that guided the draw, if one did.
        points: In the order of asking. The first `count` are the questions, and the rest are in reserve.
        written: The files beside this one that are ours, with their contents.
    """

    format: str = FORMAT
    format_version: int = FORMAT_VERSION
    code: Annotated[str, Field(pattern="^[a-z]{1,32}$")]
    results: str
    relative_results: str | None = None
    overlapping: str | None = None
    labels_sha256: str
    images: int
    failed: int
    classes: list[ClassRecord]
    void: int
    void_class: int | None
    background: int | None
    unit: str
    design: Literal["guided", "stratified", "elsewhere"]
    map: str | None
    seed: int | None
    count: Index
    strata: list[Stratum]
    names: list[str]
    points: list[Point]
    written: dict[str, Fingerprint] = {}

    @model_validator(mode="after")
    def _is_consistent(self) -> Self:
        if not (
            0 < self.count <= len(self.points)
            and all(stratum.mapped < len(self.class_table) for stratum in self.strata)
            and all(each.input < len(self.names) and each.stratum < len(self.strata) for each in self.points)
        ):
            raise ValueError("its lists do not agree")
        return self

    @property
    def class_table(self) -> ClassTable:
        return ClassTable.of({each.id: each.name for each in self.classes})

    @property
    def asked(self) -> list[Point]:
        return self.points[: self.count]

    def questions(self) -> list[Question]:
        drawn = Counter(point.stratum for point in self.asked)
        chances = {stratum: count / self.strata[stratum].pixels for stratum, count in drawn.items()}
        return [
            Question(f"{self.code}-{number}", self.names[point.input], point.index, chances[point.stratum])
            for number, point in enumerate(self.asked, 1)
        ]

    def describes(self, results: Results) -> bool:
        return labels_checksum(results) == self.labels_sha256

    def linked(self, folder: Path, results: Results) -> Self:
        """As the check of these results that is kept in `folder`."""
        relative = None
        with suppress(ValueError):  # On Windows no relative path leads to another drive.
            relative = Path(os.path.relpath(results.path.resolve(), folder.resolve())).as_posix()
        return self.replace(results=str(results.path), relative_results=relative)

    def replace(self, **changes: Any) -> Self:
        return self.model_copy(update=changes)

    def write(self, folder: Path) -> None:
        write_text(folder / RECORD, json.dumps(self.model_dump()) + "\n")


@dataclass(frozen=True)
class AnsweredCheck:
    """A check with the answers to its first questions.

    Attributes:
        labels: For each of those a channel, `VOID` or `UNSURE`.
        source: What gave them: "answers", "masks" or "points".
        skipped: How many are `UNSURE` because they have no answer.
        files: The names of the files that hold them.
        compared: The number of questions to which several of those files give a class, or void.
        differences: Each of these on which they differ, with the label in each file that has one.
    """

    check: Check
    labels: list[int]
    source: str
    skipped: int = 0
    files: Sequence[str] = ()
    compared: int = 0
    differences: Mapping[Question, Mapping[str, int]] = field(default_factory=dict)


def read_checks(root: Path) -> dict[str, Check]:
    """The check in a folder, under the name "", or else those of overlapping classes, by their folders."""
    if (root / RECORD).is_file():
        return {"": read_check(root)}
    below = {path.parent.name: read_check(path.parent) for path in sorted(root.glob(f"*/{RECORD}"))}
    if checks := {folder: check for folder, check in below.items() if check.overlapping}:
        return checks
    remedy = "draw points from it with ask, or give --points" if (root / "run.json").is_file() else None
    raise InputError(f"{root} has no {RECORD}; {remedy or 'give the folder that was --out of ask'}")


def read_check(folder: Path) -> Check:
    path = folder / RECORD
    damaged = InputError(
        f"{path} is damaged or is not of a spot check; restore it, or run ask with a new --out"
    )
    try:
        stored = json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise damaged from error
    if not isinstance(stored, dict) or stored.get("format") != FORMAT:
        raise damaged
    check_format_version(stored.get("format_version"), FORMAT_VERSION, path)
    try:
        check = Check.model_validate(stored)
    except ValueError as error:
        raise damaged from error
    if check.relative_results and (folder / check.relative_results / "run.json").is_file():
        return check.replace(results=str((folder / check.relative_results).resolve()))
    return check


def results_by_class(root: Path) -> dict[str | None, Results]:
    """A result folder under None, or else those of its overlapping classes under their names."""
    results = open_results(root)
    return dict(results.by_class.items()) if results.by_class else {None: results}


def code_of(facts: Sequence[Any]) -> str:
    """Eight consonants, which no spreadsheet takes for a number or a date."""
    digest = hashlib.sha256(json.dumps(facts, default=np.ndarray.tolist).encode()).digest()
    return "".join("bcdfghjkmnpqrstvwxz"[byte % 19] for byte in digest[:8])
