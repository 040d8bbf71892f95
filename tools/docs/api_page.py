"""The text of docs/api.md: the signature and the docstring of each public name, and of its members."""

import inspect
import re
import textwrap
from collections.abc import Iterator
from types import ModuleType
from typing import Any

import seg_uncertainty as su
from tools.docs.markdown_text import code_block, plain, table

INTRODUCTION = """\
# Python names

These are the public names, which `seg_uncertainty.__all__` lists. Every other module is private.
`help(su.NAME)` gives the same text, and [the Python interface](python.md) shows how the names work
together.

The examples run as tests. They assume `import seg_uncertainty as su`, a small `network`, its checkpoint
in `run`, and the folders `images` and `masks`."""

# The classes that users make themselves. Functions return the others.
_CONSTRUCTED = ("EpistemicEvaluator", "Segmenter", "UncertaintyMetrics")
# In the source of a class, this comment ends its public members.
_END_OF_PUBLIC = "# The members below are for the package's own features."


def api_page() -> str:
    contents = " · ".join(f"[`{name}`](#{name.lower()})" for name in _public_names(su))
    return "\n\n".join([INTRODUCTION, contents, *_sections(su)])


def _public_names(owner: ModuleType | type) -> list[str]:
    if isinstance(owner, ModuleType):
        names = sorted(owner.__all__, key=str.lower)
    else:
        ours = [base for base in owner.__mro__ if base.__module__.startswith("seg_uncertainty.")]
        members = {name: member for base in reversed(ours) for name, member in vars(base).items()}
        internal = _internal_members(owner)
        names = [name for name in members if hasattr(members[name], "__get__") and name not in internal]
    return [name for name in names if not name.startswith("_")]


def _internal_members(owner: type) -> list[str]:
    _, _, source = inspect.getsource(owner).partition(_END_OF_PUBLIC)
    return re.findall(r"^    def (\w+)", source, re.MULTILINE)


def _sections(owner: ModuleType | type, prefix: str = "") -> Iterator[str]:
    for name in _public_names(owner):
        value = getattr(owner, name)
        if isinstance(value, property) and not value.__doc__:
            continue  # the class's table of attributes explains it
        yield f"{'###' if prefix else '##'} `{prefix}{name}`"
        yield from _command(name, value) if hasattr(value, "command") else _description(name, value)
        if isinstance(value, ModuleType | type):
            yield from _sections(value, f"{name}.")


def _command(name: str, function: Any) -> Iterator[str]:
    """The keywords of a command's function are its flags, which have their own page."""
    parameters = inspect.signature(function).parameters.values()
    required = [each for each in parameters if each.default is each.empty]
    others = inspect.Parameter("options", inspect.Parameter.VAR_KEYWORD)
    yield code_block("python", f"{name}{inspect.Signature([*required, others])}")
    yield from _paragraphs(function.__doc__.partition("\n\nArgs:")[0])
    command = function.command.name
    yield f"Its keywords are [the flags of `{command}`](flags.md#{command}), with `_` in place of `-`."


def _description(name: str, value: Any) -> Iterator[str]:
    if inspect.isfunction(value) or inspect.ismethod(value) or name in _CONSTRUCTED:
        yield code_block("python", f"{name}{_bare_signature(value)}")
    yield from _paragraphs(value.__doc__)
    if name in _CONSTRUCTED:
        yield from _paragraphs(value.__init__.__doc__)


def _bare_signature(function: Any) -> inspect.Signature:
    given = inspect.signature(function).parameters.values()
    return inspect.Signature([each.replace(annotation=each.empty) for each in given if each.name != "self"])


def _paragraphs(docstring: str | None) -> Iterator[str]:
    for paragraph in filter(None, _dedented(docstring or "").split("\n\n")):
        title, _, body = paragraph.partition("\n")
        if title.startswith(">>>"):
            yield f"```pycon\n{paragraph}\n```"
        elif title in ("Args:", "Attributes:"):
            entries = [entry.split(": ", 1) for entry in re.split(r"\n(?=\S)", textwrap.dedent(body))]
            rows = [(f"`{names.replace(', ', '`, `')}`", plain(meaning)) for names, meaning in entries]
            yield table(("Argument" if title == "Args:" else "Attribute", "Meaning"), rows)
        else:
            yield plain(paragraph)


def _dedented(docstring: str) -> str:
    """A generated docstring may start with its arguments, whose indentation tells them apart."""
    return docstring if docstring.startswith("Args:") else inspect.cleandoc(docstring)
