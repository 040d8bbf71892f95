"""Print the named packages, each pinned to the oldest release that pyproject.toml allows."""

import re
import sys
import tomllib
from pathlib import Path


def minimums() -> dict[str, str]:
    project = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text("utf-8"))["project"]
    groups = [project["dependencies"], *project["optional-dependencies"].values()]
    bounds = (re.match(r"([\w-]+)>=([\d.]+)", requirement) for group in groups for requirement in group)
    return {bound[1]: bound[2] for bound in bounds if bound}


if __name__ == "__main__":
    oldest = minimums()
    print(*(f"{name}=={oldest[name]}" for name in sys.argv[1:]), sep="\n")
