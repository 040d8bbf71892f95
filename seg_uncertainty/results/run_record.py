"""What run.json must look like for us to act on it."""

import inspect
import re
from collections.abc import Mapping
from typing import Any

from seg_uncertainty.core.errors import InputError
from seg_uncertainty.core.options.results import checked_limits


def _is_scale(scale: Any) -> bool:
    if not _fits(
        scale, {"title": str, "low": int | float, "high": int | float, "log": bool, "reversed": bool}
    ):
        return False
    try:
        low, _ = checked_limits((scale["low"], scale["high"]))
    except InputError:
        return False
    return len(scale) == 5 and len(scale["title"]) < 200 and (low > 0 or not scale["log"])


def _is_color(value: Any) -> bool:
    return isinstance(value, str) and bool(re.fullmatch("#[0-9a-f]{6}", value))


def _is_map(value: Any) -> bool:
    """Its name is part of a path."""
    return isinstance(value, str) and value.isidentifier() and len(value) < 100


_STARTED = {
    "status": lambda status: status in ("running", "finished"),
    "identity": dict,
    "classes": [{"id": int, "name": str, "color": _is_color}],
    "void": int,
    "style": {"map": _is_map, "colormap": str},
}
_FINISHED = {
    "images": int,
    "failed": [{"file": str, "error": str}],
    "maps": [_is_map],
    "ranked_by": _is_map,
    "scales": lambda scales: isinstance(scales, dict) and all(map(_is_scale, scales.values())),
}
_OPTIONAL = {
    "redraw": bool,
    "chosen": bool,
    "background": int | None,
    "void_class": int,
    "best_order": _is_map,
    "device": str,
    "sampling": dict | None,
    "stale": [str],
    "warnings": [str],
}


def damaged_key(run: Mapping[str, Any]) -> str | None:
    """The first key that is missing, or holds something that we never write there."""
    required = _STARTED | (_FINISHED if run.get("status") == "finished" else {})
    for key, form in (_STARTED | _FINISHED | _OPTIONAL).items():
        if not (_fits(run[key], form) if key in run else key not in required):
            return key
    return None


def _fits(value: Any, form: Any) -> bool:
    """A form is a type, a test, a list of one form, or the forms of a mapping's keys."""
    if isinstance(form, list):
        return isinstance(value, list) and all(_fits(item, form[0]) for item in value)
    if isinstance(form, dict):
        return isinstance(value, dict) and all(key in value and _fits(value[key], form[key]) for key in form)
    return form(value) if inspect.isfunction(form) else isinstance(value, form)
