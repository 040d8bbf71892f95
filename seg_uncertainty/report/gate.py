"""Holding a finished run to its requirements."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict
from typing import Any

from seg_uncertainty.core.console import counted, say
from seg_uncertainty.core.errors import LeftOut
from seg_uncertainty.core.requirements import Requirement
from seg_uncertainty.report.figures import FIGURES
from seg_uncertainty.results.reader import Results
from seg_uncertainty.results.records import RequirementRecord

_NO_ESTIMATE = "these images give no estimate of it"


def check_requirements(
    requirements: Sequence[Requirement], results: Results, inputs: int, warnings: Iterable[str]
) -> list[RequirementRecord]:
    """By the masks if there are any, and otherwise by the estimate. A partial run meets none."""
    checked, missing = [], inputs - results.run_record.images
    left_out = next((message for message in warnings if isinstance(message, LeftOut)), None)
    for requirement in requirements:
        if missing:
            met, grounds = False, f"the figures lack {missing:,} of {counted(inputs, 'image')}"
        elif left_out:
            met, grounds = False, f"the run is not of all the files ({left_out})"
        else:
            met, grounds = (_measured if results.metrics else _estimated)(requirement, results)
        checked.append(RequirementRecord(**asdict(requirement), met=met, grounds=grounds))
    return checked


def print_requirements(checked: Iterable[RequirementRecord], of: str = "") -> list[Requirement]:
    """Print a line for each, `of` any class, and return those not met."""
    unmet = []
    for each in checked:
        requirement = Requirement(each.figure, each.sign, each.bound)
        say(f"Required {requirement}{of and f' of {of}'}: {'met' if each.met else 'NOT MET'}; {each.grounds}")
        unmet += [requirement] * (not each.met)
    return unmet


def _measured(requirement: Requirement, results: Results) -> tuple[bool, str]:
    if (value := (results.metrics or {}).get(requirement.figure)) is None:
        return False, "it is undefined for these masks"
    return requirement.allows(value), f"it is {_spelt(value, requirement)}, measured against the masks"


def _estimated(requirement: Requirement, results: Results) -> tuple[bool, str]:
    estimate = results.estimate
    if not estimate:
        return False, _NO_ESTIMATE
    if not estimate["trusted"]:
        return False, f"the estimate cannot be trusted, because {estimate['reason']}"
    return at_cautious_end(requirement, estimate)


def at_cautious_end(requirement: Requirement, estimate: Mapping[str, Any]) -> tuple[bool, str]:
    """Whether all of the figure's interval meets it, and why. `estimate` may also be an assessment."""
    end = "low" if requirement.sign.startswith(">") else "high"
    figure = estimate.get(requirement.figure, {})
    if (value := figure.get(end)) is None:
        return False, _NO_ESTIMATE
    estimated = FIGURES[requirement.figure].written(figure["value"])
    return requirement.allows(value), (
        f"it is estimated at {estimated}, and the {end} end of its "
        f"{100 * estimate['coverage']:g}% interval is {_spelt(value, requirement)}"
    )


def _spelt(value: float, requirement: Requirement) -> str:
    """With enough digits to show on which side of the bound it lies."""
    allowed = requirement.allows(value)
    digits = next((each for each in range(3, 17) if requirement.allows(round(value, each)) == allowed), 17)
    return FIGURES[requirement.figure].written(value, digits)
