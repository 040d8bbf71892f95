"""What all settings share: fields that carry the help text of their flags, and checks."""

from dataclasses import MISSING, field
from typing import Any


def option(help: str, default: Any = MISSING) -> Any:
    """A dataclass field. The command line makes `--field-name` and a YAML key from it."""
    return field(default=default, metadata={"help": help})


def option_of(settings: Any, name: str) -> Any:
    """A field that means the same as in other settings."""
    other = settings.__dataclass_fields__[name]
    return option(other.metadata["help"], other.default)


class Checked:
    """The base of settings. A new one runs the `_check` of each of its classes, bases first."""

    def __post_init__(self) -> None:
        for each in reversed(type(self).__mro__):
            if check := vars(each).get("_check"):
                check(self)
