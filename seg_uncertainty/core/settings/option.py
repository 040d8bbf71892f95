"""How a settings field carries the help text of its flag."""

from dataclasses import MISSING, field
from typing import Any


def option(help: str, default: Any = MISSING) -> Any:
    """A dataclass field. The command line makes `--field-name` and a YAML key from it."""
    return field(default=default, metadata={"help": help})
