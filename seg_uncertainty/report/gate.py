"""Holding a finished run to its requirements."""

from collections.abc import Iterable, Sequence

from seg_uncertainty.core.console import counted, say
from seg_uncertainty.core.errors import LeftOut
from seg_uncertainty.core.requirements import Requirement
from seg_uncertainty.results.reader import Results


def print_requirements(
    requirements: Sequence[Requirement],
    results: Results,
    inputs: int,
    warnings: Iterable[str],
    *,
    masks: bool,
    of: str = "",
) -> list[Requirement]:
    """Print a line for each, `of` any class, and return those not met. A partial run meets none."""
    unmet, missing = [], inputs - results.run_record.images
    left_out = next((message for message in warnings if isinstance(message, LeftOut)), None)
    for requirement in requirements:
        if missing:
            met, grounds = False, f"the figures lack {missing:,} of {counted(inputs, 'image')}"
        elif left_out:
            met, grounds = False, f"the run is not of all the files ({left_out})"
        else:
            met, grounds = (_measured if masks else _estimated)(requirement, results)
        say(f"Required {requirement}{of and f' of {of}'}: {'met' if met else 'NOT MET'}; {grounds}")
        unmet += [requirement] * (not met)
    return unmet


def _measured(requirement: Requirement, results: Results) -> tuple[bool, str]:
    if (value := (results.metrics or {}).get(requirement.figure)) is None:
        return False, "it is undefined for these masks"
    return requirement.allows(value), f"it is {_spelt(value, requirement)}, measured against the masks"


def _estimated(requirement: Requirement, results: Results) -> tuple[bool, str]:
    estimate, end = results.estimate, "low" if requirement.sign.startswith(">") else "high"
    if estimate and not estimate["trusted"]:
        return False, f"the estimate cannot be trusted, because {estimate['reason']}"
    if not estimate or (value := estimate[requirement.figure][end]) is None:
        return False, "these images give no estimate of it"
    return requirement.allows(value), (
        f"it is estimated at {estimate[requirement.figure]['value']:.3f}, and the {end} end of its "
        f"{estimate['coverage']:.0%} interval is {_spelt(value, requirement)}"
    )


def _spelt(value: float, requirement: Requirement) -> str:
    """With enough digits to show on which side of the bound it lies."""
    texts = (f"{value:.{digits}f}" for digits in range(3, 18))
    return next((t for t in texts if requirement.allows(float(t)) == requirement.allows(value)), repr(value))
