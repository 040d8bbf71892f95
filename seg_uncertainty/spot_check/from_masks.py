"""Answers from masks, for trials."""

import os
import warnings
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from seg_uncertainty.core.classes import ClassTable, Problem
from seg_uncertainty.core.console import note, progress_bar
from seg_uncertainty.core.errors import InputError
from seg_uncertainty.core.job import check_replaceable, locked
from seg_uncertainty.core.options.data import ImageOptions, MaskOptions
from seg_uncertainty.data.answers import write_answers
from seg_uncertainty.data.items import Item
from seg_uncertainty.data.listing import some
from seg_uncertainty.data.masks import decide_masks
from seg_uncertainty.data.pairing import find_items
from seg_uncertainty.results.by_class import listed_classes
from seg_uncertainty.results.folder import content_of
from seg_uncertainty.results.reader import Results
from seg_uncertainty.spot_check.check import AnsweredCheck, Check, read_checks

ANSWERS = "answers.csv"


@dataclass(frozen=True)
class Masks:
    """`options` are those of `MaskOptions` that the user gave."""

    path: Path
    options: Mapping[str, Any]
    overwrite: bool

    def answer(self, root: Path) -> dict[str, AnsweredCheck]:
        answered = {}
        for folder, check in read_checks(root).items():
            path = root / folder / ANSWERS
            with locked(path.parent):
                if not self.overwrite:
                    check_replaceable(path, check.written.get(ANSWERS), "move it, or add --overwrite")
                labels = self._labels(check)
                answers = [each.answered(at) for each, at in zip(check.questions(), labels, strict=True)]
                write_answers(path, answers, check.class_table)
                check.replace(written=check.written | {ANSWERS: content_of(path)}).write(path.parent)
            answered[folder] = AnsweredCheck(check, labels, "masks")
        return answered

    def _labels(self, check: Check) -> list[int]:
        if not Path(check.results).is_dir():
            raise InputError(f"--masks needs the result folder that was at {check.results}; put it back")
        results, numbers = Results(check.results), defaultdict(list)
        for number, point in enumerate(check.asked):
            numbers[check.names[point.input]].append(number)
        options, items = self._paired(results)
        if lacking := sorted(numbers.keys() - items.keys()):
            raise InputError(
                f"{self.path} has no mask for {some(lacking)}; every image that holds a point needs one"
            )
        classes, problem = _classes(results, check)
        void = options.ignore if options.ignore is not None else problem.void_id(_void_of(results))
        decoder = decide_masks(list(items.values()), options, classes, void)
        note(decoder.description)

        labels = [0] * check.count
        for name in progress_bar(numbers, desc="reading masks", unit="image"):
            with items[name].open() as image, decoder.open_for(items[name], image) as mask:
                if image.shape != results.record(name).shape:
                    raise InputError(f"{items[name].image} has changed its size since its labels were made")
                for number in numbers[name]:
                    pixel = tuple(slice(at, at + 1) for at in check.points[number].index)
                    labels[number] = int(problem.labels(mask.read(pixel)).item())
        return labels

    def _paired(self, results: Results) -> tuple[MaskOptions, dict[str, Item]]:
        """The masks pair with the images as in `evaluate`, or with the labels if an image is gone."""
        records = list(results.records())
        inputs = {
            each.name: item.image for each in records if (item := results.find_input(each, trusting=True))
        }
        settings = results.run_record.settings
        reading = {name: settings[name] for name in ImageOptions.model_fields if name in settings}
        if len(inputs) < len(records):
            inputs = {each.name: results.folder.labels(each.name, each.kind) for each in records}
            reading = {}
        name, path = records[0].name, inputs[records[0].name]
        root = path if len(records) == 1 and path.exists() else path.absolute().parents[name.count("/")]
        given: dict[str, Any] = {**reading, "images": root, "masks": self.path, **dict(self.options)}
        options = MaskOptions(**given)
        with warnings.catch_warnings():
            # Only the images that hold a point need a mask.
            warnings.filterwarnings("ignore", "(images|masks) left out for want of")
            found = {os.path.abspath(item.image): item for item in find_items(options)}
        paths = {name: os.path.abspath(path) for name, path in inputs.items()}
        return options, {name: found[path] for name, path in paths.items() if path in found}


def _void_of(results: Results) -> int | None:
    """The void label that the user chose. 255 is void anyway, unless it is a mask's foreground."""
    run = results.run_record
    return run.void_class if run.void_class is not None else (None if run.void == 255 else run.void)


def _classes(results: Results, check: Check) -> tuple[ClassTable, Problem]:
    """All that the masks hold, and which of their problems the check is about."""
    if check.overlapping is None:
        return results.classes, Problem(results.classes)
    names = listed_classes(results.path.parent)
    classes = ClassTable.of(names).overlapping()
    return classes, classes.problems[names.index(check.overlapping)]
