"""Whether the new network is better than the old one, by masks or by answers that taught neither."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Literal

import numpy as np
from pydantic import BaseModel

from seg_uncertainty.calibration.estimates import COVERAGE, FIGURES
from seg_uncertainty.comparison.difference import LEAST_DIFFERENCE, compare_results, verdict_of
from seg_uncertainty.core.classes import UNSURE, VOID, LabelCode
from seg_uncertainty.core.console import counted
from seg_uncertainty.core.errors import InputError
from seg_uncertainty.core.windows import Window
from seg_uncertainty.data.answers import Answer
from seg_uncertainty.metrics.paired_survey import PairedSample
from seg_uncertainty.results.reader import Results
from seg_uncertainty.results.records import ImageRecord

Verdict = Literal["better", "worse", "same", "unclear", "unverified"]
_VERDICTS: dict[str, Verdict] = {"a": "worse", "b": "better", "same": "same", "unclear": "unclear"}


class VerifiedChange(BaseModel):
    """One figure of both networks. `low` and `high` bound the `difference`, if there is enough data."""

    before: float | None
    after: float | None
    difference: float | None
    low: float | None
    high: float | None


class Outcome(BaseModel):
    """`scored` counts the images with masks, or the answers, as the `basis` says."""

    verified: bool = False
    verdict: Verdict = "unverified"
    basis: Literal["masks", "answers"] | None = None
    scored: int = 0
    coverage: float = COVERAGE
    pixel_accuracy: VerifiedChange | None = None
    miou: VerifiedChange | None = None
    mean_dice: VerifiedChange | None = None

    def sentence(self) -> str:
        miou = self.miou
        if miou is None or miou.difference is None:
            return "The gain is unverified: there are no masks or answers to score the new network on."
        basis = counted(self.scored, "validation image" if self.basis == "masks" else "answer")
        figures = f"on {basis}, the mIoU went from {miou.before:.3f} to {miou.after:.3f}"
        if miou.low is None:
            return f"The gain is unverified, as there is too little for an interval: {figures}."
        if self.verdict == "unclear":
            # The two figures would suggest an answer that the data do not give.
            return (
                f"It is unclear which network is better: on {basis}, the change in mIoU lies between "
                f"{miou.low:+z.3f} and {miou.high:+z.3f} ({self.coverage:.0%} interval)."
            )
        opening = {
            "better": "The new network is better",
            "worse": "The new network is worse",
            "same": f"The networks differ by less than {LEAST_DIFFERENCE:g}",
        }[self.verdict]
        interval = f"{self.coverage:.0%} interval {miou.low:+z.3f} to {miou.high:+z.3f}"
        return f"{opening}: {figures}, a change of {miou.difference:+z.3f} ({interval})."


def on_masks(before: Results, after: Results) -> Outcome:
    comparison = compare_results(before, after, paired=True)
    rows = {name: comparison[name] for name in FIGURES}
    changes = {name: VerifiedChange(before=row["a"], after=row["b"], **row) for name, row in rows.items()}
    return _outcome("masks", comparison["a"]["images"], changes)


def on_answers(before: Results, after: Results, answers: Sequence[Answer]) -> Outcome:
    """Those that are unsure, or lie where there is no prediction, are left out."""
    answers = [answer for answer in answers if answer.label != UNSURE]
    labels = np.stack([_labels_at(results, answers) for results in (before, after)])
    true = np.array([answer.label for answer in answers], int)
    weights = np.array([1 / answer.chance for answer in answers])
    known = (labels != VOID).all(axis=0)
    if not (true[known] >= 0).any():
        return Outcome()
    sample = PairedSample(pair_sizes(before, after), labels[:, known], true[known], weights[known])
    void = before.run_record.void_class
    figures = sample.figures(COVERAGE, None if void is None else before.classes.ids.index(void))
    changes = {
        name: VerifiedChange(before=first, after=second, difference=second - first, low=low, high=high)
        for name, (first, second, low, high) in zip(FIGURES, figures.T.tolist(), strict=True)
    }
    return _outcome("answers", int(known.sum()), changes)


def pair_sizes(before: Results, after: Results) -> np.ndarray:
    """`(K, K)`: how many pixels have each pair of labels."""
    classes = len(before.classes)
    code = LabelCode(before.classes, None)
    sizes = np.zeros(classes**2, np.int64)
    shared = {record.name for record in after.records()}
    for record in (record for record in before.records() if record.name in shared):
        with before.open_labels(record) as one, after.open_labels(record) as other:
            for block in one.blocks():
                first, second = (code.decode(each.read(block)[0]).astype(int) for each in (one, other))
                pairs = (first * classes + second)[(first != VOID) & (second != VOID)]
                sizes += np.bincount(pairs, minlength=classes**2)
    return sizes.reshape(classes, classes)


def _outcome(basis: Literal["masks", "answers"], scored: int, changes: dict[str, VerifiedChange]) -> Outcome:
    miou = changes["miou"]
    verified = miou.low is not None
    verdict = _VERDICTS[verdict_of(miou.model_dump())] if verified else "unverified"
    return Outcome.model_validate(
        {"verified": verified, "verdict": verdict, "basis": basis, "scored": scored, **changes}
    )


def _labels_at(results: Results, answers: Sequence[Answer]) -> np.ndarray:
    """VOID for an input that failed."""
    numbers = defaultdict(list)
    for number, answer in enumerate(answers):
        numbers[answer.name].append(number)
    code = LabelCode(results.classes, None)
    labels = np.full(len(answers), VOID)
    for record in results.records():
        if record.name in numbers:
            with results.open_labels(record) as saved:
                for number in numbers[record.name]:
                    labels[number] = code.decode(saved.read(_pixel_of(answers[number], record))[0]).item()
    return labels


def _pixel_of(answer: Answer, record: ImageRecord) -> Window:
    if len(answer.index) != len(record.shape) or np.greater_equal(answer.index, record.shape).any():
        raise InputError(
            f"the point {answer.id[:60]} lies outside {record.file}; give the images that `ask` drew its "
            "points from, with the same options"
        )
    return tuple(slice(at, at + 1) for at in answer.index)
