"""Successive halving: many sites on a few crops, then rates for the best, then the last few on all crops."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from itertools import groupby
from typing import NamedTuple

from torch import nn

from seg_uncertainty.core.console import counted, progress_bar
from seg_uncertainty.core.errors import InputError, ModelError, warn
from seg_uncertainty.core.options.sampling import SamplingOptions
from seg_uncertainty.core.windows import evenly_spaced
from seg_uncertainty.models.dropout import added_dropout, dropout_sites
from seg_uncertainty.training.placement.trials import (
    LabelledCrop,
    Placement,
    PlacementTrial,
    Site,
    Trials,
    place,
)

DEFAULT_RATE = 0.2
MAX_LOSS = 0.005  # of mIoU
ALIKE = 0.005  # of AP
_SITES, _KEPT, _HALVINGS = 14, 3, 3
_FIRST_RATE = 0.1
_RATES = ((0.05, "element"), (0.1, "element"), (0.3, "element"), (0.1, "channel"))
_FEW_SAMPLES, _SAMPLES = 4, 10


class SearchRound(NamedTuple):
    """Trials whose figures compare. `references` names the placements that must be beaten."""

    title: str
    crops: int
    samples: int
    trials: list[PlacementTrial]
    references: dict[Placement, str]


def search(
    model: nn.Module,
    crops: Sequence[LabelledCrop],
    options: SamplingOptions,
    *,
    classes: int,
    void: int | None = None,
    show: Callable[[SearchRound], object] = id,
) -> PlacementTrial:
    """Give `model` the best dropout in place of any that was added, and `show` each round as it ends."""
    given = tuple(Site(entry["site"], entry["p"], entry["kind"]) for entry in added_dropout(model))
    trials = Trials(model, crops, options, classes, void)
    with_errors = [index for index in range(len(crops)) if trials.has_errors(index)]
    if len(with_errors) < 2:
        raise InputError(
            f"the network makes errors in {len(with_errors)} of the {len(crops)} scored crops, and two are "
            "needed to compare placements; give more images that it did not train on, or a smaller --tile"
        )
    default = _default(model, trials)
    references = {default: "default"} if default else {}
    if trials.is_random(given):
        references.setdefault(given, "as given")

    def run(title: str, placements: Sequence[Placement], chosen: Sequence[int], samples: int) -> SearchRound:
        steps = progress_bar(list(dict.fromkeys([*references, *placements])), desc=title.lower())
        done = [trials.run(placement, chosen, samples) for placement in steps]
        return SearchRound(title, len(chosen), samples, done, references)

    def leaders(title: str, placements: Sequence[Placement], divisor: int) -> list[Placement]:
        some_crops = evenly_spaced(with_errors, max(len(crops) // divisor, 4))
        search_round = run(title, placements, some_crops, _FEW_SAMPLES)
        show(search_round)
        entered = [trial for trial in search_round.trials if trial.placement in placements]
        return [trial.placement for trial in shortlist(entered, _KEPT)]

    groups = [*trials.trace.sites(_SITES), *map(_names, references)]
    first = [_at(names, _FIRST_RATE) for names in groups if any(map(trials.trace.reaches_output, names))]
    if not first:
        raise ModelError(f"{type(model).__name__} has no hidden layer that dropout could follow")
    groups = [*map(_names, leaders("Sites", first, 4))]
    groups.append(tuple(dict.fromkeys(name for names in groups[:2] for name in names)))
    second = [
        _at(names, p, kind)
        for names in groups
        for p, kind in _RATES
        if kind == "element" or trials.trace.has_channels(names)
    ]
    last = leaders("Rates", [placement for placement in second if placement not in references], 2)
    final = run("Final", last, range(len(crops)), _SAMPLES)

    # The most promising one may only be too strong.
    promising = max(final.trials[len(references) :], key=lambda trial: trial.ap.value)
    for _ in range(_HALVINGS):
        if is_safe(promising):
            break
        halved = tuple(site._replace(p=site.p / 2) for site in promising.placement)
        promising = trials.run(halved, range(len(crops)), _SAMPLES)
        final.trials.append(promising)
    show(final)
    standing, challengers = final.trials[: len(references)], final.trials[len(references) :]
    winner = choose(standing, challengers) or _least_harmful(final.trials)
    place(model, winner.placement)
    return winner


def _default(model: nn.Module, trials: Trials) -> Placement:
    """What `add_dropout` would do; empty where it finds no site that matters."""
    with suppress(ModelError):
        names = dropout_sites(model)
        if any(map(trials.trace.reaches_output, names)):
            return _at(names, DEFAULT_RATE)
    return ()


def _least_harmful(trials: Sequence[PlacementTrial]) -> PlacementTrial:
    least = min(trials, key=lambda trial: trial.loss.value + trial.loss.margin)
    warn(
        f"no placement surely costs at most {100 * MAX_LOSS:g} points of mIoU, so the least harmful is "
        f"taken, at {100 * least.loss.value:.2f} ± {100 * least.loss.margin:.2f}; check it with `evaluate`, "
        "fine-tune it with `train --init`, or keep the ordinary labels with --one-pass"
    )
    return least


def _at(names: Sequence[str], p: float, kind: str = "element") -> Placement:
    return tuple(Site(name, p, kind) for name in names)


def _names(placement: Placement) -> tuple[str, ...]:
    return tuple(site.name for site in placement)


def is_safe(trial: PlacementTrial) -> bool:
    """Whether it keeps the bound with its margin, as one must that was picked from many."""
    return trial.loss.value + trial.loss.margin <= MAX_LOSS


def best(trials: Sequence[PlacementTrial]) -> PlacementTrial:
    """The cheapest of those whose AP is like the highest."""
    top = max(trial.ap.value for trial in trials)
    alike = (trial for trial in trials if trial.ap.value >= top - ALIKE)
    return min(alike, key=lambda trial: (trial.cost, -trial.ap.value))


def choose(
    references: Sequence[PlacementTrial], challengers: Sequence[PlacementTrial]
) -> PlacementTrial | None:
    """None if nothing keeps the bound. A reference that keeps it must be beaten by more than the noise."""
    standing = [trial for trial in references if trial.loss.value <= MAX_LOSS]
    winners = [
        trial for trial in filter(is_safe, challengers) if all(_beats(trial, other) for other in standing)
    ]
    if winners:
        return best(winners)
    return max(standing, key=lambda trial: trial.ap.value, default=None)


def _beats(trial: PlacementTrial, other: PlacementTrial) -> bool:
    gain = trial.ap - other.ap
    return gain.value > gain.margin


def shortlist(trials: Sequence[PlacementTrial], count: int) -> list[PlacementTrial]:
    """The best, each at other sites. In an early round only a sure loss counts against one."""
    chosen: list[PlacementTrial] = []
    while trials and len(chosen) < count:
        chosen.append(best([t for t in trials if t.loss.value - t.loss.margin <= MAX_LOSS] or trials))
        sites = {site.name for site in chosen[-1].placement}
        trials = [trial for trial in trials if {site.name for site in trial.placement} != sites]
    return chosen


def described(placement: Placement) -> str:
    phrases = (
        f"{p:g}{'' if kind == 'element' else f' {kind}'} after {', '.join(site.name for site in sites)}"
        for (p, kind), sites in groupby(placement, lambda site: (site.p, site.kind))
    )
    return "; ".join(phrases) or "only the network's own"


def table(search_round: SearchRound) -> list[str]:
    """A row for each trial, the highest AP first."""
    lines = [
        f"{search_round.title}: {counted(search_round.crops, 'crop')}, {search_round.samples} samples",
        f"{'AP':>7}{'mIoU points lost':>19}{'Repeated':>10}  Dropout",
    ]
    for trial in sorted(search_round.trials, key=lambda trial: -trial.ap.value):
        loss = f"{100 * trial.loss.value:z.2f} ± {100 * trial.loss.margin:.2f}"
        role = (
            f" ({search_round.references[trial.placement]})"
            if trial.placement in search_round.references
            else ""
        )
        lines.append(f"{trial.ap.value:7.3f}{loss:>19}{trial.cost:10.0%}  {described(trial.placement)}{role}")
    return [*lines, ""]
