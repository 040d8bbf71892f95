"""Part of `make lint`: no module imports a private name of another.

Ruff refuses private attributes, but its rule for imports passes over those inside one distribution.
"""

import ast
import sys
from pathlib import Path

PACKAGE = Path(__file__).parents[1] / "seg_uncertainty"


def private_imports(code):
    """The line and the name of each."""
    for node in ast.walk(ast.parse(code)):
        if isinstance(node, ast.ImportFrom) and (node.level or node.module.startswith(PACKAGE.name)):
            for alias in node.names:
                if alias.name.startswith("_") and not alias.name.endswith("__"):
                    yield node.lineno, alias.name


if __name__ == "__main__":
    found = [
        f"{path}:{line}: {name} is private to another module"
        for path in sorted(PACKAGE.rglob("*.py"))
        for line, name in private_imports(path.read_text(encoding="utf-8"))
    ]
    sys.exit("\n".join(found) or None)
