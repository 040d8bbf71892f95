"""Successive halving: many sites on a few crops, then rates for the best, then the last few on all crops."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import NamedTuple

from torch import nn

from seg_uncertainty.core.console import progress_bar
from seg_uncertainty.core.errors import InputError, ModelError, warn
from seg_uncertainty.core.options.sampling import SamplingOptions
from seg_uncertainty.inference.crops import spread
from seg_uncertainty.models.dropout import added_dropout, dropout_sites
from seg_uncertainty.training.placement.choice import MAX_LOSS, choose, is_safe, shortlist
from seg_uncertainty.training.placement.crops import Crop
from seg_uncertainty.training.placement.trials import Placement, Site, Trial, Trials, place

DEFAULT_RATE = 0.2
_SITES, _KEPT, _HALVINGS = 14, 3, 3
_FIRST_RATE = 0.1
_RATES = ((0.05, "element"), (0.1, "element"), (0.3, "element"), (0.1, "channel"))
_FEW_SAMPLES, _SAMPLES = 4, 10


class Round(NamedTuple):
    """Trials whose figures compare. `references` names the placements that must be beaten."""

    title: str
    crops: int
    samples: int
    trials: list[Trial]
    references: dict[Placement, str]


def search(
    model: nn.Module,
    crops: Sequence[Crop],
    options: SamplingOptions,
    *,
    classes: int,
    void: int | None = None,
    show: Callable[[Round], object] = id,
) -> Trial:
    """Give `model` the best dropout in place of any that was added, and `show` each round as it ends."""
    given = tuple(Site(entry["site"], entry["p"], entry["kind"]) for entry in added_dropout(model))
    trials = Trials(model, crops, options, classes, void)
    if len(telling := [index for index in range(len(crops)) if trials.has_errors(index)]) < 2:
        raise InputError(
            f"the network makes errors in {len(telling)} of the {len(crops)} labelled crops, and two are "
            "needed to compare placements; give more images that it did not train on, or a smaller --tile"
        )
    default = _default(model, trials)
    references = {default: "default"} if default else {}
    if trials.is_random(given):
        references.setdefault(given, "as given")

    def run(title: str, placements: Sequence[Placement], chosen: Sequence[int], samples: int) -> Round:
        steps = progress_bar(list(dict.fromkeys([*references, *placements])), desc=title.lower())
        done = [trials.run(placement, chosen, samples) for placement in steps]
        return Round(title, len(chosen), samples, done, references)

    def leaders(title: str, placements: Sequence[Placement], divisor: int) -> list[Placement]:
        show(heat := run(title, placements, spread(telling, max(len(crops) // divisor, 4)), _FEW_SAMPLES))
        entered = [trial for trial in heat.trials if trial.placement in placements]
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
    hope = max(final.trials[len(references) :], key=lambda trial: trial.ap.value)
    for _ in range(_HALVINGS):
        if is_safe(hope):
            break
        halved = tuple(site._replace(p=site.p / 2) for site in hope.placement)
        final.trials.append(hope := trials.run(halved, range(len(crops)), _SAMPLES))
    show(final)
    standing, challengers = final.trials[: len(references)], final.trials[len(references) :]
    winner = choose(standing, challengers) or _least_harmful(final.trials)
    place(model, winner.placement)
    return winner


def _default(model: nn.Module, trials: Trials) -> Placement:
    """What `add_dropout` would do; empty where it finds no site that matters."""
    with suppress(ModelError):
        if any(map(trials.trace.reaches_output, names := dropout_sites(model))):
            return _at(names, DEFAULT_RATE)
    return ()


def _least_harmful(trials: Sequence[Trial]) -> Trial:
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
