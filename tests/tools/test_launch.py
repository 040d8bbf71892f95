"""Every tool loads, and takes the command lines that the manual quotes."""

import importlib
import re
import shlex
from pathlib import Path

import pytest

from tools import launch

PAGES = sorted((Path(__file__).parents[2] / "docs").glob("*.md"))
QUOTED = [
    found
    for page in PAGES
    for found in re.findall(r"^python -m (tools\.\w+) ([^#\n]*)", page.read_text(encoding="utf-8"), re.M)
]


def tools_of(package):
    return importlib.import_module(package).TOOLS


@pytest.mark.parametrize("package", ["tools.benchmarks", "tools.studies", "tools.docs"])
def test_every_tool_explains_itself(package, capsys):
    for name in tools_of(package):
        with pytest.raises(SystemExit) as stopped:
            launch(package, tools_of(package), [name, "--help"])
        assert stopped.value.code == 0
        assert f"usage: python -m {package} {name}" in capsys.readouterr().out


def test_the_manuals_command_lines_reach_their_tools(monkeypatch):
    reached = []
    for package, line in QUOTED:
        arguments = shlex.split(line)
        monkeypatch.setattr(f"{package}.{arguments[0].replace('-', '_')}.run", reached.append)
        launch(package, tools_of(package), arguments)
    assert len(reached) == len(QUOTED) > 15
