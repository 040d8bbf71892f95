"""The templates of our pages. Whatever they are given is escaped, so users' text stays text."""

from functools import cache

import jinja2

from seg_uncertainty.report.figures import FIGURES
from seg_uncertainty.report.verdict import score_title


@cache
def template(name: str) -> jinja2.Template:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("seg_uncertainty.report"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.globals["FIGURES"] = FIGURES
    environment.filters["score_title"] = score_title
    environment.filters["show"] = lambda value, spec: "–" if value is None else format(value, spec)
    return environment.get_template(name)
