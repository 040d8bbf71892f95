"""The contents of assessment.json."""

from collections import Counter
from collections.abc import Iterator
from pathlib import PurePath

from seg_uncertainty.core.classes import UNSURE, VOID
from seg_uncertainty.core.console import counted
from seg_uncertainty.data.answers import word_for
from seg_uncertainty.data.listing import some
from seg_uncertainty.results.spot_check import FORMAT, FORMAT_VERSION
from seg_uncertainty.spot_check.check import AnsweredCheck
from seg_uncertainty.spot_check.figures import Figures, Json, as_json


def assessment_of(answered: AnsweredCheck, coverage: float) -> Json:
    check, labels = answered.check, answered.labels
    figures, classes = Figures.of(check, labels, coverage), check.class_table
    headline = {
        "pixel_accuracy": figures.accuracy(),
        "miou": figures.miou(),
        "mean_dice": figures.mean_dice(),
    }
    if check.background in classes.ids:
        headline["foreground_dice"] = figures.foreground_dice(classes.ids.index(check.background))
    return {
        "format": FORMAT,
        "format_version": FORMAT_VERSION,
        **{name: as_json(estimate) for name, estimate in headline.items()},
        "coverage": coverage,
        "questions": check.count,
        "answered": len(labels) - labels.count(UNSURE),
        "unsure": labels.count(UNSURE),
        "skipped": answered.skipped,
        "void": labels.count(VOID),
        "classes": list(_classes(answered, figures)),
        "confusion": figures.confusion(),
        "notes": list(_notes(answered, figures)),
        "source": answered.source,
        "people": _people(answered),
        "design": {"name": check.design, "map": check.map, "seed": check.seed, "strata": len(check.strata)},
        "results": {
            "name": PurePath(check.results).name,
            "images": check.images,
            "pixels": sum(stratum.pixels for stratum in check.strata),
            "labels_sha256": check.labels_sha256,
        },
    }


def _classes(answered: AnsweredCheck, figures: Figures) -> Iterator[Json]:
    check, unseen = answered.check, figures.unseen_classes
    points = Counter(check.strata[point.stratum].mapped for point in check.points[: len(answered.labels)])
    of_unseen = figures.of_class(unseen[0]) if unseen else {}
    for channel, each in enumerate(check.classes):
        estimates = of_unseen if channel in unseen else figures.of_class(channel)
        yield {
            "id": each.id,
            "name": each.name,
            "unit": check.unit,
            "mapped_area": sum(stratum.area for stratum in check.strata if stratum.mapped == channel),
            "points": points[channel],
            **{name: as_json(estimate) for name, estimate in estimates.items()},
        }


def _people(answered: AnsweredCheck) -> Json:
    classes = answered.check.class_table
    differences = [
        question.row() | {"answers": {file: word_for(label, classes) for file, label in answers.items()}}
        for question, answers in answered.differences.items()
    ]
    return {"files": list(answered.files), "compared": answered.compared, "differences": differences}


def _notes(answered: AnsweredCheck, figures: Figures) -> Iterator[str]:
    """What widens the intervals, or limits what the figures say."""
    check, labels, names = answered.check, answered.labels, answered.check.class_table.names
    if len(labels) < check.count:
        yield f"Only the first {len(labels):,} of {check.count:,} questions were reached."
    if unsure := labels.count(UNSURE):
        skipped = f", {answered.skipped:,} of them by being skipped" if answered.skipped else ""
        yield (
            f"The answer is unsure at {counted(unsure, 'point')}{skipped}. The intervals allow for any class "
            "there."
        )
    points = Counter(point.stratum for point in check.points[: len(labels)])
    if sparse := {names[each.mapped]: None for at, each in enumerate(check.strata) if points[at] < 2}:
        yield (
            f"Parts of {some(list(sparse))} have fewer than two points, so the intervals allow for any class "
            "there. Answer more questions."
        )
    if unseen := [names[channel] for channel in figures.unseen_classes]:
        yield (
            f"Neither the labels nor the answers show {some(unseen)}. The means leave such a class out, but "
            "their low ends count it as 0, since it may be there and never predicted."
        )
    if check.failed:
        yield f"The figures leave out {counted(check.failed, 'image')} that failed."
    if answered.differences:
        yield (
            f"The files differ at {len(answered.differences):,} of the {counted(answered.compared, 'point')} "
            "that several answer. The majority decides, and a tie is unsure."
        )
