"""Which trial wins."""

from collections.abc import Sequence

from seg_uncertainty.training.placement.trials import Trial

MAX_LOSS = 0.005  # of mIoU
ALIKE = 0.005  # of AP


def is_safe(trial: Trial) -> bool:
    """Whether it keeps the bound with its margin, as one must that was picked from many."""
    return trial.loss.value + trial.loss.margin <= MAX_LOSS


def best(trials: Sequence[Trial]) -> Trial:
    """The cheapest of those whose AP is like the highest."""
    top = max(trial.ap.value for trial in trials)
    alike = (trial for trial in trials if trial.ap.value >= top - ALIKE)
    return min(alike, key=lambda trial: (trial.cost, -trial.ap.value))


def choose(references: Sequence[Trial], challengers: Sequence[Trial]) -> Trial | None:
    """None if nothing keeps the bound. A reference that keeps it must be beaten by more than the noise."""
    standing = [trial for trial in references if trial.loss.value <= MAX_LOSS]
    winners = [
        trial
        for trial in filter(is_safe, challengers)
        if all((gain := trial.ap - other.ap).value > gain.margin for other in standing)
    ]
    return best(winners) if winners else max(standing, key=lambda trial: trial.ap.value, default=None)


def shortlist(trials: Sequence[Trial], count: int) -> list[Trial]:
    """The best, each at other sites. In an early round only a sure loss counts against one."""
    chosen: list[Trial] = []
    while trials and len(chosen) < count:
        chosen.append(best([t for t in trials if t.loss.value - t.loss.margin <= MAX_LOSS] or trials))
        sites = {site.name for site in chosen[-1].placement}
        trials = [trial for trial in trials if {site.name for site in trial.placement} != sites]
    return chosen
