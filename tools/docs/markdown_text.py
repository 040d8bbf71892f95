"""Pieces of Markdown for the generated pages."""

import re
import textwrap
from collections.abc import Iterable, Sequence


def plain(text: str) -> str:
    """On one line, with nothing read as Markdown but the spans of code."""
    parts = re.split(r"(`[^`]*`)", " ".join(text.split()))
    parts[::2] = (re.sub(r"([*_|\[\]])", r"\\\1", part).replace("<", "&lt;") for part in parts[::2])
    return "".join(parts)


def code_block(language: str, line: str) -> str:
    wrapped = textwrap.fill(line, 80, subsequent_indent="    ", break_on_hyphens=False)
    return f"```{language}\n{wrapped}\n```"


def table(titles: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = [titles, ["---"] * len(titles), *rows]
    return "\n".join(f"| {' | '.join(cells)} |" for cells in lines)
