"""Write docs/flags.md and docs/api.md from the code's own help and docstrings.

python -m tools.docs reference
"""

import argparse
from pathlib import Path

from tools.docs.api_page import api_page
from tools.docs.flags_page import flags_page

DOCS = Path(__file__).resolve().parents[2] / "docs"
COMMAND = "python -m tools.docs reference"


def pages() -> dict[Path, str]:
    """What each file should hold."""
    notice = f"<!-- Generated from the code by `{COMMAND}`. Do not edit it here. -->"
    texts = {"flags.md": flags_page(), "api.md": api_page()}
    return {DOCS / name: f"{text}\n\n{notice}\n" for name, text in texts.items()}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """It takes none."""


def run(options: argparse.Namespace) -> None:
    for path, text in pages().items():
        path.write_text(text, encoding="utf-8", newline="\n")
