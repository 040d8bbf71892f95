"""MkDocs hooks: the pages that lie outside docs/, and the reference, which is generated from the code."""

import argparse
import inspect
import posixpath
import re
import textwrap
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType
from typing import Any

from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files
from mkdocs.structure.pages import Page

import seg_uncertainty
from seg_uncertainty.cli import COMMANDS
from seg_uncertainty.cli.flags import build_parser

ROOT = Path(__file__).resolve().parents[2]
# A file's path in the repository, and its page.
OUTSIDE = {
    "README.md": "index.md",
    "CHANGELOG.md": "changelog.md",
    "CONTRIBUTING.md": "contributing.md",
    "LICENSE": "licence.md",
    "data/README.md": "demo-data.md",
}


def on_files(files: Files, config: MkDocsConfig) -> Files:
    for path, page in OUTSIDE.items():
        text = (ROOT / path).read_text(encoding="utf-8")
        text = text if path.endswith(".md") else f"# Licence\n\n```text\n{text}\n```\n"
        files.append(File.generated(config, page, content=text))
    return files


def on_page_markdown(markdown: str, page: Page, **_: object) -> str:
    name = page.file.src_uri
    path = next((path for path, own in OUTSIDE.items() if own == name), f"docs/{name}")
    reference = {"flags.md": flags, "api.md": names}.get(name, tuple)
    return "\n\n".join([relinked(markdown, path), *reference()])


def relinked(markdown: str, path: str) -> str:
    """Turn the links of the file at `path`, which work in the repository, into the site's."""

    def on_site(link: re.Match[str]) -> str:
        target = posixpath.normpath(posixpath.join(posixpath.dirname(path), link[0]))
        return OUTSIDE.get(target) or posixpath.relpath(target, "docs")

    return re.sub(r"(?<=\]\()[\w./-]+(?=[#)])", on_site, markdown)


def flags() -> Iterator[str]:
    """What each command's `--help` says."""
    for name, command in COMMANDS.items():
        parser = build_parser(command, f"seg-uncertainty {name}")
        yield f"## {name}\n\n{command.summary}\n\n```text\n{_wrapped(parser.usage or '')}\n```"
        rows = [
            f"| {_spelling(action)} | {_plain(action.help % {})} |"
            for group in parser._action_groups
            for action in group._group_actions
            if action.help and action.help != argparse.SUPPRESS and action.dest not in ("help", "version")
        ]
        yield "\n".join(["| Flag | Meaning |", "|---|---|", *rows])


def _spelling(action: argparse.Action) -> str:
    flag, value = "".join(action.option_strings), str(action.metavar or action.dest.upper())
    value = "" if action.nargs == 0 or value == "{true,false}" else value
    words = [f"`{word}`" for word in value.strip("{}").split(",") if word]
    return f"**`{flag}`** " * bool(flag) + ", ".join(words) + " …" * (action.nargs == "+")


def names(owner: ModuleType | type = seg_uncertainty, prefix: str = "") -> Iterator[str]:
    """The signature and the docstring of each public name, and of its members."""
    if isinstance(owner, ModuleType):
        public = sorted(owner.__all__, key=str.lower)
    else:
        ours = [base for base in owner.__mro__ if base.__module__.startswith("seg_uncertainty.")]
        members = {name: member for base in reversed(ours) for name, member in vars(base).items()}
        public = [name for name, member in members.items() if hasattr(member, "__get__")]
    for name in (name for name in public if not name.startswith("_")):
        value = getattr(owner, name)
        yield f"{'###' if prefix else '##'} `{prefix}{name}`"
        if (
            inspect.isfunction(value)
            or inspect.ismethod(value)
            or value in (seg_uncertainty.EpistemicEvaluator, seg_uncertainty.UncertaintyMetrics)
        ):
            yield f"```python\n{_signature(name, value)}\n```"
        yield from _docstring(inspect.getdoc(value) or "")
        if value is seg_uncertainty.EpistemicEvaluator:
            yield from _docstring(inspect.getdoc(value.__init__) or "")
        if isinstance(value, ModuleType | type):
            yield from names(value, f"{name}.")


def _signature(name: str, function: Any) -> str:
    given = inspect.signature(function).parameters.values()
    bare = inspect.Signature([each.replace(annotation=each.empty) for each in given if each.name != "self"])
    return _wrapped(f"{name}{bare}")


def _wrapped(code: str) -> str:
    return textwrap.fill(code, 80, subsequent_indent="    ", break_on_hyphens=False)


def _docstring(text: str) -> Iterator[str]:
    for paragraph in text.split("\n\n"):
        title, _, body = paragraph.partition("\n")
        if title.startswith(">>>"):
            yield f"```pycon\n{paragraph}\n```"
        elif title in ("Args:", "Attributes:"):
            entries = (entry.split(": ", 1) for entry in re.split(r"\n(?=\S)", textwrap.dedent(body)))
            rows = (f"| `{name.replace(', ', '`, `')}` | {_plain(meaning)} |" for name, meaning in entries)
            yield "\n".join([f"| {title[:-1]} | Meaning |", "|---|---|", *rows])
        else:
            yield _plain(paragraph)


def _plain(text: str) -> str:
    """On one line, with nothing read as Markdown but the spans of code."""
    parts = re.split(r"(`[^`]*`)", " ".join(text.split()))
    parts[::2] = (re.sub(r"([*_|\[\]])", r"\\\1", part).replace("<", "&lt;") for part in parts[::2])
    return "".join(parts)
