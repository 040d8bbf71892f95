"""An assessment in plain words, and its page, which loads nothing."""

from collections.abc import Iterator

from seg_uncertainty.core.console import counted
from seg_uncertainty.report.figures import FIGURES
from seg_uncertainty.report.templating import template
from seg_uncertainty.spot_check.check import Check
from seg_uncertainty.spot_check.figures import Json

# The terminal lists the classes up to so many.
_LISTED_CLASSES = 20
_HECTARE = 10_000


def assessment_page(assessment: Json, check: Check) -> str:
    return template("assessment.html").render(
        assessment=assessment,
        colors={each.id: each.color for each in check.classes},
        area=_AreaWriter(assessment),
        percent=f"{100 * assessment['coverage']:g}%",
        counted=counted,
    )


def summary_lines(assessment: Json) -> Iterator[str]:
    answers, percent = counted(assessment["answered"], "answer"), f"{100 * assessment['coverage']:g}%"
    yield f"From {answers}, with {percent} intervals:"
    for key, kind in FIGURES.items():
        if (figure := assessment.get(key)) and figure["value"] is not None:
            value, low, high = (kind.written(figure[end]) for end in ("value", "low", "high"))
            yield f"  {kind.title}: {value} ({low} to {high})"
    if len(assessment["classes"]) > _LISTED_CLASSES:
        return
    area = _AreaWriter(assessment)
    for row in assessment["classes"]:
        value, low, high, error = map(area, row["area"].values())
        yield f"  area of {row['name']}: {value} {area.unit} ({low} to {high}; standard error {error})"


class _AreaWriter:
    """Writes all areas in one unit, with the decimals that the best known one needs."""

    def __init__(self, assessment: Json) -> None:
        rows = assessment["classes"]
        self.unit, self._factor = rows[0]["unit"], 1.0
        if self.unit == "m²" and sum(row["mapped_area"] for row in rows) >= 100 * _HECTARE:
            self.unit, self._factor = "ha", 1 / _HECTARE
        least = self._factor * min(filter(None, (row["area"]["standard_error"] for row in rows)), default=1)
        self._decimals = next((digits for digits in range(6) if least * 10**digits >= 10), 6)

    def __call__(self, area: float) -> str:
        return f"{area * self._factor:,.{self._decimals}f}"
