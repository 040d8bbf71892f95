"""How often a spot check's intervals hold, how wide they are, and what its guide gains.

    python -m tools.studies spot-checks DATA WORK [--sets SET ...] [--cases CASE ...] [--part first]

DATA holds camvid/, wounds/, cells/ and ultrasound/ with their saved outputs. WORK keeps their result folders.
The masks answer many draws of the product's own design, and the product's estimator reads them. Choose
settings with --part first, which also takes other draws, and leave the whole sets to check them.
"""

import argparse
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import redirect_stdout
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np

from seg_uncertainty.core.classes import VOID
from seg_uncertainty.core.windows import whole
from seg_uncertainty.metrics.counts import folder_figures
from seg_uncertainty.metrics.survey import StratifiedSample
from seg_uncertainty.spot_check.design import CellSums, Design, DesignName
from seg_uncertainty.spot_check.figures import Figures
from seg_uncertainty.spot_check.guide import Guide, doubt_of, pixels_by_place, places_of
from tools import header, row
from tools.studies.data import read
from tools.studies.sets import SAVED, load_set, name_of

COVERAGE = 0.9
_SURE = 0.001


class Frame(NamedTuple):
    labels: np.ndarray
    doubt: np.ndarray
    truth: np.ndarray


# From a frame, its number and the number of classes to a frame that is harder to check.
Damage = Callable[[Frame, int, int], Frame]


def useless(frame: Frame, number: int, classes: int) -> Frame:
    noise = np.random.default_rng(number).random(frame.doubt.shape, np.float32)
    return frame._replace(doubt=noise * (1 - 1 / classes))


def inverted(frame: Frame, number: int, classes: int) -> Frame:
    return frame._replace(doubt=(1 - 1 / classes - frame.doubt).clip(0))


def wrong_and_sure(relabel: Callable[[np.ndarray, int], np.ndarray]) -> Damage:
    """Every third frame gets other labels, and next to no doubt."""

    def damage(frame: Frame, number: int, classes: int) -> Frame:
        if number % 3:
            return frame
        return Frame(relabel(frame.labels, classes), np.full_like(frame.doubt, _SURE), frame.truth)

    return damage


@dataclass(frozen=True)
class Case:
    """`answered` of `count` questions. With no `design`, the points are drawn evenly over all pixels."""

    design: DesignName | None = "guided"
    count: int = 300
    answered: int = 300
    damage: Damage = lambda frame, *_: frame


CASES = {
    "guided": Case(),
    "100": Case(count=100, answered=100),
    "stopped": Case(answered=100),
    "useless": Case(damage=useless),
    "inverted": Case(damage=inverted),
    "moved": Case(damage=wrong_and_sure(lambda each, _: np.roll(each, np.array(each.shape) // 3, (0, 1)))),
    "blank": Case(damage=wrong_and_sure(lambda each, _: np.zeros_like(each))),
    "swapped": Case(damage=wrong_and_sure(lambda each, classes: (each + 1) % classes)),
    "stratified": Case("stratified"),
    "random": Case(None),
}


class Population:
    """All pixels of a set, in the order in which a design ranks them."""

    def __init__(self, frames: Sequence[Frame], classes: int, case: Case) -> None:
        frames = [case.damage(frame, number, classes) for number, frame in enumerate(frames)]
        places = [places_of(whole(frame.labels.shape), frame.labels.shape) for frame in frames]
        pairs = list(zip(frames, places, strict=True))
        guide = Guide(sum(pixels_by_place(frame.labels, at, classes) for frame, at in pairs))
        sums, cells = CellSums(classes), []
        for frame, at in pairs:
            rating = guide.rate(frame.labels, frame.doubt, at)
            sums.add(rating)
            cells.append(rating.cell.ravel())
        design = Design.of(sums, case.design or "stratified", case.count)
        strata = design.stratum_of_cell.astype(np.int16)[np.concatenate(cells)]
        self._truth = np.concatenate([frame.truth.ravel() for frame in frames])[
            np.argsort(strata, stable=True)
        ]
        self._starts = design.pixels.cumsum() - design.pixels
        self._design, self._classes, self._case = design, classes, case

        self.counts = np.zeros((3, classes))
        for mapped, truth in zip(design.mapped, np.split(self._truth, self._starts[1:]), strict=True):
            true = np.bincount(truth[truth != VOID], minlength=classes)
            self.counts[:2, mapped] += true.sum(), true[mapped]
            self.counts[2] += true

    def sample(self, seed: int) -> StratifiedSample:
        design, answered = self._design, self._case.answered
        if self._case.design:
            strata, ranks = design.draw(answered, seed)
            pixels = self._starts[strata] + ranks
        else:
            pixels = np.random.default_rng(seed).integers(len(self._truth), size=answered)
            strata = np.searchsorted(self._starts, pixels, "right") - 1
        totals, labels = design.pixels.astype(float), self._truth[pixels].astype(int)
        guided = self._case.design == "guided"
        return StratifiedSample(
            self._classes, design.mapped, totals, strata, labels, np.ones(answered), guided
        )


def scores(population: Population, seeds: range, with_areas: bool) -> list[str]:
    """For the accuracy and the mIoU: the RMS error, the coverage, and the half-width over that error."""
    classes = population.counts.shape[1]
    truth = np.array([*folder_figures(population.counts)[:2], *(population.counts[2] if with_areas else ())])
    estimates = []
    for seed in seeds:
        sample = population.sample(seed)
        figures = Figures(sample, sample, COVERAGE)
        areas = map(figures.area, range(classes)) if with_areas else ()
        estimates.append([figures.accuracy(), figures.miou(), *areas])
    value, low, high, _ = np.moveaxis(np.array(estimates), -1, 0)
    error = np.sqrt(((value - truth) ** 2).mean(axis=0))
    covered = ((low <= truth) & (truth <= high)).mean(axis=0)
    width = (high - low).mean(axis=0) / 2 / error
    cells = [[f"{error[at]:.4f}", f"{covered[at]:.1%}", f"{width[at]:.2f}"] for at in range(2)]
    return [*cells[0], *cells[1], f"{covered[2:].mean():.1%}" if with_areas else "–"]


def frames_of(name: str, options: argparse.Namespace) -> Iterator[Frame]:
    data = load_set(name, options)
    with redirect_stdout(sys.stderr):
        results = data.evaluate("plain", data.images, keep_maps="confidence")
    parts = {"whole": data.images, "first": data.halves[0], "second": data.halves[1]}
    for image in map(name_of, parts[options.part]):
        truth = read(next(data.masks.glob(f"{image}.*"))).astype(np.int8)
        doubt = doubt_of("confidence", results.map(image, "confidence"), len(results.classes))
        yield Frame(results.labels(image).astype(np.int16), doubt, np.where(truth == data.void, VOID, truth))


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("data", type=Path)
    parser.add_argument("work", type=Path)
    parser.add_argument("--sets", nargs="+", choices=SAVED, default=SAVED)
    parser.add_argument("--cases", nargs="+", choices=CASES, default=CASES)
    parser.add_argument("--part", choices=("whole", "first", "second"), default="whole")
    parser.add_argument("--draws", type=int, default=500)
    parser.add_argument("--no-areas", action="store_true", help="skip the areas, which take most of the time")


def run(options: argparse.Namespace) -> None:
    first = 10**6 if options.part == "first" else 0
    seeds = range(first, first + options.draws)
    columns = [
        f"{figure}: {score}" for figure in ("Accuracy", "mIoU") for score in ("error", "holds", "width")
    ]
    header("Set", "Case", *columns, "Areas: hold")
    for name in options.sets:
        frames = list(frames_of(name, options))
        classes = 1 + max(int(frame.labels.max()) for frame in frames)
        for case in options.cases:
            population = Population(frames, classes, CASES[case])
            row([name, case, *scores(population, seeds, not options.no_areas)])
