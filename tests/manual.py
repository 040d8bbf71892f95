"""Running the examples of a page of the manual."""

import re
import shlex
import subprocess
import sys
from pathlib import Path

from seg_uncertainty.cli import main

ROOT = Path(__file__).parents[1]


def read_page(path):
    return (ROOT / path).read_text(encoding="utf-8")


def examples(page):
    """The language and the code of each fenced block."""
    return re.findall(r"```(\w+)\n(.*?)```", page, re.DOTALL)


def run_commands(code, more=None):
    """Run each line as the command line, with the further flags that `more` has for its command."""
    for line in code.replace("\\\n", " ").splitlines():
        program, command, *arguments = shlex.split(line, comments=True)
        if program == "python":
            subprocess.run([sys.executable, ROOT / command, *arguments], check=True)
            continue
        assert program == "seg-uncertainty"
        assert main([command, *arguments, *(more or {}).get(command, ())]) == 0, line
