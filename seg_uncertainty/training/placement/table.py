"""The search in words."""

from itertools import groupby

from seg_uncertainty.core.console import counted
from seg_uncertainty.training.placement.search import Round
from seg_uncertainty.training.placement.trials import Placement


def described(placement: Placement) -> str:
    parts = (
        f"{p:g}{'' if kind == 'element' else f' {kind}'} after {', '.join(site.name for site in sites)}"
        for (p, kind), sites in groupby(placement, lambda site: (site.p, site.kind))
    )
    return "; ".join(parts) or "only the network's own"


def table(heat: Round) -> list[str]:
    """A row for each trial, the highest AP first."""
    lines = [
        f"{heat.title}: {counted(heat.crops, 'crop')}, {heat.samples} samples",
        f"{'AP':>7}{'mIoU points lost':>19}{'Repeated':>10}  Dropout",
    ]
    for trial in sorted(heat.trials, key=lambda trial: -trial.ap.value):
        loss = f"{100 * trial.loss.value:z.2f} ± {100 * trial.loss.margin:.2f}"
        role = f" ({heat.references[trial.placement]})" if trial.placement in heat.references else ""
        lines.append(f"{trial.ap.value:7.3f}{loss:>19}{trial.cost:10.0%}  {described(trial.placement)}{role}")
    return [*lines, ""]
