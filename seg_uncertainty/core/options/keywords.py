"""Giving a function the keywords of a group of options, for editors, `help()` and notebooks."""

import difflib
import functools
import inspect
import textwrap
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Concatenate, ParamSpec, TypeVar

from seg_uncertainty.core.options.base import Options, usage_of

Keywords = ParamSpec("Keywords")
Group = TypeVar("Group", bound=Options)
Owner = TypeVar("Owner")


def positionals(group: type[Options]) -> list[str]:
    return [name for name, field in group.model_fields.items() if usage_of(field).positional]


def bind(group: type[Options], arguments: Sequence[Any], keywords: Mapping[str, Any]) -> dict[str, Any]:
    """A call's values by name. Raises TypeError for a call that a written-out signature would refuse."""
    fields, names = group.model_fields, positionals(group)
    if len(arguments) > len(names) or keywords.keys() & names[: len(arguments)]:
        raise TypeError(
            f"too many positional arguments; only {', '.join(names) or 'keywords'} may be given so"
        )
    values = dict(zip(names, arguments, strict=False)) | dict(keywords)
    for name in values.keys() - fields.keys():
        close = difflib.get_close_matches(name, fields, n=1)
        hint = f"; did you mean {close[0]!r}?" if close else ""
        raise TypeError(f"unexpected keyword {name!r}{hint}")
    for name, field in fields.items():
        if field.is_required() and values.get(name) is None:
            raise TypeError(f"missing the keyword {name!r}")
    return values


def document(function: Any, group: type[Options], *, method: bool = False) -> None:
    """Spell out the options, with their defaults and help, in a function's signature and docstring."""
    by_position, by_keyword = inspect.Parameter.POSITIONAL_OR_KEYWORD, inspect.Parameter.KEYWORD_ONLY
    parameters = [inspect.Parameter("self", by_position)] if method else []
    lines = ["Args:"]
    fields = group.model_fields
    for name in sorted(
        fields, key=lambda name: (name not in positionals(group), not fields[name].is_required())
    ):
        field = fields[name]
        kind = by_position if usage_of(field).positional else by_keyword
        default = inspect.Parameter.empty if field.is_required() else field.default
        parameters.append(inspect.Parameter(name, kind, default=default))
        text = f"{name}: {field.description}"
        lines += textwrap.wrap(text, 100, initial_indent=" " * 4, subsequent_indent=" " * 8)
    function.__signature__ = inspect.Signature(parameters)
    function.__doc__ = "\n\n".join(filter(None, [inspect.cleandoc(function.__doc__ or ""), "\n".join(lines)]))


def initialized_by(
    group: Callable[Keywords, Group],
    make: Callable[[Any, dict[str, Any]], Group] | None = None,
) -> Callable[[Callable[[Owner, Group], None]], Callable[Concatenate[Owner, Keywords], None]]:
    """For an `__init__` that takes a group of options, whose callers give them as keywords.

    `make` builds the group from those keywords, where they need converting first.
    """
    kind: Any = group

    def decorate(initialize: Callable[[Owner, Group], None]) -> Any:
        @functools.wraps(initialize)
        def from_keywords(self: Owner, *arguments: Any, **keywords: Any) -> None:
            values = bind(kind, arguments, keywords)
            initialize(self, make(kind, values) if make else kind(**values))

        document(from_keywords, kind, method=True)
        return from_keywords

    return decorate
